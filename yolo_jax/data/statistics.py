"""Statistics of a split's objects, which guide the choice of grid size and input size."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Integer

from yolo_jax.data.samples import Split
from yolo_jax.ops.boxes import box_area


def count_objects_per_class(split: Split, difficult: bool = True) -> Integer[np.ndarray, " classes"]:
    """Returns the number of objects of each class, including the difficult ones if `difficult`."""
    labels = [sample.labels if difficult else sample.labels[~sample.difficult] for sample in split.samples]
    return np.bincount(np.concatenate([np.zeros(0, int), *labels]), minlength=len(split.class_names))


def compute_object_sizes(split: Split) -> Float[np.ndarray, " objects"]:
    """Returns the square root of each object's area, as a fraction of the side of the resized, square image."""
    return np.sqrt(box_area(_concatenate_normalized_boxes(split)))


def compute_aspect_ratio_range(split: Split) -> tuple[float, float]:
    """Returns the 1st and 99th percentiles of the images' width / height."""
    widths, heights = np.array([sample.size for sample in split.samples]).T
    min_ratio, max_ratio = np.quantile(widths / heights, [0.01, 0.99], method="nearest").tolist()
    return min_ratio, max_ratio


def compute_cell_collision_rate(split: Split, grid_size: int) -> float:
    """Returns the fraction of non-difficult objects that get no target because another is centered in their cell."""
    return compute_cell_collision_rates(split, [grid_size])[0]


def compute_cell_collision_rates(split: Split, grid_sizes: Sequence[int]) -> list[float]:
    """Returns `compute_cell_collision_rate` for each of `grid_sizes`, in one pass over the samples."""
    is_difficult = np.concatenate([np.zeros(0, bool), *(sample.difficult for sample in split.samples)])
    if is_difficult.all():
        return [0.0] * len(grid_sizes)
    image_indices = get_object_image_indices(split)[~is_difficult]
    boxes = _concatenate_normalized_boxes(split)[~is_difficult]
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    rates = []
    for grid_size in grid_sizes:
        columns, rows = np.minimum(centers * grid_size, grid_size - 1).astype(int).T
        cell_ids = (image_indices * grid_size + rows) * grid_size + columns
        rates.append(1 - len(np.unique(cell_ids)) / len(cell_ids))
    return rates


def get_object_image_indices(split: Split) -> Integer[np.ndarray, " objects"]:
    """Returns the sample index of each object of `split`."""
    object_counts = np.array([len(sample.labels) for sample in split.samples], int)
    return np.repeat(np.arange(len(split)), object_counts)


def _concatenate_normalized_boxes(split: Split) -> Float[np.ndarray, "objects 4"]:
    image_sizes = np.array([sample.size for sample in split.samples]).reshape(-1, 2)
    boxes = np.concatenate([np.zeros((0, 4)), *(sample.boxes for sample in split.samples)])
    return np.asarray(boxes / np.tile(image_sizes, 2)[get_object_image_indices(split)])
