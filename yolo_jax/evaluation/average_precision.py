"""Precision-recall curves, and the two definitions of average precision (AP) that PASCAL VOC has used."""

import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer

from yolo_jax.data.samples import Split
from yolo_jax.data.statistics import count_objects_per_class
from yolo_jax.evaluation.matching import Matches, group_indices
from yolo_jax.ops.class_names import VOC_CLASSES, normalize_class_name

METRICS = ("voc07", "area")
VOC2007_IMAGE_NAME = re.compile(r"(.*/)?00\d{4}(\.\w+)?")  # 000001 to 009963. Later years' names start with the year.
VOC_IMAGE_NAME = re.compile(r"(.*/)?(00\d{4}|20(0[7-9]|1[0-2])_\d{6})(\.\w+)?")
VOC_IMAGE_SIZE = 500  # The longer side of 96% of VOC 2007's images, and the maximum.


class PrecisionRecallCurve(NamedTuple):
    """One class's curve, with a point for each of its detections in order of descending score.

    Attributes:
      cumulative_tp: the number of true positives up to and including each detection.
      object_count: the number of non-difficult objects of the class.
    """

    cumulative_tp: Integer[np.ndarray, " detections"]
    object_count: int

    @property
    def recall(self) -> Float[np.ndarray, " detections"]:
        return self.cumulative_tp / self.object_count

    @property
    def precision(self) -> Float[np.ndarray, " detections"]:
        return self.cumulative_tp / np.arange(1, len(self.cumulative_tp) + 1)

    def compute_average_precision(self, metric: str) -> float:
        """Returns the mean interpolated precision at recall 0, 0.1, ..., 1 ("voc07"), or its integral ("area")."""
        interpolated_precision = np.maximum.accumulate(np.append(self.precision, 0)[::-1])[::-1]
        if metric == "voc07":
            # Recall is compared in integers, because 0.1 * 3 > 3 / 10 in floating point.
            indices = np.searchsorted(10 * self.cumulative_tp, np.arange(11) * self.object_count)
            return float(interpolated_precision[indices].mean())
        return float(interpolated_precision[:-1] @ np.diff(self.recall, prepend=0))


def compute_curves(matches: Matches) -> dict[str, PrecisionRecallCurve]:
    """Returns the curve of each class that has objects, by class name."""
    class_names = matches.split.class_names
    is_true_positive = matches.is_true_positive[matches.is_counted]
    rows_by_class = group_indices(matches.detections.labels[matches.is_counted], len(class_names))
    object_counts = count_objects_per_class(matches.split, difficult=False).tolist()
    return {
        name: PrecisionRecallCurve(is_true_positive[rows].cumsum(), object_count)
        for name, rows, object_count in zip(class_names, rows_by_class, object_counts, strict=True)
        if object_count
    }


def choose_default_metric(split: Split) -> str:
    """Returns "voc07" for images of VOC 2007, in any label format, and "area" for all other data."""
    return "voc07" if is_voc_split(split, VOC2007_IMAGE_NAME) else "area"


def is_voc_split(split: Split, image_name_pattern: re.Pattern[str] = VOC_IMAGE_NAME) -> bool:
    """Returns whether `split` has images of PASCAL VOC, by default of any year.

    Many datasets reuse VOC's classes, layout or numbering, so the image names, sizes and classes must all agree.
    """
    if not all(sample.size and image_name_pattern.fullmatch(sample.name) for sample in split.samples):
        return False
    longer_sides = [max(sample.size) for sample in split.samples if sample.size]
    has_voc_sizes = max(longer_sides, default=0) == VOC_IMAGE_SIZE
    used_labels = np.flatnonzero(count_objects_per_class(split))
    has_voc_classes = all(normalize_class_name(split.class_names[label]) in VOC_CLASSES for label in used_labels)
    return has_voc_sizes and has_voc_classes
