"""Finds labels that are valid but that a detector cannot learn."""

from collections.abc import Sequence

import numpy as np

from yolo_jax.data.samples import Problem, Split, concatenate_splits
from yolo_jax.data.small_objects import needs_tiles
from yolo_jax.ops.boxes import box_iou

# The largest automatic input_size is 672 pixels. An object under half of a 14-pixel grid cell cannot be learned.
MAX_AUTO_INPUT_SIZE = 672
MIN_OBJECT_PIXELS = 7
SAME_BOX_IOU = 0.95


def find_untrained_classes(splits: Sequence[Split]) -> list[Problem]:
    """Returns a problem for each class that has objects in an evaluation split and none in the training splits."""
    train_parts = [split for split in splits if split.name.startswith("train")]
    if not train_parts:
        return []
    train_labels = _find_first_label_files(concatenate_splits(train_parts))
    problems = []
    for split in splits:
        for label, label_file in _find_first_label_files(split).items():
            if label not in train_labels:
                kind = f"class with objects in {split.name} and none in train: it cannot be learned"
                problems.append(Problem(label_file, kind, f"has class {split.class_names[label]}"))
    return problems


def find_tiny_objects(split: Split) -> list[Problem]:
    """Returns a problem for each image of the audited `split` with objects too small for any automatic input size."""
    if needs_tiles(split):
        remedy = "--config=finetune trains on tiles automatically, and other configs with --config.tile_size=auto"
    else:
        remedy = "they are too few for automatic tiles; to detect them, set --config.tile_size or --config.input_size"
    kind = (
        f"image with objects too small to learn without tiles (under {MIN_OBJECT_PIXELS} pixels at the largest "
        f"automatic input_size, {MAX_AUTO_INPUT_SIZE}): {remedy}"
    )
    problems = []
    for sample in split.samples:
        boxes = sample.get_normalized_boxes()[~sample.difficult]
        sizes = np.sqrt(np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)) * MAX_AUTO_INPUT_SIZE
        tiny_count = np.count_nonzero(sizes < MIN_OBJECT_PIXELS)
        if tiny_count:
            problems.append(Problem(sample.origin, kind, f"has {tiny_count}, the smallest {sizes.min():.1f} pixels"))
    return problems


def find_multilabel_boxes(split: Split) -> list[Problem]:
    """Returns a problem for each image of the audited `split` that has the same box under two classes."""
    kind = "image with two classes on one box: a grid cell learns only one class"
    problems = []
    for sample in split.samples:
        boxes, labels = sample.boxes[~sample.difficult], sample.labels[~sample.difficult]
        for label in np.unique(labels)[:-1].tolist():
            is_later_class = labels > label
            ious = box_iou(boxes[labels == label, None], boxes[None, is_later_class])
            other_labels = labels[is_later_class][(ious >= SAME_BOX_IOU).any(0)]
            if len(other_labels):
                detail = f"has a box labeled both {split.class_names[label]} and {split.class_names[other_labels[0]]}"
                problems.append(Problem(sample.origin, kind, detail))
                break
    return problems


def _find_first_label_files(split: Split) -> dict[int, str]:
    """Returns, for each class with a non-difficult object in `split`, the first label file that has one."""
    label_files: dict[int, str] = {}
    for sample in split.samples:
        for label in sample.labels[~sample.difficult].tolist():
            label_files.setdefault(label, sample.origin)
    return label_files
