"""Training from a model with the tied head, such as voc_yolov1, never builds the full dense matrices."""

import json

import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.factories import create_synthetic_splits, create_tiny_detector
from tests.support.training_setup import create_initializer, create_task, resolve_config
from yolo_jax.data.audit import audit_and_report
from yolo_jax.models import tying
from yolo_jax.models.network import flatten_variables
from yolo_jax.training.config import load_config
from yolo_jax.training.train import run_training
from yolo_jax.weights.loading import load_model

HIDDEN_KERNEL = "params/head/dense1/kernel"
VOC_OVERRIDES = {"input_size": 96, "grid.size": 3, "train_split": "train", "eval_split": "val", "steps": 2}


@pytest.fixture(scope="module")
def tied_detector():
    """It shares one class, disc, with the synthetic scenes."""
    return create_tiny_detector(head="dense_tied", size=96, names=("dog", "disc"))


@pytest.fixture
def tied_model_path(tied_detector, tmp_path):
    yj.save(tied_detector, tmp_path / "tied.safetensors")
    return str(tmp_path / "tied.safetensors")


def test_untied_head_computes_same_output_and_ties_back(tied_detector):
    network, variables = tying.untie_dense_weights(tied_detector.network, tied_detector.variables)
    assert flatten_variables(variables)[HIDDEN_KERNEL].shape == (9 * 20, 82)
    untied_detector = yj.Detector(variables, network, 96, tied_detector.class_names)
    images = np.random.default_rng(0).integers(0, 256, (2, 96, 96, 3), np.uint8)
    np.testing.assert_allclose(yj.forward(untied_detector, images), yj.forward(tied_detector, images), atol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, tying.tie_dense_weights(network, variables)[1], tied_detector.variables)
    dense_detector = create_tiny_detector(head="dense", size=96)
    assert tying.tie_dense_weights(dense_detector.network, dense_detector.variables) is None


def test_finetune_from_tied_model_never_unties(tied_model_path, scenes, tmp_path, monkeypatch, caplog, one_device):
    caplog.set_level("INFO", "yolo_jax")
    monkeypatch.setattr(tying, "untie_dense_weights", lambda *args: pytest.fail("the dense matrices were built"))
    overrides = {"start": tied_model_path, "data": str(scenes), "steps": 2, "cached_views": 1, "report": False}
    run_training(load_config("finetune", overrides), tmp_path / "run", start_time=0.0)

    saved_config = json.loads((tmp_path / "run/config.json").read_text())
    assert (saved_config["input_size"], saved_config["grid"]["size"]) == (96, 3)
    assert "new: head" not in caplog.text  # The run has the initial model's box encoding, so every layer is kept.
    model = load_model(tmp_path / "run", untie=False)
    assert (model.network.head.kind, len(model.class_names)) == ("dense_tied", 4)


@pytest.mark.parametrize(("head", "expected_head"), [("auto", "dense_tied"), ("dense", "dense")])
def test_voc_from_tied_model_keeps_outputs_of_shared_classes(tied_detector, tied_model_path, head, expected_head):
    config = load_config("voc", VOC_OVERRIDES | {"start": tied_model_path, "network.head": head, "eval_split": ""})
    task = create_task(config, audit_and_report(create_synthetic_splits(train=4)[0]), create_initializer(config).model)
    detector = task.build_model(task.initialize_variables(), {})
    assert detector.network.head.kind == expected_head
    images = np.random.default_rng(0).integers(0, 256, (2, 96, 96, 3), np.uint8)
    actual, expected = yj.forward(detector, images), yj.forward(tied_detector, images)
    box_and_disc_channels = [*range(10), 10 + detector.class_names.index("disc")]
    np.testing.assert_allclose(actual[..., box_and_disc_channels], expected[..., [*range(10), 11]], atol=1e-5)


def test_voc_from_tied_model_can_keep_distilling(tied_model_path):
    overrides = {"start": tied_model_path, "distil.imitate": True, "steps": 1000}
    config = resolve_config(load_config("voc", VOC_OVERRIDES | overrides))
    assert (config.network.head, config.distil.imitate, config.stages.imitate.steps) == ("dense_tied", True, 0)
    assert config.stages.crops.steps > 0
