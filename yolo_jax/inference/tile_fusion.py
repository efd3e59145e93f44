"""Implements tiles="auto": for a very wide or tall image, selects the full-image detections or the tile detections.

Neither pass suits every image. A tile that shows part of one long object often misclassifies it, while the full-image
pass misses most objects of a panorama. The full-image detections are the default, and the tiles replace them only if
they contain clearly more objects.
"""

import numpy as np

from yolo_jax.inference.tiles import MergedDetections
from yolo_jax.ops.nms import Detections

MIN_EXTRA_OBJECT_COUNT = 2.0  # The margin by which the tiles' weighted object count must exceed the full image's.
# The tile detections are not used if a full-image box spans more than this fraction of the image's longer side.
MAX_OBJECT_LENGTH = 0.5


def should_use_tiles(full: Detections, tiled: MergedDetections, long_axis: int) -> bool:
    """Returns whether an image's tile detections should replace its full-image detections.

    Each detection has the weight (score / the image's highest score) ** 2, so that low scores contribute little and
    the result does not depend on the scale of a model's scores. A box that is still clipped by a tile edge indicates
    a fragmented object, so its weight is negative. No margin is required if `full` is empty.

    Args:
      full: the unpadded full-image detections, at the model's default thresholds.
      tiled: the merged detections of the tiles, at the same thresholds.
      long_axis: 0 for a wide image, 1 for a tall one.
    """
    full_boxes, full_scores = np.asarray(full.boxes), np.asarray(full.scores)
    if (full_boxes[:, 2 + long_axis] - full_boxes[:, long_axis] > MAX_OBJECT_LENGTH).any():
        return False
    max_score = max(full_scores.max(initial=0), tiled.scores.max(initial=0))
    tiled_count = np.sum(np.where(tiled.is_clipped, -1, 1) * (tiled.scores / max_score) ** 2)
    full_count = np.sum((full_scores / max_score) ** 2)
    return bool(tiled_count - full_count > (MIN_EXTRA_OBJECT_COUNT if len(full_scores) else 0))
