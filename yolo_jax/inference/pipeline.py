"""The image-to-detections pipeline that `detect`, `evaluate` and evaluation during training share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import ArrayLike, Float
from PIL import Image

from yolo_jax.data.images import crop_with_padding, decode_image, get_min_decode_size, resize_on_host
from yolo_jax.data.samples import ImageSource
from yolo_jax.detector import Detector, NmsOptions
from yolo_jax.inference.batching import map_batches
from yolo_jax.inference.model_tiles import merge_model_tiles
from yolo_jax.inference.tile_fusion import should_use_tiles
from yolo_jax.inference.tiles import (
    AUTO,
    FULL_WINDOW,
    MergedDetections,
    Windows,
    compute_tile_windows,
    merge_tile_detections,
)
from yolo_jax.ops.grid import Grid, decode_bounded_scores
from yolo_jax.ops.nms import Detections, nms
from yolo_jax.ops.tiling import Tiling, compute_tile_boxes

# NMS has a static output length. If a window's detections fill it, NMS is repeated with a larger one.
DEFAULT_DETECTION_CAPACITY = 300
CAPACITY_GROWTH_FACTOR = 8


class TiledInput(NamedTuple):
    """The network inputs for one image.

    Attributes:
      size: the image's width and height in pixels.
      inputs: one network input for each window.
      windows: the region of the image that each input shows. An untiled image has the single window `FULL_WINDOW`.
      selection_options: set if tiles="auto" produced the windows, in which case the first is the full image. These
        are the model's default NMS options. They select between the full image and the tiles, so that the selection
        does not depend on the caller's options.
      tiling: the model's tiling, if that produced the windows.
    """

    size: tuple[int, int]
    inputs: Iterable[Any]
    windows: Windows = FULL_WINDOW
    selection_options: NmsOptions | None = None
    tiling: Tiling = ()

    @classmethod
    def from_tiling(cls, size: tuple[int, int], inputs: Iterable[Any], tiling: Tiling) -> Self:
        """`inputs` has an entry for each tile of `compute_tile_boxes`."""
        return cls(size, inputs, compute_tile_boxes(size, tiling) / np.array([size * 2]), tiling=tiling)


def load_tiled_input(image: ImageSource | Image.Image, detector: Detector, tiles: int | str = AUTO) -> TiledInput:
    """Decodes an image, splits it into tiles if required, and resizes each to the detector's input size.

    Args:
      image: an encoded image, or decoded RGB pixels.
      detector: supplies the input size, the resize method, the tiling and the aspect ratios of its training images.
      tiles: the number of tiles along the longer side, or "auto".

    Returns:
      The inputs for `detect_tiled_inputs`.

    Raises:
      UserError: if the image cannot be decoded or needs too many tiles.
    """
    input_size = detector.input_size
    resize_method = detector.preprocessing.resize
    uses_model_tiling = tiles == AUTO and bool(detector.tiling)
    if isinstance(image, Image.Image):
        pixels, image_size, image_name = image, image.size, "The image"
    else:
        tile_count = 1 if tiles == AUTO else int(tiles)
        min_size = None if uses_model_tiling else get_min_decode_size(input_size * tile_count, resize_method)
        decoded = decode_image(image, min_size)
        pixels, image_size, image_name = decoded.pixels, decoded.size, str(image)

    # The inputs of a tiled image are a generator, so that memory does not grow with the number of tiles.
    if uses_model_tiling:
        tile_boxes = compute_tile_boxes(image_size, detector.tiling, image_name)
        crops = (crop_with_padding(pixels, box) for box in tile_boxes.tolist())
        inputs = (resize_on_host(crop, input_size, resize_method) for crop in crops)
        return TiledInput.from_tiling(image_size, inputs, detector.tiling)

    windows = compute_tile_windows(image_size, detector.aspect_ratios, tiles, image_name)
    if len(windows) == 1:
        return TiledInput(image_size, [resize_on_host(pixels, input_size, resize_method)])
    pixel_scale = np.array([pixels.size * 2])
    pixel_windows = windows * pixel_scale
    crop_boxes = np.hstack([np.floor(pixel_windows[:, :2]), np.ceil(pixel_windows[:, 2:] - 1e-6)])
    inputs = (resize_on_host(pixels.crop(box), input_size, resize_method) for box in crop_boxes.tolist())
    default_options = NmsOptions.from_detector(detector, None, None, DEFAULT_DETECTION_CAPACITY, None)
    return TiledInput(image_size, inputs, crop_boxes / pixel_scale, default_options if tiles == AUTO else None)


def detect_tiled_inputs[Key](
    forward_fn: Callable[..., Any],
    weights: Any,
    keyed_inputs: Iterable[tuple[Key, TiledInput]],
    batch_size: int,
    grid: Grid,
    nms_options: NmsOptions,
    *static_args: Any,
) -> Iterator[tuple[Key, Detections]]:
    """Runs a network and NMS on every window of every image, and combines the windows of each image.

    Args:
      forward_fn: called as `forward_fn(weights, batch, *static_args)`; returns [N, S, S, 5B + C].
      weights: a pytree, replicated on every local device.
      keyed_inputs: pairs of an arbitrary key and an image's inputs.
      batch_size: the number of windows in a batch.
      grid: the layout of the network's output.
      nms_options: `max_detections` may be None, for no limit.
      *static_args: hashable arguments for `forward_fn`.

    Yields:
      Each key, in order, with the image's unpadded detections as NumPy arrays. Boxes are in the image's pixels.
    """
    max_detections = nms_options.max_detections
    initial_options = nms_options._replace(max_detections=max_detections or DEFAULT_DETECTION_CAPACITY)
    window_inputs = (((key, image), window_input) for key, image in keyed_inputs for window_input in image.inputs)
    window_results = map_batches(
        _detect_batch, weights, window_inputs, batch_size, forward_fn, grid, initial_options, static_args
    )
    window_detections = []
    selection_detections = []
    for (key, image), (detections, output) in window_results:
        # For a tiled image, `max_detections` applies only after the windows are combined.
        needs_all_detections = max_detections is None or len(image.windows) > 1 or image.tiling
        while needs_all_detections and detections.valid[-1]:
            capacity = max(DEFAULT_DETECTION_CAPACITY, CAPACITY_GROWTH_FACTOR * len(detections.valid))
            detections = jax.device_get(_decode_and_nms(output, grid, nms_options._replace(max_detections=capacity)))
        window_detections.append(_remove_padding(detections))
        if image.selection_options is not None:
            if not _has_same_thresholds(image.selection_options, nms_options):
                detections = _detect_for_selection(output, grid, image.selection_options)
            selection_detections.append(_remove_padding(detections, image.selection_options.max_detections))
        if len(window_detections) == len(image.windows):
            combined = _combine_windows(window_detections, selection_detections, image, nms_options)
            window_detections, selection_detections = [], []
            boxes = np.asarray(combined.boxes[:max_detections], np.float64) * np.array([image.size * 2])
            scores = np.asarray(combined.scores[:max_detections], np.float64)
            yield key, Detections(boxes, scores, combined.labels[:max_detections], np.ones(len(scores), bool))  # type: ignore[arg-type]


def _has_same_thresholds(a: NmsOptions, b: NmsOptions) -> bool:
    return a._replace(max_detections=None) == b._replace(max_detections=None)


def _remove_padding(detections: Detections, max_count: int | None = None) -> Detections:
    detections = jax.device_get(detections)
    return Detections(*(field[detections.valid][:max_count] for field in detections))


def _combine_windows(
    window_detections: Sequence[Detections],
    selection_detections: Sequence[Detections],
    image: TiledInput,
    nms_options: NmsOptions,
) -> Detections | MergedDetections:
    """`window_detections` are the results of `nms_options`, and `selection_detections` of `image.selection_options`."""
    if image.tiling:
        return merge_model_tiles(window_detections, image.size, image.tiling, nms_options)
    if len(window_detections) == 1:
        return window_detections[0]
    if image.selection_options is None:
        return merge_tile_detections(window_detections, image.windows, nms_options)
    tiled = merge_tile_detections(selection_detections[1:], image.windows[1:], image.selection_options)
    if should_use_tiles(selection_detections[0], tiled, long_axis=int(np.argmax(image.size))):
        return merge_tile_detections(window_detections[1:], image.windows[1:], nms_options)
    return window_detections[0]


def _detect_batch(
    weights: Any,
    batch: Any,
    forward_fn: Callable[..., Any],
    grid: Grid,
    nms_options: NmsOptions,
    static_args: tuple[Any, ...],
) -> tuple[Detections, jax.Array]:
    """Returns the raw output too, so that NMS can be repeated without running the network again."""
    output = forward_fn(weights, batch, *static_args)
    return _decode_and_nms(output, grid, nms_options), output


def _decode_and_nms(output: Float[ArrayLike, "*batch S S depth"], grid: Grid, nms_options: NmsOptions) -> Detections:
    boxes, scores = decode_bounded_scores(output, grid)
    detections: Detections = nms(boxes, scores, *nms_options)
    return detections._replace(boxes=detections.boxes.clip(0, 1))


_detect_for_selection = jax.jit(_decode_and_nms, static_argnames=("grid", "nms_options"))
