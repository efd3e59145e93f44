"""A detector of some of another's classes gives them the same scores."""

import dataclasses

import numpy as np
import pytest

import yolo_jax as yj
from tests.support.factories import create_tiny_detector
from yolo_jax.errors import UserError
from yolo_jax.models.background_classes import merge_background_classes
from yolo_jax.weights.transfer import select_classes

IMAGE = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
GRID = yj.Grid(3, 2, 4, "sides", "logistic")


@pytest.mark.parametrize("scale", [1, 100])
def test_merge_background_classes_keeps_scores(scale):
    output = np.random.default_rng(0).normal(0, scale, GRID.shape).astype(np.float32)
    subset_grid = dataclasses.replace(GRID, classes=2)
    boxes, scores = yj.decode(merge_background_classes(output, subset_grid), subset_grid)
    expected_boxes, expected_scores = yj.decode(output, GRID)
    np.testing.assert_array_equal(boxes, expected_boxes)
    np.testing.assert_allclose(scores, expected_scores[:, :2], atol=1e-5)


def test_class_subset_keeps_scores_after_two_transfers_and_untying(tmp_path):
    source = create_tiny_detector(head="dense_tied", size=96, width=0.125, grid=GRID)
    subset = select_classes(select_classes(source, source.class_names[:0:-1]), source.class_names[1:3])
    yj.save(subset, tmp_path / "subset.safetensors")
    loaded = yj.load(tmp_path / "subset.safetensors")
    assert (loaded.network.head.kind, loaded.network.head.background_classes) == ("dense", 2)
    _, scores = yj.decode(yj.forward(loaded, IMAGE), loaded.grid)
    _, expected_scores = yj.decode(yj.forward(source, IMAGE), GRID)
    np.testing.assert_allclose(scores, expected_scores[:, 1:3], rtol=1e-4)


@pytest.mark.parametrize(("grid", "count"), [(GRID, -1), (GRID, 10**9), (yj.Grid(), 1)])
def test_head_rejects_invalid_background_classes(grid, count):
    with pytest.raises(UserError, match=f"background_classes is {count}"):
        yj.Head(grid=grid, background_classes=count)
