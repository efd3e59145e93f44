"""Decides from a split's labels whether its images need tiles, and of what size and overlap."""

import math

import numpy as np
from jaxtyping import Float

from yolo_jax import limits
from yolo_jax.data.samples import Split
from yolo_jax.data.statistics import compute_object_sizes
from yolo_jax.errors import UserError
from yolo_jax.ops.tiling import EDGE_MARGIN, MIN_TILE_SIZE, TileLevel, Tiling

# Objects need tiles if they are under one cell of this grid, which is the finest automatic one on a CPU.
MAX_UNTILED_GRID_SIZE = 40
MIN_OBJECTS_PER_CLASS = 20  # The sizes of fewer objects are too noisy to decide the resolution of a whole dataset.
MAX_UPSAMPLING = 4  # Input pixels per image pixel.
COVERED_QUANTILE = 0.95  # This fraction of each class's objects is unclipped in some tile, wherever they are.
MAX_OVERLAP = 1 / 4  # A fraction of the tile's side. For longer objects, another level is cheaper than more overlap.
LEVEL_SIZE_RATIO = 3


def needs_tiles(split: Split, grid_size: int = 0) -> bool:
    """Returns whether the small objects of `split` are under one cell of every automatic grid, and of `grid_size`."""
    median_size = _compute_smallest_median(split, compute_object_sizes(split))
    return median_size * max(grid_size, MAX_UNTILED_GRID_SIZE) < 1


def choose_tile_size(split: Split, input_size: int, object_size: float) -> int:
    """Returns the tile side, in image pixels, at which the small objects of `split` are `object_size` input pixels."""
    median_size = _compute_smallest_median(split, np.sqrt(np.prod(_get_box_sizes(split), axis=1)))
    scale = min(object_size / median_size, MAX_UPSAMPLING)
    return int(np.clip(round(input_size / scale), MIN_TILE_SIZE, limits.MAX_TILE_SIZE))


def choose_tiling(split: Split, tile_size: int) -> Tiling:
    """Returns tiles of `tile_size` with the overlap that the objects of `split` need, or () if `tile_size` is 0.

    Levels of larger tiles are added until the long objects fit into an overlap, or a tile covers a whole image.
    """
    if not tile_size:
        return ()
    if not MIN_TILE_SIZE <= tile_size <= limits.MAX_TILE_SIZE:
        raise UserError(
            f"config.tile_size is {tile_size}; it must be 0, or from {MIN_TILE_SIZE} to {limits.MAX_TILE_SIZE:,}."
        )
    object_length = max(
        (np.quantile(lengths, COVERED_QUANTILE) for lengths in _group_by_class(split, _get_box_sizes(split).max(1))),
        default=0.0,
    )
    max_size = min(max(max(sample.size or ()) for sample in split.samples), limits.MAX_TILE_SIZE)
    levels = []
    while True:
        required_overlap = math.ceil(object_length + 2 * EDGE_MARGIN * tile_size)
        max_overlap = int(MAX_OVERLAP * tile_size)
        levels.append(TileLevel(tile_size, min(required_overlap, max_overlap)))
        if required_overlap <= max_overlap or tile_size >= max_size:
            return tuple(levels)
        tile_size = min(LEVEL_SIZE_RATIO * tile_size, max_size)


def _compute_smallest_median(split: Split, sizes: Float[np.ndarray, " objects"]) -> float:
    """Returns the smallest median of `sizes` over the classes, because a rare class counts as much in mAP."""
    return min((float(np.median(class_sizes)) for class_sizes in _group_by_class(split, sizes)), default=math.inf)


def _group_by_class(split: Split, values: Float[np.ndarray, " objects"]) -> list[Float[np.ndarray, " _"]]:
    """Returns the `values` of all non-difficult objects, followed by those of each class that has enough of them."""
    is_scored = ~np.concatenate([np.zeros(0, bool), *(sample.difficult for sample in split.samples)])
    if not is_scored.any():
        return []
    labels = np.concatenate([sample.labels for sample in split.samples])[is_scored]
    common_labels = np.flatnonzero(np.bincount(labels) >= MIN_OBJECTS_PER_CLASS)
    return [values[is_scored], *(values[is_scored][labels == label] for label in common_labels)]


def _get_box_sizes(split: Split) -> Float[np.ndarray, "objects 2"]:
    boxes = np.concatenate([np.zeros((0, 4)), *(sample.boxes for sample in split.samples)])
    box_sizes: np.ndarray = boxes[:, 2:] - boxes[:, :2]
    return box_sizes
