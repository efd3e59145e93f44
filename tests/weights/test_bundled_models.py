import json

import huggingface_hub
import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.factories import create_split
from tests.support.training_setup import resolve_config
from yolo_jax.cli import flags, model_flags
from yolo_jax.cli.main import main
from yolo_jax.training.config import load_config
from yolo_jax.training.initialization import load_initial_model
from yolo_jax.weights.loading import BUNDLED_MODELS
from yolo_jax.weights.model_file import read_description


@pytest.fixture
def offline(monkeypatch):
    for name in ("try_to_load_from_cache", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, lambda *_, **__: pytest.fail("the Hub was contacted"))


@pytest.fixture(scope="module")
def realtime():
    return yj.load("voc_realtime")


@pytest.mark.parametrize(("name", "max_bytes"), [("voc_accurate", 12e6), ("voc_realtime", 16e6), ("voc_yolov1", 40e6)])
def test_bundled_model_size(name, max_bytes):
    assert BUNDLED_MODELS[name].stat().st_size <= max_bytes
    assert "split_membership" not in read_description(BUNDLED_MODELS[name])


def test_accurate_model_detects_real_objects(dinov2_file, voc_sample, one_device):
    assert yj.evaluate(yj.load(), voc_sample, split="test[:4]").map > 0.75


def test_realtime_model_detects_real_objects_offline(voc_sample, tmp_path, one_device, offline):
    report_path = tmp_path / "report.json"
    main(["evaluate", "--model=voc_realtime", f"--data={voc_sample}", "--split=test[:16]", f"--json={report_path}"])
    assert json.loads(report_path.read_text())["map"] > 0.7


def test_yolov1_model_has_paper_architecture_and_detects_real_objects_offline(voc_sample, one_device, offline):
    detector = yj.load("voc_yolov1")
    kernel_ranks = [array.ndim for array in jax.tree.leaves(detector.variables["params"]) if array.ndim > 1]
    assert (kernel_ranks.count(4), kernel_ranks.count(2)) == (24, 2)
    assert (detector.grid, detector.input_size, detector.network.head.kind) == (yj.Grid(), 448, "dense")
    assert yj.evaluate(detector, voc_sample, split="test[:8]").map > 0.6


def test_realtime_int8_features_are_close(realtime, voc_sample):
    image = yj.read_image(min(voc_sample.rglob("*.jpg")))
    exact = np.float32(yj.features(realtime, image))
    quantized = np.float32(yj.features(yj.prepare(realtime, "int8"), image))
    assert 0.001 < ((quantized - exact) ** 2).mean() / exact.var() < 0.02


@pytest.mark.parametrize(
    ("arguments", "expected_precision"),
    [
        ([], "fastest"),
        (["--model=voc_realtime"], "fastest"),
        (["--model=voc_realtime", "--precision=float32"], "float32"),
        ([f"--model={__file__}"], "float32"),
    ],
)
def test_auto_precision_is_reduced_only_for_bundled_models(arguments, expected_precision, monkeypatch):
    monkeypatch.setattr(model_flags, "get_fastest_precision", lambda: "fastest")
    assert model_flags.get_precision_from_flags(flags.parse_flags(["evaluate", *arguments])) == expected_precision


@pytest.mark.parametrize(
    ("object_size", "overrides", "expected_sizes"),
    [(50, {}, (182, 26, 900)), (6.5, {}, (280, 40, 450)), (6.5, {"input_size": 224}, (224, 32, 900))],
)
def test_finetuning_from_realtime_keeps_small_input(object_size, overrides, expected_sizes, offline):
    requested_config = load_config("finetune", {"start": "voc_realtime"} | overrides)
    split = create_split(*[[((0, 0, object_size, object_size), 0)]] * 100)
    config = resolve_config(requested_config, split)
    assert (config.input_size, config.grid.size, config.steps) == expected_sizes
    assert config.network.head == "conv_fine"


def test_finetuning_from_realtime_starts_with_same_output(realtime, offline):
    initial = load_initial_model(load_config("finetune", {"start": "voc_realtime"}))
    image = np.random.default_rng(0).integers(0, 256, (28, 28, 3), np.uint8)
    actual, expected = (
        jax.device_get(yj.forward(yj.with_input_size(model, 28), image)) for model in (initial, realtime)
    )
    assert initial.network.trunk.kind == "dinov2_small_fine"
    assert initial.network.trunk.get_feature_shape(28)[-1] == 2 * realtime.network.trunk.get_feature_shape(28)[-1]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
