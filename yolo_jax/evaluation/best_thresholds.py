"""Finds the score threshold and the NMS settings that maximize a detector's F1 score, pooled over all classes."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from yolo_jax.data.samples import Split
from yolo_jax.data.statistics import count_objects_per_class
from yolo_jax.evaluation.matching import DetectionTable, Matches, match_detections
from yolo_jax.ops.boxes import box_iou

NMS_IOU_CANDIDATES = (0.4, 0.5, 0.3)  # The first wins a tie. Evaluation applies NMS at the highest.
OVERLAP_CHUNK_SIZE = 256  # Bounds the memory of the pairwise IoUs in an image with thousands of detections.


class Threshold(NamedTuple):
    """The precision and recall of the detections above `score`, after NMS at `iou`. The fields are report keys.

    With `across_classes`, that NMS is class-agnostic.
    """

    score: float
    precision: float
    recall: float
    iou: float
    across_classes: bool = False

    @property
    def f1(self) -> float:
        return 2 * self.precision * self.recall / (self.precision + self.recall or 1)


def find_best_thresholds(matches: Matches, across_classes: bool = False) -> Threshold:
    """Returns the thresholds with the best F1. Their recall is 0 if there is no true positive.

    Args:
      matches: the detections after NMS at the highest of `NMS_IOU_CANDIDATES`.
      across_classes: whether that NMS was class-agnostic. If not, both are compared, and per-class NMS wins a tie.
    """
    baseline = _find_best_score_threshold(matches, max(NMS_IOU_CANDIDATES), across_classes)
    if not baseline.recall:
        return baseline
    # For speed, drop the detections below half of the best score threshold. The highest of them is kept, because a
    # threshold lies midway between a detection's score and the next lower one.
    previous_scores = np.append(np.inf, matches.detections.scores)[:-1]
    detections = matches.detections.take(previous_scores > baseline.score / 2)
    same_class_overlaps, any_class_overlaps = compute_suppression_overlaps(detections, matches.split)
    candidates = []
    for is_agnostic, nms_iou in itertools.product((True,) if across_classes else (False, True), NMS_IOU_CANDIDATES):
        if (is_agnostic, nms_iou) == (baseline.across_classes, baseline.iou):
            candidates.append(baseline)
        else:
            is_kept = (any_class_overlaps if is_agnostic else same_class_overlaps) <= nms_iou
            stricter_matches = match_detections(detections.take(is_kept), matches.split, matches.min_iou)
            candidates.append(_find_best_score_threshold(stricter_matches, nms_iou, is_agnostic))
    return max(candidates, key=lambda threshold: threshold.f1)


def _find_best_score_threshold(matches: Matches, nms_iou: float, across_classes: bool) -> Threshold:
    """The threshold is midway between the scores of the last detection to keep and the next."""
    if not matches.is_true_positive.any():
        return Threshold(0.0, 0.0, 0.0, nms_iou, across_classes)
    object_count = count_objects_per_class(matches.split, difficult=False).sum()
    scores = matches.detections.scores
    next_scores = np.append(scores[1:], scores[-1] / 2)
    cumulative_tp = matches.is_true_positive.cumsum()
    detection_counts = matches.is_counted.cumsum()
    half_f1 = cumulative_tp / (detection_counts + object_count)
    best = np.argmax(half_f1 * (next_scores != scores))  # No threshold separates equal scores.
    return Threshold(
        score=float((scores[best] + next_scores[best]) / 2),
        precision=float(cumulative_tp[best] / max(1, detection_counts[best])),
        recall=float(cumulative_tp[best] / object_count),
        iou=nms_iou,
        across_classes=across_classes,
    )


def compute_suppression_overlaps(detections: DetectionTable, split: Split) -> Float[np.ndarray, "2 detections"]:
    """Returns each detection's highest IoU with a higher-scoring one of its class, and with one of any class.

    Dropping the detections in which these exceed a threshold approximates a stricter NMS.
    """
    overlaps = np.zeros((2, len(detections.scores)))
    for _, image_rows in detections.group_by_image(split.samples):
        for start in range(0, len(image_rows), OVERLAP_CHUNK_SIZE):
            rows = image_rows[start : start + OVERLAP_CHUNK_SIZE]
            previous_rows = image_rows[: start + OVERLAP_CHUNK_SIZE]
            ious = box_iou(detections.boxes[rows, None], detections.boxes[None, previous_rows])
            ious *= previous_rows[None] < rows[:, None]
            is_same_class = detections.labels[rows, None] == detections.labels[None, previous_rows]
            overlaps[:, rows] = (ious * is_same_class).max(1), ious.max(1)
    return overlaps
