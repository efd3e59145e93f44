import copy

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import yolo_jax as yj
from tests.support import reference_ops, strategies

DISJOINT_BOXES = np.float32([[0, 0, 1, 1], [2, 0, 3, 1], [4, 0, 5, 1], [6, 0, 7, 1]])


def run_nms(boxes, scores, score_threshold):
    """Runs NMS on four boxes of one class, so that the tests share one compilation."""
    return jax.device_get(yj.nms(np.float32(boxes), np.float32(scores)[:, None], score_threshold, 0.5, 3))


@pytest.mark.parametrize(("name", "score_threshold", "iou_threshold"), [("eval", 0.001, 0.5), ("loose", 0.02, 0.3)])
def test_nms_matches_darknet(darknet, name, score_threshold, iou_threshold):
    case = np.load(darknet / "nms.npz")
    candidates = yj.decode(reference_ops.convert_darknet_output(case["output"], 2), yj.Grid())
    detections = jax.device_get(yj.nms(*candidates, score_threshold, iou_threshold, max_detections=1960))
    for image_index, (boxes, scores, labels, valid) in enumerate(zip(*detections, strict=True)):
        expected = case[name][case[name][:, 0] == image_index, 1:]
        np.testing.assert_allclose(np.column_stack([boxes, scores, labels])[valid], expected, atol=1e-6)


@given(strategies.SEEDS, st.floats(0, 1, width=32), st.floats(0, 1, width=32), st.booleans())
def test_nms_matches_reference_up_to_max_detections(seed, score_threshold, iou_threshold, across_classes):
    rng = np.random.default_rng(seed)
    boxes = np.sort(rng.random((2, 20, 2, 2), np.float32), axis=2).reshape(2, 20, 4)
    scores = rng.random((2, 20, 3), np.float32)
    detections = jax.device_get(yj.nms(boxes, scores, score_threshold, iou_threshold, 12, across_classes))
    for image in range(2):
        survivors = reference_ops.nms(boxes[image], scores[image], score_threshold, iou_threshold, across_classes)
        expected = [(boxes[image, index].tolist(), scores[image, index, label], label) for index, label in survivors]
        count = min(len(expected), 12)
        actual = zip(*(array[image, :count].tolist() for array in detections[:3]), strict=True)
        assert list(actual) == expected[:12]
        assert detections.valid[image].tolist() == [True] * count + [False] * (12 - count)
        assert detections.truncated[image] == (len(expected) > 12)


def test_nms_thresholds_are_exclusive():
    boxes = [[0, 0, 1, 1], [0, 0, 1, 0.5], [2, 2, 3, 3], [4, 4, 5, 5]]
    assert run_nms(boxes, [0.9, 0.8, 0.25, 0], 0.25).valid.tolist() == [True, True, False]


def test_nms_selects_empty_boxes_once_and_skips_nan_scores():
    detections = run_nms(np.zeros((4, 4)), [0.9, np.nan, 0.8, 0], 0.1)
    assert detections.scores[detections.valid].tolist() == pytest.approx([0.9, 0.8])


def test_nms_orders_negative_scores():
    assert run_nms(DISJOINT_BOXES, [-2, 0.5, -0.25, -9], -10.0).scores.tolist() == [0.5, -0.25, -2]


def test_nms_accepts_zero_boxes():
    detections = yj.nms(np.zeros((0, 4)), np.zeros((0, 2)), max_detections=2)
    assert detections.valid.tolist() == [False, False]
    assert not detections.truncated


@pytest.mark.parametrize(
    ("boxes", "score_threshold", "expected"),
    [(DISJOINT_BOXES, 0.5, True), (DISJOINT_BOXES, 0.65, False), (DISJOINT_BOXES[[0, 1, 2, 2]], 0.5, False)],
    ids=["fourth_survives", "fourth_below_threshold", "fourth_suppressed"],
)
def test_nms_truncated_is_true_only_if_survivor_is_dropped(boxes, score_threshold, expected):
    detections = run_nms(boxes, [0.9, 0.8, 0.7, 0.6], score_threshold)
    assert detections.valid.all()
    assert detections.truncated == expected


def test_detections_is_tuple_of_four_arrays_that_keeps_truncated():
    detections = run_nms(DISJOINT_BOXES, [0.9, 0.8, 0.7, 0.6], 0.5)
    boxes, scores, labels, valid = detections
    assert list(detections._asdict()) == ["boxes", "scores", "labels", "valid"]
    assert yj.Detections(boxes, scores, labels, valid).truncated is None
    assert detections._replace(boxes=2 * boxes).truncated
    assert copy.replace(detections, boxes=2 * boxes).truncated
    assert copy.deepcopy(detections).truncated
