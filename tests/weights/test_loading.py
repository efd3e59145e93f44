import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import yolo_jax as yj
from tests.support.factories import write_file
from tests.support.models import assert_models_equal
from yolo_jax.cli.main import main
from yolo_jax.detector import PretrainedTrunk
from yolo_jax.models.network import get_submodule_variables
from yolo_jax.ops.split_membership import SplitMembership
from yolo_jax.weights.loading import BUNDLED_MODELS, find_run_directory, load_model, resolve_model_path


@pytest.fixture
def released_runs(tmp_path, monkeypatch):
    """The runs "voc" and "muon", stopped at step 3. The second keeps an EMA."""
    shutil.unpack_archive(Path(__file__).parents[1] / "released/format_1.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("truncated.safetensors", "not a complete"), ("absent", "does not exist"), ("", "has no model")],
)
def test_load_rejects_truncated_or_missing_file(model_file, tmp_path, name, message):
    write_file(tmp_path / "truncated.safetensors", model_file.read_bytes()[:-4])
    with pytest.raises(yj.UserError, match=message):
        yj.load(tmp_path / name)


def test_existing_path_overrides_bundled_name_but_not_default(model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file(tmp_path / "voc_accurate/model.safetensors", model_file.read_bytes())
    assert len(yj.load("voc_accurate").class_names) == 4
    assert resolve_model_path(None) == BUNDLED_MODELS["voc_accurate"]


@pytest.mark.parametrize("run", ["voc", "muon"])
def test_load_reads_checkpoint_directory(released_runs, run):
    assert_models_equal(yj.load(f"{run}/checkpoints/3"), yj.load(run))


def test_model_flag_accepts_checkpoint_directory(released_runs):
    main(["export", "--model=muon/checkpoints/3", "--output=step3.safetensors"])
    assert_models_equal(yj.load("step3.safetensors"), yj.load("muon"))


def test_load_model_reads_pretraining_checkpoint(released_runs):
    """The config.json of an older pretraining run has no model description."""
    detector = yj.load("voc")
    trunk_variables = get_submodule_variables(detector.variables, "trunk")
    trunk = PretrainedTrunk(trunk_variables, detector.network.trunk, detector.preprocessing)
    yj.save(trunk, "voc/model.safetensors")
    write_file(Path("voc/config.json"), json.dumps({"derived": {}}))
    assert_models_equal(load_model("voc/checkpoints/3"), trunk)


def test_load_rejects_checkpoint_outside_its_run(released_runs):
    shutil.copytree("voc/checkpoints/3", "copies/voc/3")
    with pytest.raises(yj.UserError, match=r"config\.json that describes its network"):
        yj.load("copies/voc/3")


@pytest.mark.parametrize("path", ["voc", "voc/checkpoints"])
def test_load_suggests_checkpoint_without_model_file(released_runs, path):
    Path("voc/model.safetensors").unlink()
    with pytest.raises(yj.UserError, match=r"such as voc.checkpoints.3"):
        yj.load(path)


@pytest.mark.parametrize("path", ["~/voc", "voc/model.safetensors", "voc/checkpoints/3"])
def test_load_attaches_split_membership_of_run(released_runs, tmp_path, monkeypatch, path):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = json.loads(Path("voc/config.json").read_text())
    write_file(Path("voc/config.json"), json.dumps(config | {"eval_split": "val"}))
    write_file(Path("voc/splits.json"), '{"train": [1, 2], "val": [3]}')
    assert find_run_directory(Path(path)) == tmp_path.resolve() / "voc"
    assert yj.load(path).split_membership == SplitMembership(frozenset({1, 2}), frozenset({3}), "val")


def test_load_prefers_split_membership_in_model_file(released_runs):
    membership = SplitMembership(frozenset({9}))
    yj.save(dataclasses.replace(yj.load("voc"), split_membership=membership), "voc/model.safetensors")
    write_file(Path("voc/splits.json"), '{"train": [1], "val": []}')
    assert yj.load("voc").split_membership == membership


def test_load_rejects_corrupt_splits_file(released_runs):
    write_file(Path("voc/splits.json"), '{"train": [1')
    with pytest.raises(yj.UserError, match=r"splits\.json is corrupt"):
        yj.load("voc")


def test_find_run_directory_ignores_unrelated_config(model_file, tmp_path):
    write_file(tmp_path / "model.safetensors", model_file.read_bytes())
    write_file(tmp_path / "config.json", '{"architectures": []}')
    assert find_run_directory(tmp_path) is None
