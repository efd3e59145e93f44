import dataclasses

import pytest

from tests.support.factories import create_detection_table, create_split
from yolo_jax.evaluation.error_analysis import compute_confusion_matrix, count_errors_per_image
from yolo_jax.evaluation.report import evaluate_detections
from yolo_jax.reports.evaluation_report import format_ap_table

BOX, DISTANT_BOX = (0, 0, 10, 10), (50, 50, 60, 60)


@pytest.fixture
def report():
    split = create_split([(BOX, 0), (DISTANT_BOX, 1)], [(BOX, 1)])
    rows = (0, 0, 0.9, BOX), (0, 0, 0.8, DISTANT_BOX), (1, 1, 0.7, BOX), (1, 0, 0.2, DISTANT_BOX)
    return evaluate_detections(create_detection_table(*rows), split)


def test_error_analysis_assigns_each_category():
    sofa_box = (80, 0, 90, 10)
    split = create_split(*[[(BOX, 0), (DISTANT_BOX, 1), (sofa_box, 2)]] * 5, names=("cat", "dog", "sofa"))
    boxes = [BOX, (0, 0, 10, 3), DISTANT_BOX, sofa_box, (20, 20, 30, 30), BOX]  # The last is outside the top five.
    detections = create_detection_table(*((0, 0, 1 - rank / 10, box) for rank, box in enumerate(boxes)))
    expected = dict.fromkeys(("correct", "localisation", "similar", "other", "background"), 0.2)
    assert evaluate_detections(detections, split).errors == expected


def test_confusion_matrix_depends_on_score_threshold(report):
    assert compute_confusion_matrix(report.matches, 0.1).tolist() == [[1, 0, 0], [1, 1, 0], [1, 0, 0]]
    assert compute_confusion_matrix(report.matches, 0.85).tolist() == [[1, 0, 0], [0, 0, 2], [0, 0, 0]]


def test_errors_per_image_count_false_positives_and_misses(report):
    assert count_errors_per_image(report.matches, 0.7).tolist() == [2, 0]


def test_best_score_threshold_maximizes_f1(report):
    assert report.threshold == pytest.approx((0.45, 2 / 3, 2 / 3, 0.4, False))


@pytest.mark.parametrize(("offset", "is_object", "expected"), [(6.5, False, 0.3), (5.5, False, 0.4), (5.5, True, 0.5)])
def test_best_nms_threshold_depends_on_object_overlap(offset, is_object, expected):
    left_box, right_box = (0, 0, 15, 10), (offset, 0, offset + 15, 10)  # Their IoU is 0.395 or 0.463.
    split = create_split([(left_box, 0), (DISTANT_BOX, 0), *([(right_box, 0)] if is_object else [])])
    detections = create_detection_table((0, 0, 0.9, left_box), (0, 0, 0.8, right_box), (0, 0, 0.7, DISTANT_BOX))
    threshold = evaluate_detections(detections, split).threshold
    assert (threshold.iou, threshold.f1) == (expected, 1)


@pytest.mark.parametrize("is_object", [False, True])
def test_best_nms_is_class_agnostic_unless_objects_of_two_classes_overlap(is_object):
    stacked_box = (1, 0, 11, 10)
    split = create_split([(BOX, 0), (DISTANT_BOX, 0), *([(stacked_box, 1)] if is_object else [])])
    detections = create_detection_table((0, 0, 0.9, BOX), (0, 1, 0.8, stacked_box), (0, 0, 0.7, DISTANT_BOX))
    threshold = evaluate_detections(detections, split).threshold
    assert (threshold.across_classes, threshold.f1) == (not is_object, 1)


def test_best_nms_finds_stacked_boxes_in_dense_image():
    boxes = [(20 * index, 0, 20 * index + 10, 10) for index in range(300)]
    rows = [(0, label, 1 - (index + 40 * label) / 400, box) for index, box in enumerate(boxes) for label in (0, 1)]
    threshold = evaluate_detections(create_detection_table(*rows), create_split([(box, 0) for box in boxes])).threshold
    assert (threshold.across_classes, threshold.f1) == (True, 1)


@pytest.mark.parametrize(
    ("image_name", "class_name", "is_voc"),
    [("000005", "dog", True), ("2008_000008", "dog", True), ("000005", "king", False), ("photo", "dog", False)],
)
def test_report_quotes_paper_errors_only_on_voc(image_name, class_name, is_voc):
    split = create_split([(BOX, 0)], names=(class_name,))
    split = dataclasses.replace(
        split, samples=[dataclasses.replace(split.samples[0], name=image_name, size=(500, 375))]
    )
    table = format_ap_table(evaluate_detections(create_detection_table((0, 0, 0.9, BOX)), split))
    assert "correct 100.0%" in table
    assert ("paper" in table, "65.5%" in table) == (is_voc, is_voc)
