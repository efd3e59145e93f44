"""Matches detections to ground-truth objects by the rules of the VOC devkit."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Integer

from yolo_jax.data.samples import Sample, Split
from yolo_jax.ops.boxes import box_area, box_intersection_area, box_iou

MIN_IOU = 0.5


class DetectionTable(NamedTuple):
    """The detections of a whole split, one per row. `images` index its samples, and `boxes` are xyxy in pixels."""

    images: Integer[np.ndarray, " detections"]
    labels: Integer[np.ndarray, " detections"]
    scores: Float[np.ndarray, " detections"]
    boxes: Float[np.ndarray, "detections 4"]

    def take(self, rows: np.ndarray) -> Self:
        """Returns the detections that the indices or the mask in `rows` select."""
        return type(self)(*(column[rows] for column in self))

    def append(self, other: Self) -> Self:
        """Returns a new table with these detections, followed by those of `other`."""
        return type(self)(*map(np.concatenate, zip(self, other, strict=True)))

    def group_by_image(self, samples: Sequence[Sample]) -> Iterator[tuple[Sample, Integer[np.ndarray, " rows"]]]:
        """Yields each sample with the row indices of its detections, in ascending order."""
        return zip(samples, group_indices(self.images, len(samples)), strict=True)


@dataclasses.dataclass(frozen=True)
class Matches:
    """Detections in order of descending score, with the outcome of matching each.

    A detection of a difficult object, or inside an `iscrowd` region, is neither a true nor a false positive.
    """

    split: Split
    detections: DetectionTable
    is_true_positive: Bool[np.ndarray, " detections"]
    is_false_positive: Bool[np.ndarray, " detections"]
    min_iou: float

    @property
    def is_counted(self) -> Bool[np.ndarray, " detections"]:
        return self.is_true_positive | self.is_false_positive


def match_detections(detections: DetectionTable, split: Split, min_iou: float = MIN_IOU) -> Matches:
    """Matches each detection to the object of its class with the highest IoU, if that is at least `min_iou`.

    If a higher-scoring detection has matched that object, the detection is a false positive. Unlike in COCO, it does
    not fall back to another object.
    """
    detections = detections.take(np.argsort(-detections.scores, kind="stable"))
    is_true_positive = np.zeros(len(detections.scores), bool)
    is_ignored = np.zeros(len(detections.scores), bool)
    for sample, rows in detections.group_by_image(split.samples):
        if not len(rows) or not len(sample.labels):
            continue
        boxes = detections.boxes[rows, None]
        is_same_class = detections.labels[rows, None] == sample.labels[None]
        ious = np.where(is_same_class & ~sample.crowd[None], box_iou(boxes, sample.boxes[None]), -1)
        best_objects = ious.argmax(1)
        has_match = ious.max(1) >= min_iou
        is_ignored[rows] = has_match & sample.difficult[best_objects]

        is_candidate = has_match & ~sample.difficult[best_objects]
        _, first_per_object = np.unique(best_objects[is_candidate], return_index=True)
        is_true_positive[rows[is_candidate][first_per_object]] = True
        if sample.crowd.any():
            is_inside = box_intersection_area(boxes, sample.boxes[None]) >= min_iou * box_area(boxes)
            is_ignored[rows] |= (is_inside & is_same_class & sample.crowd[None]).any(1)
    return Matches(split, detections, is_true_positive, ~is_true_positive & ~is_ignored, min_iou)


def group_indices(values: Integer[np.ndarray, " rows"], group_count: int) -> list[np.ndarray]:
    """Returns, for each value in `range(group_count)`, the indices at which `values` has it, in ascending order."""
    narrow_values = values.astype(np.min_scalar_type(values.max(initial=0)))  # NumPy radix-sorts up to 16 bits.
    order = np.argsort(narrow_values, kind="stable")
    return np.split(order, np.searchsorted(values[order], np.arange(1, group_count)))
