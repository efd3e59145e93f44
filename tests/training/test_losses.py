"""The detection loss on crops, and the gradient balancing between losses."""

import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.training_setup import resolve_config
from yolo_jax.training.config import load_config
from yolo_jax.training.tasks.detection_loss import DetectionLoss
from yolo_jax.training.tasks.distillation import balance_gradients


@pytest.mark.parametrize("box_error", ["squared", "squared_no_root"])
def test_detection_loss_on_crop_matches_same_cells_of_full_image(box_error):
    output = np.zeros((1, 7, 7, 12), np.float32)
    output[:, :4, :4] = np.random.default_rng(0).uniform(0.1, 0.5, (4, 4, 12))
    objects = yj.Objects(np.float32([[[0.1, 0.15, 0.4, 0.5]]]), np.array([[1]]), np.array([[True]]))
    config = resolve_config(load_config("voc", {"loss.box_error": box_error}))
    compute_loss = jax.jit(DetectionLoss(config, yj.Grid(7, 2, 2)).__call__)
    expected = compute_loss(output, objects)
    actual = compute_loss(output[:, :4, :4], objects._replace(boxes=objects.boxes * 7 / 4))
    assert float(expected["neighbours"]) > 0
    assert float(actual["loss"]) == pytest.approx(float(expected["loss"]), rel=1e-5)


def test_balance_gradients_rescales_to_norm_ratios():
    def compute_total(features):
        first, second = balance_gradients(features, (1.0, 0.5))
        return 3 * first[..., 0].sum() + 1000 * second[..., 1].sum()

    assert jax.grad(compute_total)(np.ones((1, 1, 1, 2), np.float32)).ravel().tolist() == pytest.approx([3, 1.5])
