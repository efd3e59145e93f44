import dataclasses
import shutil

import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.factories import write_file
from tests.support.models import assert_models_equal, create_tied_detector
from yolo_jax.cli.main import main
from yolo_jax.weights.tied_heads import untie_head

pytest.importorskip("onnx")
EXTENSIONS = [".safetensors", ".jax", ".onnx"]


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_export_model_omits_zeros_of_tied_head(tmp_path, extension):
    tied = create_tied_detector()
    dense = untie_head(tied)
    path = tmp_path / f"model{extension}"
    for _ in range(2):  # An earlier export may be replaced.
        yj.export_model(dense, path)
    tied_bytes, dense_bytes = (sum(array.nbytes for array in jax.tree.leaves(model)) for model in (tied, dense))
    assert tied_bytes < path.stat().st_size < dense_bytes - 40_000


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_export_model_does_not_overwrite_unrelated_file(detector, tmp_path, extension):
    path = write_file(tmp_path / f"model{extension}", "unrelated")
    with pytest.raises(yj.UserError, match="exists"):
        yj.export_model(detector, path)
    assert path.read_text() == "unrelated"


def test_export_model_does_not_overwrite_run_model(detector, model_file, tmp_path):
    write_file(tmp_path / "config.json", '{"derived": {}}')
    shutil.copy(model_file, tmp_path / "model.safetensors")
    with pytest.raises(yj.UserError, match="model of a run"):
        yj.export_model(detector, tmp_path / "model.safetensors", bits=4)


def test_export_model_expands_home_and_stores_thresholds(detector, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    yj.export_model(detector, "~/model.safetensors", score_threshold=np.float32(0.5))
    assert_models_equal(yj.load(tmp_path / "model.safetensors"), dataclasses.replace(detector, score_threshold=0.5))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.pt", {}, "file extension"),
        ("model.safetensors", {"max_detections": 5}, "max_detections"),
        ("model.onnx", {"bits": 5}, "bits"),
        ("model.jax", {"form": "raw"}, "form"),
        ("model.onnx", {"form": "video"}, "form"),
        ("model.onnx", {"form": "raw", "across_classes": True}, "no NMS"),
        ("model.onnx", {"max_detections": 0}, "positive"),
        ("model.onnx", {"score_threshold": 20}, "from 0 to 1"),
    ],
)
def test_export_model_rejects_invalid_options(detector, tmp_path, name, options, message):
    with pytest.raises(yj.UserError, match=message):
        yj.export_model(detector, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_export_model_rejects_prepared_detector(detector, tmp_path):
    with pytest.raises(yj.UserError, match="prepared"):
        yj.export_model(yj.prepare(detector), tmp_path / "model.onnx")


def test_export_command_does_not_overwrite_its_input(model_file):
    with pytest.raises(SystemExit, match="input"):
        main(["export", f"--model={model_file}", f"--output={model_file}", "--bits=4"])
