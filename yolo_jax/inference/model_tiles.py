"""Merges the detections of the tiles that a model stores as its `tiling`."""

from collections.abc import Sequence

import numpy as np

from yolo_jax.detector import NmsOptions
from yolo_jax.inference.tiles import MergedDetections, merge_tile_detections
from yolo_jax.ops.boxes import box_area
from yolo_jax.ops.nms import Detections
from yolo_jax.ops.tiling import Tiling, compute_tile_boxes, get_min_object_lengths


def merge_model_tiles(
    tile_detections: Sequence[Detections], image_size: tuple[int, int], tiling: Tiling, nms_options: NmsOptions
) -> MergedDetections:
    """Like `merge_tile_detections`, but a level keeps only the boxes that are too long for the next finer level.

    Args:
      tile_detections: the unpadded detections of each tile of `compute_tile_boxes`, normalized to that tile.
      image_size: the width and height in pixels.
      tiling: the levels of the tiles.
      nms_options: supplies `iou_threshold` and `across_classes`.

    Returns:
      The detections of the image, clipped to it.
    """
    tile_boxes = compute_tile_boxes(image_size, tiling)
    tile_sizes = tile_boxes[:, 2] - tile_boxes[:, 0]
    min_lengths = get_min_object_lengths(tile_boxes, tiling) / tile_sizes
    long_detections = []
    for detections, min_length in zip(tile_detections, min_lengths, strict=True):
        boxes = np.asarray(detections.boxes)
        is_long_enough = (boxes[:, 2:] - boxes[:, :2]).max(axis=1) >= min_length
        long_detections.append(Detections(*(field[is_long_enough] for field in detections)))

    overlaps_by_size = dict(tiling)
    overlaps = np.array([overlaps_by_size[size] for size in tile_sizes.tolist()]) / tile_sizes
    windows = tile_boxes / np.array([image_size * 2])
    merged = merge_tile_detections(long_detections, windows, nms_options, overlaps)
    merged = merged._replace(boxes=merged.boxes.clip(0, 1))
    is_inside_image = box_area(merged.boxes) > 0  # A tile is padded if the image is smaller.
    return MergedDetections(*(field[is_inside_image] for field in merged))
