"""An ablation changes only what it names, or logs what else it changes."""

import types

import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.training_setup import create_initializer, create_uniform_split, resolve_config
from yolo_jax.training.config import load_config
from yolo_jax.training.run_summary import log_override_effects
from yolo_jax.training.tasks.detection_loss import DetectionLoss
from yolo_jax.training.training_data import TrainingData


def test_zero_box_weights_give_boxes_no_gradient():
    config = resolve_config(load_config("voc", {"loss.centre": 0, "loss.size": 0}))
    loss = DetectionLoss(config, yj.Grid(7, 1, 2))
    objects = yj.Objects(np.float32([[[0.1, 0.15, 0.6, 0.7]]]), np.array([[1]]), np.array([[True]]))
    gradient = jax.jit(jax.grad(lambda output: loss(output, objects)["loss"]))(np.full((1, 7, 7, 7), 0.4, np.float32))
    assert not gradient[..., :4].any()
    assert np.count_nonzero(gradient[..., 5]) > 1  # The neighboring cells still learn the class.


@pytest.mark.parametrize(
    ("overrides", "expected_texts"),
    [
        ({"grid.size": 14}, ["network.head: dense_tied -> dense", "network.dropout: 0.0 -> 0.5", "stages.crops.steps"]),
        ({"grid.boxes": 3}, ["predictors share one box", "--config.network.head=dense"]),
        ({"loss.centre": 0}, ["neighbours.centre: 6.0 -> 0.0", "--config.distil.extents=0"]),
        ({"loss.box_error": "squared_no_root"}, ["--config.neighbours.weight=0"]),
        ({"loss.no_object": 1}, []),
    ],
)
def test_override_effects_are_logged(overrides, expected_texts, caplog):
    caplog.set_level("INFO", "yolo_jax")
    requested_config, split = load_config("voc", overrides), create_uniform_split()
    task = types.SimpleNamespace(config=resolve_config(requested_config, split), data=TrainingData([split]))
    log_override_effects(requested_config, task, create_initializer(requested_config))
    assert [text for text in expected_texts if text not in caplog.text] == []
    assert bool(caplog.text) == bool(expected_texts)
