import dataclasses
import logging

import numpy as np
import pytest
from PIL import Image

import yolo_jax as yj
from tests.support.factories import create_perfect_detections, create_split, create_synthetic_splits
from yolo_jax.data.audit import audit_and_report
from yolo_jax.evaluation import flipped_detection
from yolo_jax.evaluation.flipped_detection import average_detections, combine_flips, detect_flipped
from yolo_jax.evaluation.matching import DetectionTable
from yolo_jax.evaluation.report import evaluate_detections
from yolo_jax.evaluation.split_detection import detect_split
from yolo_jax.ops.split_membership import SplitMembership

BOXES = [(10, 10, 30, 30), (60, 60, 80, 80), (40, 0, 50, 10)]


@pytest.fixture(scope="module")
def split():
    return dataclasses.replace(audit_and_report(create_synthetic_splits(val=3)[0]), name="all")


@pytest.mark.parametrize(
    ("flip", "axes"),
    [
        (Image.Transpose.FLIP_LEFT_RIGHT, [1]),
        (Image.Transpose.FLIP_TOP_BOTTOM, [0]),
        (Image.Transpose.ROTATE_180, [0, 1]),
    ],
)
def test_detect_flipped_returns_boxes_in_original_image(detector, split, flip, axes):
    image = yj.read_image(split.samples[1].image)
    (result,) = yj.detect(detector, np.flip(image, axes), 0.001, 0.5)
    expected_boxes = result.boxes.copy()
    for axis in axes:
        low, high = 1 - axis, 3 - axis
        expected_boxes[:, [low, high]] = image.shape[axis] - result.boxes[:, [high, low]]
    actual = detect_flipped(detector, split, "auto", flip)
    np.testing.assert_allclose(actual.boxes[actual.images == 1], expected_boxes, atol=0.01)


@pytest.mark.parametrize(("upside_down_count", "expected_flip_count"), [(None, 3), (0, 2)])
def test_review_flips_only_training_images(detector, split, monkeypatch, upside_down_count, expected_flip_count):
    calls = []

    def detect_perfectly(detector, train_split, tiles, flip):
        calls.append([sample.name for sample in train_split.samples])
        row_count = None if flip == Image.Transpose.FLIP_LEFT_RIGHT else upside_down_count
        return create_perfect_detections(train_split).take(np.s_[:row_count])

    monkeypatch.setattr(flipped_detection, "detect_flipped", detect_perfectly)
    membership = SplitMembership(train=frozenset({split.samples[1].checksum}))
    report = yj.evaluate(detector, split, earlier=membership, review_labels=True)
    original, actual = detect_split(yj.prepare(detector), split), report.review_detections
    assert calls == [[split.samples[1].name]] * expected_flip_count
    assert report.ap == evaluate_detections(original, split).ap
    np.testing.assert_array_equal(actual.boxes[actual.images != 1], original.boxes[original.images != 1])
    for box in split.samples[1].boxes:
        assert np.isclose(actual.boxes[actual.images == 1], box[None]).all(1).any()


def test_each_class_uses_only_flips_in_which_it_is_recognized(caplog):
    caplog.set_level(logging.INFO)
    split = create_split([(box, label) for label, box in enumerate(BOXES)], names=("arrow", "person", "cell"))
    original = create_perfect_detections(split)
    mirrored = original._replace(scores=np.full(3, 0.5)).take(np.s_[1:])
    upside_down = original._replace(scores=np.full(3, 0.3)).take(np.s_[2:])
    actual = combine_flips(original, [mirrored, upside_down], split)
    assert actual.labels.tolist() == [0, 1, 2]
    assert actual.scores.tolist() == pytest.approx([0.9, 0.5, 0.4])
    np.testing.assert_allclose(actual.boxes, BOXES)
    assert caplog.messages[-1].endswith("fewer label errors are found: arrow")


def test_classes_that_swap_in_mirror_keep_original_detections():
    split = create_split([(box, label) for label, box in enumerate(BOXES)], names=("left", "right", "stop"))
    original = create_perfect_detections(split)
    mirrored = original._replace(labels=np.array([1, 0, 2]), scores=np.full(3, 0.5))
    selected = combine_flips(original, [mirrored], split)
    assert (selected.labels.tolist(), selected.scores.tolist()) == ([0, 1, 2], [0.9, 0.9, 0.5])
    assert selected.boxes.tolist() == list(map(list, BOXES))


def test_average_detections_weights_boxes_by_score_and_counts_absent_view_as_zero():
    boxes = np.array([(10, 10, 30, 30), (14, 10, 34, 30), (10, 10, 30, 30), (60, 60, 80, 80), (5, 5, 5, 5)], float)
    scores = np.array([0.9, 0.3, 0.8, 0.4, 0.2])
    detections = DetectionTable(np.zeros(5, int), np.array([0, 0, 1, 0, 0]), scores, boxes)
    actual = average_detections(detections, np.array([2, 1]), create_split([(BOXES[0], 0)], names=("a", "b")))
    assert actual.labels.tolist() == [0, 1, 0, 0]
    assert actual.scores.tolist() == pytest.approx([0.6, 0.8, 0.2, 0.1])
    np.testing.assert_allclose(actual.boxes, [(11, 10, 31, 30), *boxes[2:]])
