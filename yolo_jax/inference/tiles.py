"""Splits an image into overlapping tiles, and merges the tiles' detections.

Windows and boxes are xyxy, normalized to 0..1. Everything here runs on the host, in NumPy.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Integer

from yolo_jax import limits
from yolo_jax.detector import NmsOptions
from yolo_jax.errors import UserError
from yolo_jax.ops.boxes import box_intersection_area, box_iou
from yolo_jax.ops.nms import Detections
from yolo_jax.ops.tiling import EDGE_MARGIN

AUTO = "auto"
Windows = Float[np.ndarray, "windows 4"]
FULL_WINDOW = np.array([[0.0, 0.0, 1.0, 1.0]])
# tiles="auto" applies only to an aspect ratio beyond MAX_UNTILED_ASPECT_RATIO that is also outside the model's
# training range by a factor of ASPECT_RATIO_TOLERANCE.
MAX_UNTILED_ASPECT_RATIO = 3.0
ASPECT_RATIO_TOLERANCE = 1.5
TILE_OVERLAP = 1 / 3  # A fraction of the tile's side.
OUTWARD_SIGNS = np.array([-1, -1, 1, 1])  # The direction in which each xyxy coordinate enlarges a box.


class MergedDetections(NamedTuple):
    """Detections in image coordinates, sorted by descending score.

    Attributes:
      is_clipped: whether the box still ends at a tile edge, because no adjacent tile detected the rest of the object.
    """

    boxes: Float[np.ndarray, "detections 4"]
    scores: Float[np.ndarray, " detections"]
    labels: Integer[np.ndarray, " detections"]
    is_clipped: Bool[np.ndarray, " detections"]


def validate_tiles(tiles: int | str) -> None:
    """Raises `UserError` unless `tiles` is "auto" or a supported number of tiles."""
    if tiles != AUTO and not (isinstance(tiles, int) and 1 <= tiles <= limits.MAX_TILES_PER_IMAGE):
        raise UserError(
            f'tiles is {tiles!r}; it must be "{AUTO}" or an integer from 1 to {limits.MAX_TILES_PER_IMAGE:,}.'
        )


def compute_tile_windows(
    image_size: tuple[int, int], aspect_ratio_range: tuple[float, float], tiles: int | str, image_name: str
) -> Windows:
    """Returns the windows of an image on which the network runs.

    Args:
      image_size: the width and height in pixels.
      aspect_ratio_range: the minimum and maximum width / height of the model's training images. A tile's aspect
        ratio is their geometric mean.
      tiles: the number of tiles along the longer side, or "auto".
      image_name: identifies the image in error messages.

    Returns:
      The tiles, preceded by the full image for objects larger than a tile. The full image is omitted only if `tiles`
      is a number and the image's aspect ratio is far outside `aspect_ratio_range`.

    Raises:
      UserError: if the number of tiles exceeds `limits.MAX_TILES_PER_IMAGE`.
    """
    width, height = image_size
    aspect_ratio = width / height
    min_training_ratio, max_training_ratio = aspect_ratio_range
    min_untiled_ratio = min(1 / MAX_UNTILED_ASPECT_RATIO, min_training_ratio / ASPECT_RATIO_TOLERANCE)
    max_untiled_ratio = max(MAX_UNTILED_ASPECT_RATIO, max_training_ratio * ASPECT_RATIO_TOLERANCE)
    is_in_training_range = min_untiled_ratio <= aspect_ratio <= max_untiled_ratio
    if tiles == 1 or (tiles == AUTO and is_in_training_range):
        return FULL_WINDOW

    # The image's width and height, in units in which a tile is square.
    image_extent = np.array([aspect_ratio / math.sqrt(min_training_ratio * max_training_ratio), 1])
    if tiles == AUTO:
        tile_side = image_extent.min()
    else:
        longer_axis = 0 if width >= height else 1
        tile_side = image_extent[longer_axis] / (int(tiles) - (int(tiles) - 1) * TILE_OVERLAP)
    tile_size = np.minimum(tile_side / image_extent, 1)
    tile_counts = np.ceil((1 / tile_size - TILE_OVERLAP) / (1 - TILE_OVERLAP) - 1e-6).astype(int)
    if tile_counts.prod() > limits.MAX_TILES_PER_IMAGE:
        raise UserError(
            f"{image_name} is {width:,} x {height:,} pixels, which needs {tile_counts.prod():,} tiles; the limit is "
            f"{limits.MAX_TILES_PER_IMAGE:,}. Pass a smaller --tiles."
        )
    offsets = [np.linspace(0, 1 - size, count) for size, count in zip(tile_size, tile_counts, strict=True)]
    top_left = np.stack(np.meshgrid(*offsets), axis=-1).reshape(-1, 2)
    windows = np.hstack([top_left, top_left + tile_size[None]])
    return np.vstack([FULL_WINDOW, windows]) if tiles == AUTO or is_in_training_range else windows


def merge_tile_detections(
    tile_detections: Sequence[Detections],
    windows: Windows,
    nms_options: NmsOptions,
    overlaps: float | Float[np.ndarray, " windows"] = TILE_OVERLAP,
) -> MergedDetections:
    """Merges the detections of overlapping tiles by greedy NMS, and joins boxes that tile edges have split.

    Two boxes from different tiles are one object if their IoU, within the region that both tiles cover, exceeds the
    IoU threshold. The higher score is kept, and each clipped side of its box is extended to that of the other box.

    Args:
      tile_detections: the unpadded detections of each tile, normalized to that tile.
      windows: the window of each tile.
      nms_options: supplies `iou_threshold` and `across_classes`.
      overlaps: the minimum overlap of each tile with its neighbors, as a fraction of its side.

    Returns:
      The detections of the image.
    """
    scores = np.concatenate([detections.scores for detections in tile_detections])
    order = np.argsort(-scores, kind="stable")
    scores = scores[order]
    labels = np.concatenate([detections.labels for detections in tile_detections])[order]
    tile_boxes = np.concatenate([detections.boxes for detections in tile_detections])[order]
    detection_counts = [len(detections.scores) for detections in tile_detections]
    tile_indices = np.repeat(np.arange(len(windows)), detection_counts)[order]

    # The region in which each box was observed. It grows as the box is joined to its parts in other tiles.
    regions = windows[tile_indices]
    boxes = regions[:, [0, 1, 0, 1]] + tile_boxes * np.tile(regions[:, 2:] - regions[:, :2], 2)
    is_inner_edge = OUTWARD_SIGNS[None] * (FULL_WINDOW - regions) > 1e-6
    is_side_clipped = (np.abs(tile_boxes - FULL_WINDOW) < EDGE_MARGIN) & is_inner_edge
    # A clipped box that lies inside the overlap is often misclassified, and the adjacent tile shows more of it.
    distance_from_edge = np.abs(tile_boxes[:, [2, 3, 0, 1]] - FULL_WINDOW)
    row_overlaps = np.broadcast_to(overlaps, len(windows))[tile_indices, None]
    is_candidate = ~(is_side_clipped & (distance_from_edge < row_overlaps - EDGE_MARGIN)).any(axis=1)
    groups = np.zeros_like(labels) if nms_options.across_classes else labels

    @functools.cache
    def find_nearby_rows(*region: float) -> np.ndarray:
        intersects_region = box_intersection_area(windows, np.array([region])) > 0
        return np.flatnonzero(intersects_region[tile_indices])

    kept_rows = []
    for row in range(len(scores)):
        if not is_candidate[row]:
            continue
        kept_rows.append(row)
        is_candidate[row] = False
        merged_tiles = [tile_indices[row]]
        while True:
            rows = find_nearby_rows(*regions[row])
            rows = rows[is_candidate[rows] & (groups[rows] == groups[row])]
            rows = rows[~np.isin(tile_indices[rows], merged_tiles)]
            iou = box_iou(_clip_boxes(boxes[None, row], regions[rows]), _clip_boxes(boxes[rows], regions[None, row]))
            matching_rows = rows[iou > nms_options.iou_threshold]
            if not len(matching_rows):
                break
            best_row = matching_rows[0]
            is_candidate[matching_rows[tile_indices[matching_rows] == tile_indices[best_row]]] = False
            merged_tiles.append(tile_indices[best_row])
            is_extended = is_side_clipped[row] & (OUTWARD_SIGNS * regions[best_row] > OUTWARD_SIGNS * regions[row])
            for per_side_values in (boxes, regions, is_side_clipped):
                per_side_values[row, is_extended] = per_side_values[best_row, is_extended]
    is_clipped = is_side_clipped.any(axis=1)
    return MergedDetections(boxes[kept_rows], scores[kept_rows], labels[kept_rows], is_clipped[kept_rows])


def _clip_boxes(
    boxes: Float[np.ndarray, "#rows 4"], windows: Float[np.ndarray, "#rows 4"]
) -> Float[np.ndarray, "rows 4"]:
    return np.clip(boxes, windows[:, [0, 1, 0, 1]], windows[:, [2, 3, 2, 3]])
