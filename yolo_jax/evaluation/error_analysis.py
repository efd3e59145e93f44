"""Breaks down a detector's errors: the paper's error analysis, a confusion matrix, and error counts per image."""

import numpy as np
from jaxtyping import Integer

from yolo_jax.data.statistics import count_objects_per_class
from yolo_jax.evaluation.matching import Matches
from yolo_jax.ops.boxes import box_iou
from yolo_jax.ops.class_names import normalize_class_name

ERROR_CATEGORIES = ("correct", "localisation", "similar", "other", "background")  # Keys of report.json.
# YOLO's fractions on VOC 2007 test, from figure 4 of the paper.
PAPER_ERRORS = dict(zip(ERROR_CATEGORIES, (0.655, 0.19, 0.0675, 0.04, 0.0475), strict=True))
SIMILAR_CLASSES = (
    {"aeroplane", "bicycle", "boat", "bus", "car", "motorbike", "train"},
    {"bird", "cat", "cow", "dog", "horse", "person", "sheep"},
    {"chair", "diningtable", "sofa"},
    {"aeroplane", "bird"},
)
MIN_OVERLAP_IOU = 0.1  # A detection that overlaps no object by more than this is a background error.


def analyze_errors(matches: Matches) -> dict[str, float]:
    """Returns the fraction of detections in each of `ERROR_CATEGORIES`, as in section 4.2 of the paper.

    The fractions are taken over each class's top N detections, where N is its number of objects, and then averaged
    over the classes.
    """
    split = matches.split
    object_counts = count_objects_per_class(split, difficult=False)
    detections = matches.detections.take(matches.is_counted)
    detections = detections.take(np.argsort(detections.labels, kind="stable"))
    rank_in_class = np.arange(len(detections.labels)) - np.searchsorted(detections.labels, detections.labels)
    detections = detections.take(rank_in_class < object_counts[detections.labels])

    class_keys = [normalize_class_name(name) for name in split.class_names]
    is_in_group = np.array([[key in group for group in SIMILAR_CLASSES] for key in class_keys])
    counts = np.zeros((len(split.class_names), len(ERROR_CATEGORIES)))
    for sample, rows in detections.group_by_image(split.samples):
        labels = detections.labels[rows]
        ious = box_iou(detections.boxes[rows, None], sample.boxes[None])
        is_same_class = labels[:, None] == sample.labels[None]
        is_similar_class = is_in_group[labels] @ is_in_group[sample.labels].T
        overlaps = ious > MIN_OVERLAP_IOU
        conditions = [  # In the order of ERROR_CATEGORIES. The first that holds applies.
            (is_same_class & (ious > matches.min_iou)).any(1),
            (is_same_class & overlaps).any(1),
            (is_similar_class & overlaps).any(1),
            overlaps.any(1),
        ]
        categories = np.select(conditions, range(len(conditions)), default=len(conditions))
        np.add.at(counts, (labels, categories), 1)
    counts = counts[counts.any(1)]
    fractions = (counts / counts.sum(1, keepdims=True)).sum(0) / max(1, len(counts))
    return dict(zip(ERROR_CATEGORIES, fractions.tolist(), strict=True))


def compute_confusion_matrix(matches: Matches, score_threshold: float) -> Integer[np.ndarray, "labels labels"]:
    """Returns counts by true class (row) and detected class (column). The last row and column are the background."""
    detections = matches.detections
    background = len(matches.split.class_names)
    matrix = np.zeros((background + 1, background + 1), int)
    is_included = (detections.scores >= score_threshold) & matches.is_counted
    for sample, rows in detections.group_by_image(matches.split.samples):
        is_unmatched = ~sample.difficult
        # True positives are matched first, so that a detection of another class cannot take their objects.
        for row in sorted(rows[is_included[rows]], key=lambda row: not matches.is_true_positive[row]):
            label = detections.labels[row]
            is_eligible = is_unmatched & (sample.labels == label) if matches.is_true_positive[row] else is_unmatched
            ious = box_iou(detections.boxes[row, None], sample.boxes) * is_eligible
            if ious.max(initial=0) >= matches.min_iou:
                matrix[sample.labels[ious.argmax()], label] += 1
                is_unmatched[ious.argmax()] = False
            else:
                matrix[background, label] += 1
        np.add.at(matrix, (sample.labels[is_unmatched], background), 1)
    return matrix


def count_errors_per_image(matches: Matches, score_threshold: float) -> Integer[np.ndarray, " images"]:
    """Returns each image's number of false positives plus missed objects, at `score_threshold`."""
    image_indices, image_count = matches.detections.images, len(matches.split)
    is_included = matches.detections.scores >= score_threshold
    false_positives = np.bincount(image_indices[is_included & matches.is_false_positive], minlength=image_count)
    true_positives = np.bincount(image_indices[is_included & matches.is_true_positive], minlength=image_count)
    object_counts = np.array([(~sample.difficult).sum() for sample in matches.split.samples])
    return np.asarray(false_positives + object_counts - true_positives)
