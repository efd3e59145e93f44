"""Ranks the labels that a detector contradicts, as candidates for review.

A disagreement counts by the odds that the detector agrees with the labels in comparable cases. One that is common for
the class and the score is probably the detector's own error, and a rare one is probably the label's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Integer

from yolo_jax.data.samples import Split
from yolo_jax.evaluation.best_thresholds import OVERLAP_CHUNK_SIZE, compute_suppression_overlaps
from yolo_jax.evaluation.calibration import fit_agreement_odds
from yolo_jax.evaluation.matching import DetectionTable, Matches, match_detections
from yolo_jax.ops.boxes import box_iou

LABEL_KINDS = ("wrong_class", "loose", "spurious")  # The errors that an existing label can be.
MIN_DETECTION_SCORE = 0.003  # Lower detections are ignored.
DETECTED_SCORE = 0.05  # An object counts as detected above this.
SAME_OBJECT_IOU = 0.5  # Two boxes that overlap this much are on one object, whatever their classes.
MIN_PAIR_IOU = 0.2  # A detection that overlaps a label of its class this much may be on that label's object.
TIGHT_IOU = 0.6
# The `loose` odds fall off along a sigmoid of the IoU, with this midpoint and width.
LOOSE_IOU = 0.55
LOOSE_IOU_WIDTH = 0.03
# A detection of its class halves a label's `spurious` odds at the first score, and cancels them at the second.
WEAK_SUPPORT_SCORE = 0.002
FULL_SUPPORT_SCORE = 0.5
HALF_SCORE_ODDS = 10  # The odds at which an error's score is 0.5.
MIN_ERROR_SCORE = 0.05


class ScoredBox(NamedTuple):
    """One detection. `box` is xyxy in pixels."""

    label: int
    score: float
    box: Float[np.ndarray, "4"]


class LabelError(NamedTuple):
    """A suspected error.

    Attributes:
      image_index: the index of the sample.
      kind: "missing", or one of `LABEL_KINDS`.
      score: from 0 to 1. A higher score is more likely an error.
      object_index: the suspected label's row in the sample, or None if the label is missing.
      detection: the detection that contradicts the labels, or None if the label is spurious.
    """

    image_index: int
    kind: str
    score: float
    object_index: int | None
    detection: ScoredBox | None


class _Pairs(NamedTuple):
    """The pairs of a detection and an object that overlap by `MIN_PAIR_IOU`. Objects are indexed over the split."""

    detections: Integer[np.ndarray, " pairs"]
    objects: Integer[np.ndarray, " pairs"]
    ious: Float[np.ndarray, " pairs"]


class _Evidence(NamedTuple):
    """One detection for each object: its row, its score and its IoU with the object, or -1, 0 and 0."""

    rows: Integer[np.ndarray, " objects"]
    scores: Float[np.ndarray, " objects"]
    ious: Float[np.ndarray, " objects"]


def rank_label_errors(detections: DetectionTable, split: Split) -> list[LabelError]:
    """Returns the suspected errors in descending score order, with at most one for each label.

    Args:
      detections: after NMS, with a low score threshold.
      split: the labels. Difficult objects and crowd regions account for detections, but are never suspected.
    """
    matches = match_detections(detections.take(detections.scores > MIN_DETECTION_SCORE), split, SAME_OBJECT_IOU)
    detections = matches.detections
    object_labels = np.concatenate([sample.labels for sample in split.samples])
    pairs = _find_overlapping_pairs(detections, split)
    support, rival = _collect_evidence(detections, object_labels, pairs)

    is_unlabeled = matches.is_false_positive.copy()
    is_unlabeled[pairs.detections[pairs.ious >= SAME_OBJECT_IOU]] = False
    is_unlabeled[support.rows[support.rows >= 0]] = False
    kind_indices, odds = _compute_label_odds(object_labels, support, rival, detections)
    errors = [
        *_list_label_errors(matches, kind_indices, odds, support, rival),
        *_list_missing_labels(matches, is_unlabeled),
    ]
    return sorted(errors, key=lambda error: -error.score)


def _find_overlapping_pairs(detections: DetectionTable, split: Split) -> _Pairs:
    parts = [_Pairs(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    first_object_index = 0
    for sample, image_rows in detections.group_by_image(split.samples):
        for start in range(0, len(image_rows), OVERLAP_CHUNK_SIZE):
            rows = image_rows[start : start + OVERLAP_CHUNK_SIZE]
            ious = box_iou(detections.boxes[rows, None], sample.boxes[None])
            row_indices, object_indices = np.nonzero(ious >= MIN_PAIR_IOU)
            parts.append(_Pairs(rows[row_indices], first_object_index + object_indices, ious[ious >= MIN_PAIR_IOU]))
        first_object_index += len(sample.labels)
    return _Pairs(*map(np.concatenate, zip(*parts, strict=True)))


def _collect_evidence(
    detections: DetectionTable, object_labels: Integer[np.ndarray, " objects"], pairs: _Pairs
) -> tuple[_Evidence, _Evidence]:
    """Returns each object's support, the best detection of its class, and its rival, the best of another class.

    A detection supports only the object of its class that it overlaps most, and is no rival if it matches that one.
    """
    scores = detections.scores[pairs.detections]
    is_same_class = detections.labels[pairs.detections] == object_labels[pairs.objects]
    own_class_ious = np.zeros(len(detections.scores))
    np.maximum.at(own_class_ious, pairs.detections, pairs.ious * is_same_class)
    best_ious = own_class_ious[pairs.detections]

    def select_best(is_eligible: np.ndarray, weights: np.ndarray) -> _Evidence:
        order = np.flatnonzero(is_eligible)[np.argsort(-weights[is_eligible], kind="stable")]
        objects, first_indices = np.unique(pairs.objects[order], return_index=True)
        evidence = _Evidence(np.full(len(object_labels), -1), *np.zeros((2, len(object_labels))))
        for column, values in zip(evidence, (pairs.detections, scores, pairs.ious), strict=True):
            column[objects] = values[order[first_indices]]
        return evidence

    support = select_best(is_same_class & (pairs.ious == best_ious), scores * pairs.ious**2)
    rival = select_best((pairs.ious >= SAME_OBJECT_IOU) & (best_ious < SAME_OBJECT_IOU), scores)
    return support, rival


def _compute_label_odds(
    labels: Integer[np.ndarray, " objects"], support: _Evidence, rival: _Evidence, detections: DetectionTable
) -> tuple[Integer[np.ndarray, " objects"], Float[np.ndarray, " objects"]]:
    """Returns each label's most likely error, as an index into `LABEL_KINDS`, and its odds summed over the kinds."""
    is_detected = support.scores > DETECTED_SCORE
    top_scores = np.maximum(support.scores, rival.scores)
    wrong_class = fit_agreement_odds(support.scores >= rival.scores, top_scores > DETECTED_SCORE, labels, top_scores)
    wrong_class *= (top_scores - support.scores) ** 2 / top_scores.clip(MIN_DETECTION_SCORE)

    loose = fit_agreement_odds(support.ious > TIGHT_IOU, is_detected, labels, support.scores)
    loose *= np.sqrt(support.scores) / (1 + np.exp((support.ious - LOOSE_IOU) / LOOSE_IOU_WIDTH))

    is_class_known = np.isin(labels, detections.labels)
    # Doubled, because a wrong class on an object that the detector misses looks the same.
    spurious = 2 * fit_agreement_odds(is_detected, is_class_known, labels) * is_class_known
    spurious *= (1 - support.scores / FULL_SUPPORT_SCORE).clip(0) / (1 + support.scores / WEAK_SUPPORT_SCORE)

    odds = np.stack([wrong_class, loose, spurious])
    has_rival = rival.scores > support.scores.clip(DETECTED_SCORE)
    return np.where(has_rival, LABEL_KINDS.index("wrong_class"), odds.argmax(0)), odds.sum(0)


def _list_label_errors(
    matches: Matches,
    kind_indices: Integer[np.ndarray, " objects"],
    odds: Float[np.ndarray, " objects"],
    support: _Evidence,
    rival: _Evidence,
) -> Iterator[LabelError]:
    samples = matches.split.samples
    scores = _convert_odds_to_scores(odds)
    is_difficult = np.concatenate([sample.difficult for sample in samples])
    positions = [(image_index, row) for image_index, sample in enumerate(samples) for row in range(len(sample.labels))]
    for index in np.flatnonzero((scores >= MIN_ERROR_SCORE) & ~is_difficult).tolist():
        kind = LABEL_KINDS[kind_indices[index]]
        evidence = {"wrong_class": rival, "loose": support}.get(kind)
        detection = _get_scored_box(matches.detections, int(evidence.rows[index])) if evidence else None
        image_index, object_index = positions[index]
        yield LabelError(image_index, kind, float(scores[index]), object_index, detection)


def _list_missing_labels(matches: Matches, is_unlabeled: Bool[np.ndarray, " detections"]) -> Iterator[LabelError]:
    """Yields an error for each of the `is_unlabeled` detections that is the best one of its object."""
    is_detected = matches.detections.scores > DETECTED_SCORE
    detections = matches.detections.take(is_detected)
    _, overlaps = compute_suppression_overlaps(detections, matches.split)
    is_missing = is_unlabeled[is_detected] & (overlaps <= SAME_OBJECT_IOU)
    is_labeled = matches.is_true_positive[is_detected]
    odds = fit_agreement_odds(is_labeled, is_labeled | is_missing, detections.labels, detections.scores)
    scores = _convert_odds_to_scores(odds)
    for row in np.flatnonzero(is_missing & (scores >= MIN_ERROR_SCORE)).tolist():
        detection = _get_scored_box(detections, row)
        yield LabelError(int(detections.images[row]), "missing", float(scores[row]), None, detection)


def _convert_odds_to_scores(odds: Float[np.ndarray, " cases"]) -> Float[np.ndarray, " cases"]:
    return odds / (odds + HALF_SCORE_ODDS)


def _get_scored_box(detections: DetectionTable, row: int) -> ScoredBox:
    return ScoredBox(int(detections.labels[row]), float(detections.scores[row]), detections.boxes[row])
