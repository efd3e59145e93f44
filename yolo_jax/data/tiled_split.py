"""Turns a split of large images into a split of their tiles, which training treats like any other images."""

import dataclasses
import functools
import io
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Integer
from PIL import Image

from yolo_jax.data.images import crop_with_padding, decode_image
from yolo_jax.data.inspection import compute_checksum
from yolo_jax.data.samples import Sample, Split
from yolo_jax.ops.boxes import box_area, box_intersection_area
from yolo_jax.ops.tiling import Tiling, compute_tile_boxes, get_min_object_lengths

MIN_VISIBLE_FRACTION = 0.3  # An object with less of its area inside a tile is background there.
BACKGROUND_TILE_RATIO = 0.25  # Training tiles without objects, per tile with objects.
MIN_BACKGROUND_TILES = 4  # Per image.
CACHED_IMAGE_COUNT = 2  # The feature cache reads an image's tiles consecutively, on two threads.

PixelLoader = Callable[[Sample], Image.Image]


@dataclasses.dataclass(frozen=True, eq=False)
class TileImage:
    """An image source that crops `box`, xyxy in pixels, from the image of `sample` on demand."""

    sample: Sample
    box: tuple[int, ...]
    load_pixels: PixelLoader

    def __str__(self) -> str:
        return str(self.sample.image)

    def read(self) -> bytes:
        """Returns the tile as a BMP file, which is lossless and the fastest to encode."""
        buffer = io.BytesIO()
        crop_with_padding(self.load_pixels(self.sample), self.box).save(buffer, "BMP")
        return buffer.getvalue()


def list_all_tiles(split: Split, tiling: Tiling) -> Split:
    """Returns every tile of the audited `split`, in the order of inference. Without `tiling`, returns `split`."""
    return _create_tiles(split, tiling, lambda sample, boxes, tiling: np.arange(len(boxes)))


def select_training_tiles(split: Split, tiling: Tiling) -> Split:
    """Like `list_all_tiles`, but keeps only a sample of the tiles without objects, which are the great majority.

    An image's selection depends only on that image, so its cached features stay valid when the dataset grows.
    """
    return _create_tiles(split, tiling, _select_training_indices)


def _create_tiles(
    split: Split, tiling: Tiling, select_indices: Callable[[Sample, np.ndarray, Tiling], np.ndarray]
) -> Split:
    if not tiling:
        return split

    @functools.lru_cache(CACHED_IMAGE_COUNT)
    def load_pixels(sample: Sample) -> Image.Image:
        return decode_image(sample.image).pixels

    tiles = []
    for sample in split.samples:
        assert sample.size is not None, "The audit sets the size."
        boxes = compute_tile_boxes(sample.size, tiling, str(sample.image))
        tiles += [_crop_sample(sample, box, load_pixels) for box in boxes[select_indices(sample, boxes, tiling)]]
    return dataclasses.replace(split, samples=tiles)


def _select_training_indices(
    sample: Sample, tile_boxes: Integer[np.ndarray, "tiles 4"], tiling: Tiling
) -> Integer[np.ndarray, " selected"]:
    object_lengths = (sample.boxes[:, 2:] - sample.boxes[:, :2]).max(axis=1)
    has_objects = np.array([
        (_find_visible_objects(sample.boxes, box) & (object_lengths >= min_length)).any()
        for box, min_length in zip(tile_boxes, get_min_object_lengths(tile_boxes, tiling), strict=True)
    ])  # fmt: skip
    background_count = max(MIN_BACKGROUND_TILES, math.ceil(BACKGROUND_TILE_RATIO * has_objects.sum()))
    order = np.random.default_rng(sample.crc32).permutation(len(tile_boxes))
    background_indices = order[~has_objects[order]][:background_count]
    return np.union1d(np.flatnonzero(has_objects), background_indices)


def _find_visible_objects(
    boxes: Float[np.ndarray, "objects 4"], tile_box: Integer[np.ndarray, "4"]
) -> Bool[np.ndarray, " objects"]:
    return box_intersection_area(boxes, tile_box[None].astype(float)) >= MIN_VISIBLE_FRACTION * box_area(boxes)


def _crop_sample(sample: Sample, box: Integer[np.ndarray, "4"], load_pixels: PixelLoader) -> Sample:
    left, top, right, _ = corners = tuple(box.tolist())
    size = right - left
    rows = _find_visible_objects(sample.boxes, box)
    return Sample(
        name=f"{sample.name}{list(corners)}",
        image=TileImage(sample, corners, load_pixels),
        origin=sample.origin,
        size=(size, size),
        boxes=(sample.boxes[rows] - np.array([[left, top, left, top]])).clip(0, size),
        labels=sample.labels[rows],
        difficult=sample.difficult[rows],
        crowd=sample.crowd[rows],
        checksum=compute_checksum(repr((sample.checksum, corners)).encode()),
    )
