"""Detects objects in flipped training images, so that a detector can contradict the labels that it was trained on.

A detector memorizes its training labels, including the wrong ones. Little of that carries over to a flipped image, and
less to the mean of several flips.
"""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Integer
from PIL import Image

from yolo_jax.data.images import decode_image
from yolo_jax.data.samples import Split
from yolo_jax.data.statistics import count_objects_per_class
from yolo_jax.detector import Detector, forward
from yolo_jax.evaluation.label_errors import MIN_DETECTION_SCORE, SAME_OBJECT_IOU
from yolo_jax.evaluation.matching import DetectionTable
from yolo_jax.evaluation.report import evaluate_detections
from yolo_jax.evaluation.split_detection import detect_inputs
from yolo_jax.inference.pipeline import TiledInput, load_tiled_input
from yolo_jax.ops.boxes import box_iou
from yolo_jax.ops.split_membership import SplitMembership
from yolo_jax.runtime.console import format_count

logger = logging.getLogger(__name__)

# Each flip, with the axes, x and y, that it reverses.
FLIPS = {
    Image.Transpose.FLIP_LEFT_RIGHT: (True, False),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, True),
    Image.Transpose.ROTATE_180: (True, True),
}
# A class that keeps less of its AP in a flip depends on orientation, as a left arrow or a digit does.
MIN_ORIGINAL_AP_RATIO = 0.5
MIN_BEST_FLIP_AP_RATIO = 0.9  # A much worse flip, such as of a person upside down, would only add noise to the mean.


def redetect_training_images(
    detector: Detector, detections: DetectionTable, split: Split, membership: SplitMembership, tiles: int | str
) -> DetectionTable:
    """Returns `detections` with those of each training image replaced by the mean detections on its flips.

    Args:
      detector: produced `detections`.
      detections: of all images of `split`.
      split: an audited split.
      membership: identifies the training images.
      tiles: as for `detect`.
    """
    is_trained = np.array([membership.is_train(sample.checksum) for sample in split.samples])
    if not is_trained.any():
        return detections
    indices = np.flatnonzero(is_trained)
    logger.info("label errors: detecting again in %s, flipped", format_count(len(indices), "training image"))
    train_split = dataclasses.replace(split, samples=[split.samples[index] for index in indices.tolist()])
    original = detections.take(is_trained[detections.images])
    original = original._replace(images=np.searchsorted(indices, original.images))
    flipped: list[DetectionTable] = []
    for flip in FLIPS:
        if flip == Image.Transpose.ROTATE_180 and not find_usable_flips(original, flipped, train_split)[-1].any():
            break  # No class is recognized upside down.
        flipped.append(detect_flipped(detector, train_split, tiles, flip))
    selected = combine_flips(original, flipped, train_split)
    return detections.take(~is_trained[detections.images]).append(selected._replace(images=indices[selected.images]))


def detect_flipped(detector: Detector, split: Split, tiles: int | str, flip: Image.Transpose) -> DetectionTable:
    """Like `detect_split`, on images with one of `FLIPS` applied. The boxes are flipped back."""

    def load_input(index: int) -> TiledInput:
        return load_tiled_input(decode_image(split.samples[index].image).pixels.transpose(flip), detector, tiles)

    detections = detect_inputs(forward, detector, load_input, split, detector.grid)
    sizes = np.array([sample.size for sample in split.samples])[detections.images]
    reversed_boxes = np.tile(sizes, 2) - np.roll(detections.boxes, 2, axis=1)
    return detections._replace(boxes=np.where(np.tile(FLIPS[flip], 2), reversed_boxes, detections.boxes))


def find_usable_flips(
    original: DetectionTable, flipped: Sequence[DetectionTable], split: Split
) -> Bool[np.ndarray, "flips classes"]:
    """Returns whether each class is recognized in each flip. A class without objects is recognized in none."""

    def compute_class_aps(detections: DetectionTable) -> Float[np.ndarray, " classes"]:
        aps = evaluate_detections(detections, split, "area").ap
        return np.array([aps.get(name, np.nan) for name in split.class_names])

    flipped_aps = np.array([compute_class_aps(detections) for detections in flipped])
    original_threshold = MIN_ORIGINAL_AP_RATIO * compute_class_aps(original)
    best_flip_threshold = MIN_BEST_FLIP_AP_RATIO * flipped_aps.max(0)
    return np.asarray(flipped_aps >= np.maximum(original_threshold, best_flip_threshold))


def combine_flips(original: DetectionTable, flipped: Sequence[DetectionTable], split: Split) -> DetectionTable:
    """Returns each class's mean detections over its usable flips, or its `original` ones if it has none."""
    is_usable = find_usable_flips(original, flipped, split)
    flip_counts = is_usable.sum(0)
    labels = np.flatnonzero(count_objects_per_class(split, difficult=False))
    if oriented_names := [split.class_names[label] for label in labels if not flip_counts[label]]:
        names = ", ".join(oriented_names)
        logger.info("note: these classes are not recognized when flipped, so fewer label errors are found: %s", names)
    tables = [table.take(class_mask[table.labels]) for table, class_mask in zip(flipped, is_usable, strict=True)]
    averaged = average_detections(functools.reduce(DetectionTable.append, tables), flip_counts, split)
    return original.take(flip_counts[original.labels] == 0).append(averaged)


def average_detections(
    detections: DetectionTable, view_counts: Integer[np.ndarray, " classes"], split: Split
) -> DetectionTable:
    """Merges the detections of one object from several views. A view that lacks the object counts with a score of 0.

    This is weighted boxes fusion (Solovyev et al. 2021), with each cluster gathered around its highest-scoring box.
    """
    detections = detections.take(detections.scores > MIN_DETECTION_SCORE)
    detections = detections.take(np.argsort(-detections.scores, kind="stable"))
    _, labels, scores, boxes = detections
    merged = detections._replace(scores=np.zeros_like(scores), boxes=boxes.copy())
    for _, rows in detections.group_by_image(split.samples):
        while len(rows):
            top_row = rows[0]
            is_member = (labels[rows] == labels[top_row]) & (box_iou(boxes[rows], boxes[rows[:1]]) > SAME_OBJECT_IOU)
            is_member[0] = True  # Even if its box has no area.
            view_count = view_counts[labels[top_row]]
            members, rows = rows[is_member][:view_count], rows[~is_member]
            merged.scores[top_row] = scores[members].sum() / view_count
            merged.boxes[top_row] = np.average(boxes[members], axis=0, weights=scores[members])
    return merged.take(merged.scores > 0)
