"""The metrics of a set of detections on a split."""

import dataclasses
import functools
import math
from typing import Any, Self

import numpy as np

from yolo_jax.data.samples import Split
from yolo_jax.errors import UserError, validate_choice
from yolo_jax.evaluation.average_precision import (
    METRICS,
    PrecisionRecallCurve,
    choose_default_metric,
    compute_curves,
    is_voc_split,
)
from yolo_jax.evaluation.best_thresholds import Threshold, find_best_thresholds
from yolo_jax.evaluation.error_analysis import PAPER_ERRORS, analyze_errors
from yolo_jax.evaluation.label_errors import LabelError, rank_label_errors
from yolo_jax.evaluation.matching import MIN_IOU, DetectionTable, Matches, match_detections


@dataclasses.dataclass(frozen=True)
class Report:
    """The content of report.json, and the matches that it is computed from.

    Attributes:
      matches: every detection, with the outcome of matching it.
      curves: the precision-recall curve of each class that has objects.
      metric: "voc07" or "area".
      score_threshold: the score above which `false_positives` are counted.
      across_classes: whether the detections are the result of class-agnostic NMS.
      review_detections: the detections that `label_errors` compares the labels with, if not those of `matches`.
    """

    matches: Matches
    curves: dict[str, PrecisionRecallCurve]
    metric: str
    score_threshold: float = 0.0
    across_classes: bool = False
    review_detections: DetectionTable | None = None

    def __repr__(self) -> str:
        return f"Report(map={self.map:.4f}, metric={self.metric!r}, images={self.images})"

    @property
    def map(self) -> float:
        """The mean of `ap`, from 0 to 1. It is NaN if the split has no objects."""
        return float(np.mean(list(self.ap.values()))) if self.curves else math.nan

    @property
    def ap(self) -> dict[str, float]:
        """The average precision of each class that has objects, by class name."""
        return {name: curve.compute_average_precision(self.metric) for name, curve in self.curves.items()}

    @property
    def images(self) -> int:
        """The number of images that were evaluated."""
        return len(self.matches.split)

    @functools.cached_property
    def threshold(self) -> Threshold:
        """The score threshold and the NMS settings with the best F1."""
        return find_best_thresholds(self.matches, self.across_classes)

    @functools.cached_property
    def errors(self) -> dict[str, float]:
        """The paper's error analysis: the fraction of the top detections in each category."""
        return analyze_errors(self.matches)

    @functools.cached_property
    def label_errors(self) -> list[LabelError]:
        """The labels that the detections contradict, most likely error first."""
        return rank_label_errors(self.review_detections or self.matches.detections, self.matches.split)

    @property
    def paper_errors(self) -> dict[str, float] | None:
        """The paper's own `errors` if the split is from PASCAL VOC. On other data they are not comparable."""
        return PAPER_ERRORS if is_voc_split(self.matches.split) else None

    @functools.cached_property
    def false_positives(self) -> dict[str, Any]:
        """The false positives above `score_threshold`: their `count`, the `images` that have any, and `by_class`."""
        detections, class_names = self.matches.detections, self.matches.split.class_names
        detections = detections.take(self.matches.is_false_positive & (detections.scores > self.score_threshold))
        labels, counts = np.unique(detections.labels, return_counts=True)
        return {
            "score_threshold": self.score_threshold,
            "count": len(detections.scores),
            "images": len(np.unique(detections.images)),
            "by_class": {class_names[label]: count for label, count in zip(labels, counts.tolist(), strict=True)},
        }

    def with_metric(self, metric: str) -> Self:
        """Returns the report of the same matches under another `metric`."""
        return dataclasses.replace(self, metric=metric)

    def to_dict(self) -> dict[str, Any]:
        """Returns the content of report.json. An undefined mAP is None, since JSON has no NaN."""
        maps = {metric: self.with_metric(metric).map if self.curves else None for metric in METRICS}
        return {
            "map": maps[self.metric],
            "metric": self.metric,
            **{f"map_{metric}": value for metric, value in maps.items()},
            "iou": self.matches.min_iou,
            "split": self.matches.split.name,
            "images": self.images,
            "detections": len(self.matches.detections.scores),
            "ap": self.ap,
            "objects": {name: curve.object_count for name, curve in self.curves.items()},
            "errors": self.errors,
            "threshold": self.threshold._asdict(),
            "false_positives": self.false_positives,
        }


def evaluate_detections(
    detections: DetectionTable,
    split: Split,
    metric: str | None = None,
    iou: float = MIN_IOU,
    score_threshold: float = 0.0,
) -> Report:
    """Matches `detections` to the objects of `split`.

    Args:
      detections: with labels that index `split.class_names`.
      split: with boxes in pixels.
      metric: "voc07" or "area". The default is that of `choose_default_metric`.
      iou: the minimum IoU of a true positive.
      score_threshold: for `Report.false_positives`. AP uses every detection.

    Returns:
      The report.

    Raises:
      UserError: if `metric` or `iou` is invalid.
    """
    validate_metric_options(metric, iou)
    matches = match_detections(detections, split, iou)
    return Report(matches, compute_curves(matches), metric or choose_default_metric(split), score_threshold)


def validate_metric_options(metric: str | None, iou: float) -> None:
    """Raises `UserError` unless `metric` is None or one of `METRICS`, and `iou` is in (0, 1]."""
    if metric:
        validate_choice("metric", metric, METRICS)
    if not 0 < iou <= 1:
        raise UserError(f"iou is {iou}; it must be above 0 and at most 1.")


def validate_has_objects(split: Split) -> None:
    """Raises `UserError` if `split` has no non-difficult object, so that it gives neither targets nor an mAP."""
    if all(sample.difficult.all() for sample in split.samples):
        raise UserError(f"The {split.name} split has no objects to train on or to score. Choose another split.")
