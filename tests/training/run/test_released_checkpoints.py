"""Resumes runs that earlier releases wrote, and compares each with the model that its release ended with.

format_1.zip has two runs of release 7fc7864, stopped at step 3 of 4. checkpoints_2b3b4bc.zip has a directory NAME_STEP
for each stopped run of that release: configs/voc.py in each of its stages, cached features, and both pretraining tasks.
"""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.support.factories import TINY_CONFIG_OVERRIDES
from tests.support.tiny_runs import make_cached_train_step
from tests.support.training_process import format_config_flags
from tests.support.training_setup import create_small_teacher
from yolo_jax.cli.main import main
from yolo_jax.training import loop
from yolo_jax.training.tasks import distillation
from yolo_jax.weights.loading import load_model

pytestmark = pytest.mark.usefixtures("one_device")
RELEASED_DIRECTORY = Path(__file__).parents[2] / "released"
FORMAT_1_FLAGS = format_config_flags(TINY_CONFIG_OVERRIDES | {"start": "random", "train_split": "train"})


@pytest.fixture(autouse=True)
def _unpack_runs(tmp_path, monkeypatch):
    for name in ("format_1.zip", "checkpoints_2b3b4bc.zip"):  # The runs of both were trained on data/ of the first.
        shutil.unpack_archive(RELEASED_DIRECTORY / name, tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_resumed_to_released_model(workdir, name, step, capsys):
    assert f"resumed from step {step}" in capsys.readouterr().out
    actual, expected = load_model(Path(workdir)), load_model(Path(f"{name}_end.safetensors"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), actual.variables, expected.variables)


def test_7fc7864_voc_run_resumes_with_saved_config(capsys):
    with pytest.raises(SystemExit, match=r"--config=voc/config\.json"):
        main(["train", "--config=voc", "--workdir=voc", "--data=data", "--config.eval_split=", *FORMAT_1_FLAGS])
    main(["train", "--config=voc/config.json", "--data=data"])
    assert_resumed_to_released_model("voc", "voc", 3, capsys)


def test_7fc7864_muon_run_resumes_with_same_command(capsys):
    overrides = {"freeze": 0, "cached_views": 0, "optimizer.average": 0.5, "network.dropout": 0, "augment.mosaic": 0}
    flags = [*FORMAT_1_FLAGS, *format_config_flags(overrides), "--config.optimizer.warmup_steps=1"]
    main(["train", "--config=voc_accurate", "--workdir=muon", "--data=data", *flags])
    assert_resumed_to_released_model("muon", "muon", 3, capsys)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        pytest.param("stages", 1, id="imitate"),
        pytest.param("stages", 3, id="crops"),
        pytest.param("stages", 5, id="whole"),
        pytest.param("cached", 3, id="cached_features"),
        pytest.param("classify", 3, id="classify"),
        pytest.param("distil", 3, id="distil"),
    ],
)
def test_2b3b4bc_checkpoint_resumes(name, step, monkeypatch, capsys):
    monkeypatch.setattr(distillation, "load_teacher", lambda _: create_small_teacher())
    monkeypatch.setattr(loop, "make_train_step", make_cached_train_step)
    workdir = f"{name}_{step}"
    main(["train", f"--config={workdir}/config.json", "--data=classes" if name == "classify" else "--data=data"])
    assert_resumed_to_released_model(workdir, name, step, capsys)


def test_2b3b4bc_checkpoint_with_wrong_checksum_is_rejected():
    path = Path("cached_3/checkpoints/3/progress/metadata")
    path.write_text(path.read_text().replace('"checksum": ', '"checksum": 1'))
    with pytest.raises(SystemExit, match="checksum mismatch"):
        main(["train", "--config=cached_3/config.json", "--data=data"])
