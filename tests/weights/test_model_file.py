import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import yolo_jax as yj
from tests.support.factories import create_tiny_detector, write_file
from tests.support.models import assert_models_equal
from yolo_jax.models.architectures import HEADS
from yolo_jax.models.network import flatten_variables
from yolo_jax.models.trunks import TRUNKS
from yolo_jax.ops.split_membership import SplitMembership
from yolo_jax.ops.tiling import TileLevel
from yolo_jax.weights.model_file import FORMAT_VERSION, describe_model

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
UNTIED_HEADS = [head for head in HEADS if head != "dense_tied"]


def write_format_1_file(path, detector, arrays=None, **description_overrides):
    """Format 1 has no checksum, so a test can change any part of the file."""
    description = {"format_version": 1} | describe_model(detector) | description_overrides
    arrays = arrays or flatten_variables(detector.variables)
    safetensors.numpy.save_file(arrays, path, {"yolo_jax": json.dumps(description)})
    return path


@pytest.mark.parametrize(("trunk", "head"), list(zip(TRUNKS, itertools.cycle(UNTIED_HEADS), strict=False)))
def test_save_and_load_round_trip_every_network(tmp_path, trunk, head):
    detector = create_tiny_detector(trunk, head, 70, width=0.125, names=("é", "猫", '"'))
    yj.save(detector, tmp_path / "model.safetensors")
    assert_models_equal(yj.load(tmp_path), detector)


def test_loaded_detector_gives_identical_detections(detector, model_file):
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    jax.tree.map(np.testing.assert_array_equal, yj.predict(yj.load(model_file), image), yj.predict(detector, image))


@pytest.mark.parametrize(
    "membership", [SplitMembership(frozenset({1, 2**64 - 1}), frozenset({7}), "val"), SplitMembership()]
)
def test_model_file_stores_split_membership(detector, tmp_path, membership):
    yj.save(dataclasses.replace(detector, split_membership=membership), tmp_path / "a.safetensors")
    assert yj.load(tmp_path / "a.safetensors").split_membership == membership


def test_model_file_stores_inference_settings(detector, tmp_path):
    settings = {"across_classes": True, "label_format": "coco", "tiling": (TileLevel(150, 22), TileLevel(600, 200))}
    yj.save(dataclasses.replace(detector, **settings), tmp_path / "a.safetensors")
    loaded = yj.load(tmp_path / "a.safetensors")
    assert {name: getattr(loaded, name) for name in settings} == settings


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"across_classes": "no"}, "must be a boolean"),
        ({"label_format": 3}, "must be a string"),
        ({"tiling": [{"size": 1, "overlap": 0}]}, "size=1"),
        ({"tiling": [{"size": 64, "overlap": 64}]}, "overlap=64"),
        ({"tiling": [64]}, "corrupt model description"),
    ],
)
def test_load_rejects_invalid_inference_settings(detector, tmp_path, settings, pattern):
    with pytest.raises(yj.UserError, match=pattern):
        yj.load(write_format_1_file(tmp_path / "a.safetensors", detector, **settings))


def test_load_reads_formats_1_and_2(tmp_path):
    shutil.unpack_archive(RELEASED_DIRECTORY / "format_1.zip", tmp_path)
    image = yj.read_image(tmp_path / "data/a.png")
    format_1 = yj.load(tmp_path / "voc_end.safetensors")
    np.testing.assert_allclose(yj.forward(format_1, image), np.load(tmp_path / "voc_end_output.npy"), atol=1e-5)
    expected = dataclasses.replace(format_1, score_threshold=0.3, iou_threshold=0.5, aspect_ratios=(1.0, 1.5))
    assert_models_equal(yj.load(RELEASED_DIRECTORY / "format_2.safetensors"), expected)


def test_load_reads_format_3():
    """The file is tied and quantized, and has a split membership."""
    detector = yj.load(RELEASED_DIRECTORY / "format_3.safetensors")
    image = np.linspace(0, 1, 64 * 64 * 3, dtype=np.float32).reshape(64, 64, 3)
    np.testing.assert_allclose(
        yj.forward(detector, image), np.load(RELEASED_DIRECTORY / "format_3_output.npy"), atol=1e-3
    )
    assert (detector.network.head.kind, detector.score_threshold) == ("dense", 0.3)
    assert detector.split_membership == SplitMembership(frozenset({1, 2**63}), frozenset({3}), "val")


def test_load_warns_about_unknown_setting(detector, tmp_path, caplog):
    assert_models_equal(yj.load(write_format_1_file(tmp_path / "a.safetensors", detector, later_setting=1)), detector)
    assert "ignores: later_setting" in caplog.text


def test_load_reports_every_array_mismatch(detector, tmp_path):
    arrays = flatten_variables(detector.variables) | {"unknown": np.zeros(1), "params/trunk/conv2/kernel": np.zeros(2)}
    del arrays["params/trunk/conv1/kernel"]
    with pytest.raises(yj.UserError, match=r"(?s)missing: \S*conv1.*extra: unknown.*wrong shape: \S*conv2"):
        yj.load(write_format_1_file(tmp_path / "a.safetensors", detector, arrays))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "Upgrade"),
        ({"format_version": 2}, "checksum"),
        ({"format_version": 3}, "checksum"),
        ({"score_threshold": 2}, "thresholds"),
        ({"aspect_ratios": [2, 1]}, "aspect_ratios"),
        ({"input_size": 10**9}, "limit"),
        ({"class_names": ["one"]}, "a name for each"),
        ({"head": None}, "corrupt"),
        ({"split_membership": {"eval_split": "val"}}, "missing: split_membership/train"),
    ],
)
def test_load_rejects_invalid_description(detector, tmp_path, overrides, message):
    with pytest.raises(yj.UserError, match=message):
        yj.load(write_format_1_file(tmp_path / "a.safetensors", detector, **overrides))


@pytest.mark.parametrize("corrupt_part", ["weights", "description"])
def test_load_detects_corruption_by_checksum(model_file, tmp_path, corrupt_part):
    data = model_file.read_bytes()
    data = data[:-8192] + bytes(4096) + data[-4096:] if corrupt_part == "weights" else data.replace(b"disc", b"disk")
    with pytest.raises(yj.UserError, match="checksum"):
        yj.load(write_file(tmp_path / "a.safetensors", data))


def test_save_uses_default_file_permissions(model_file, tmp_path):
    (tmp_path / "other").touch()
    assert model_file.stat().st_mode == (tmp_path / "other").stat().st_mode


def test_save_expands_home_directory(detector, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    yj.save(detector, "~/a.safetensors")
    assert (tmp_path / "a.safetensors").is_file()


def test_save_does_not_overwrite_unrelated_file(detector, tmp_path):
    safetensors.numpy.save_file({"weight": np.ones(3)}, tmp_path / "a.safetensors")
    with pytest.raises(yj.UserError, match="exists"):
        yj.save(detector, tmp_path / "a.safetensors")
    assert list(safetensors.numpy.load_file(tmp_path / "a.safetensors")) == ["weight"]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda detector: jax.tree.map(lambda array: array * np.nan, detector), "not finite"),
        (yj.prepare, "prepared"),
        (lambda detector: dataclasses.replace(detector, score_threshold=20), "thresholds"),
        (lambda detector: dataclasses.replace(detector, variables=detector.variables | {"cache": {}}), "have: cache"),
    ],
)
def test_save_rejects_unloadable_detector(detector, tmp_path, transform, message):
    with pytest.raises(yj.UserError, match=message):
        yj.save(transform(detector), tmp_path / "a.safetensors")
    assert not list(tmp_path.iterdir())


def test_failed_save_keeps_previous_file(detector, tmp_path, monkeypatch):
    def write_partial_file(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError("disk full")

    yj.save(detector, tmp_path / "a.safetensors")
    monkeypatch.setattr(safetensors.numpy, "save_file", write_partial_file)
    with pytest.raises(OSError, match="disk full"):
        yj.save(dataclasses.replace(detector, input_size=33), tmp_path / "a.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["a.safetensors"]
    assert yj.load(tmp_path / "a.safetensors").input_size == 32
