"""The tiles that a small-object detector is trained and run on. docs/small_objects.md explains them."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Integer

from yolo_jax import limits
from yolo_jax.errors import UserError

MIN_TILE_SIZE = 16
EDGE_MARGIN = 0.03  # A box side within this fraction of a tile's edge may be clipped by that edge.


class TileLevel(NamedTuple):
    """One scale of square tiles. The field names are keys of the model file.

    Attributes:
      size: the side of a tile, in image pixels. Each tile is resized to the detector's input size.
      overlap: the minimum overlap of adjacent tiles, in image pixels.
    """

    size: int
    overlap: int


Tiling = tuple[TileLevel, ...]  # An image pyramid, smallest tiles first. It is empty for an untiled detector.


def validate_tiling(tiling: Tiling) -> None:
    """Raises UserError if a level of `tiling` is out of range."""
    for size, overlap in tiling:
        are_integers = isinstance(size, int) and isinstance(overlap, int)
        if not (are_integers and MIN_TILE_SIZE <= size <= limits.MAX_TILE_SIZE and 0 <= overlap <= size // 2):
            raise UserError(
                f"tiling has size={size!r} and overlap={overlap!r}; size must be an integer from {MIN_TILE_SIZE} to "
                f"{limits.MAX_TILE_SIZE:,}, and overlap an integer from 0 to size / 2."
            )
    if any(finer_level.size >= level.size for finer_level, level in itertools.pairwise(tiling)):
        raise UserError(f"tiling has the sizes {[level.size for level in tiling]}; they must be in ascending order.")


def count_tiles(image_size: tuple[int, int], tiling: Tiling) -> int:
    """Returns the number of tiles in an image of `image_size`, (width, height)."""
    return sum(math.prod(_count_columns_and_rows(image_size, level)) for level in tiling)


def _count_columns_and_rows(image_size: tuple[int, int], level: TileLevel) -> tuple[int, int]:
    stride = level.size - level.overlap
    column_count, row_count = (max(1, math.ceil((length - level.overlap) / stride)) for length in image_size)
    return column_count, row_count


def compute_tile_boxes(
    image_size: tuple[int, int], tiling: Tiling, image_name: str = "The image"
) -> Integer[np.ndarray, "tiles 4"]:
    """Returns the evenly spaced tiles of every level, as xyxy in pixels.

    Where the image is smaller than a tile, the tile extends past its right or bottom edge, so objects keep their scale.

    Raises:
      UserError: if there are more than `limits.MAX_MODEL_TILES_PER_IMAGE`. The message names `image_name`.
    """
    tile_count = count_tiles(image_size, tiling)
    limits.validate_limit(limits.MAX_MODEL_TILES_PER_IMAGE, tile_count, f"{image_name}: the number of tiles")
    boxes = []
    for level in tiling:
        offsets = [
            np.linspace(0, length - level.size, count).round().astype(int)
            for length, count in zip(image_size, _count_columns_and_rows(image_size, level), strict=True)
        ]
        top_left = np.stack(np.meshgrid(*offsets), axis=-1).reshape(-1, 2)
        boxes.append(np.hstack([top_left, top_left + level.size]))
    return np.vstack(boxes)


def get_min_object_lengths(tile_boxes: Integer[np.ndarray, "tiles 4"], tiling: Tiling) -> Float[np.ndarray, " tiles"]:
    """Returns the minimum object length, in pixels, for each tile. A finer level shows shorter objects unclipped."""
    min_lengths = {tiling[0].size: 0.0}
    for finer_level, level in itertools.pairwise(tiling):
        min_lengths[level.size] = finer_level.overlap - 2 * EDGE_MARGIN * finer_level.size
    return np.array([min_lengths[size] for size in (tile_boxes[:, 2] - tile_boxes[:, 0]).tolist()])
