"""`detect`: batched detection on images, videos and streams, with prefetched decoding and bounded memory."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Bool
from PIL import Image

from yolo_jax.data.files import File
from yolo_jax.data.images import to_pil_image
from yolo_jax.detector import Detector, NmsOptions, forward, prepare
from yolo_jax.errors import UserError
from yolo_jax.inference.batching import choose_batch_size
from yolo_jax.inference.inputs import find_inputs
from yolo_jax.inference.pipeline import TiledInput, detect_tiled_inputs, load_tiled_input
from yolo_jax.inference.result import Frame, Result
from yolo_jax.inference.streams import Stream, is_stream, read_stream_frames
from yolo_jax.inference.tiles import AUTO, validate_tiles
from yolo_jax.inference.video import is_video, read_frames
from yolo_jax.ops.class_names import match_class_names
from yolo_jax.runtime.forking import validate_not_forked
from yolo_jax.runtime.threads import prefetch_map

MAX_UNPREPARED_IMAGES = 8  # Up to this count, `prepare` takes more time than it saves.
MAX_PROBED_FILES = 1024  # Recognizing an animation opens the file, and the exact count matters only if it is small.
ErrorHandler = Callable[[UserError], None]
LoadedFrame = tuple[Frame, TiledInput]


def _raise_error(error: UserError) -> None:
    raise error


def detect(
    detector: Detector,
    inputs: Any,
    score_threshold: float | None = None,
    iou_threshold: float | None = None,
    max_detections: int | None = None,
    across_classes: bool | None = None,
    dtype: DTypeLike | None = None,
    on_error: ErrorHandler = _raise_error,
    tiles: int | str = AUTO,
    only: Sequence[str] | None = None,
    every: int = 1,
) -> Iterator[Result]:
    """Detects objects in inputs of any size, in batches that share one compilation.

    Args:
      detector: a loaded or prepared detector.
      inputs: one input, or an iterable of them, which may be infinite. An input is the path of an image, a video or a
        directory; a glob pattern; a camera such as "0", or a stream URL; a Pillow image; or an RGB array [H, W, 3],
        uint8 or float in 0..1. A live source yields its most recent frame each time, and never ends.
      score_threshold: as for `predict`.
      iou_threshold: as for `predict`.
      max_detections: the maximum per image. By default, every detection above `score_threshold` is returned.
      across_classes: as for `predict`.
      dtype: the precision for `prepare`. Without it, the detector is still prepared when that saves time.
      on_error: called with the error of each unreadable input, which is then skipped. By default the error is raised.
      tiles: the number of tiles along the longer side, for small objects; 1 disables tiling. "auto" uses the
        detector's `tiling`. If it has none, only an image with an aspect ratio far from those of training is tiled.
      only: the names of the classes to return.
      every: the frame stride for videos and streams.

    Yields:
      A `Result` for each image and each video frame, in order.

    Raises:
      UserError: if an argument is invalid, or an input is unreadable and `on_error` is not given.
    """
    validate_not_forked()
    validate_tiles(tiles)
    if every < 1:
        raise UserError(f"every is {every}; it must be at least 1.")
    class_names = np.array(detector.class_names)
    class_mask = _build_class_mask(only, detector.class_names)
    sources, image_count = _list_sources(inputs, on_error)
    has_many_tiles = bool(detector.tiling) if tiles == AUTO else tiles != 1
    has_few_images = not has_many_tiles and image_count is not None and image_count <= MAX_UNPREPARED_IMAGES
    if dtype is not None or not (detector.is_prepared or has_few_images):
        detector = prepare(detector, dtype or detector.dtype)
    nms_limit = max_detections if only is None else None  # `max_detections` applies after the class filter.
    nms_options = NmsOptions.from_detector(detector, score_threshold, iou_threshold, nms_limit, across_classes)

    def load_frame(frame: Frame | UserError) -> LoadedFrame | UserError:
        # Errors are returned, so that `on_error` runs in the caller's thread and in input order.
        if isinstance(frame, UserError):
            return frame
        try:
            tiled_input = load_tiled_input(frame.cached_image or File.from_path(str(frame.path)), detector, tiles)
        except UserError as error:
            return error
        return dataclasses.replace(frame, size=tiled_input.size), tiled_input

    def detect_frames(loaded_frames: Iterable[LoadedFrame | UserError], batch_size: int) -> Iterator[Result]:
        valid_frames = _filter_errors(loaded_frames, on_error)
        frame_detections = detect_tiled_inputs(forward, detector, valid_frames, batch_size, detector.grid, nms_options)
        for frame, detections in frame_detections:
            rows = np.flatnonzero(class_mask[detections.labels])[:max_detections]
            boxes, scores, labels, _ = (np.asarray(field)[rows] for field in detections)
            yield Result(**vars(frame), boxes=boxes, scores=scores, labels=labels, names=class_names[labels])

    for are_streams, group in itertools.groupby(sources, lambda source: isinstance(source, Stream)):
        frames = _read_sources(group, every)
        if are_streams:
            # To minimize latency, compile before connecting, and neither prefetch nor batch frames.
            batch_size = choose_batch_size(None if has_many_tiles else 1)
            dummy_frame = Frame(None, (1, 1), cached_image=Image.new("RGB", (1, 1)))
            next(detect_frames([load_frame(dummy_frame)], batch_size))
            for frame in frames:
                yield from detect_frames([load_frame(frame)], batch_size)
        else:
            batch_size = choose_batch_size(None if has_many_tiles else image_count)
            yield from detect_frames(prefetch_map(load_frame, frames, buffer_size=batch_size), batch_size)


def _build_class_mask(only: Sequence[str] | None, class_names: Sequence[str]) -> Bool[np.ndarray, " classes"]:
    """Returns, for each class of the model, whether `only` selects it."""
    if only is None:
        return np.ones(len(class_names), bool)
    requested_names = [only] if isinstance(only, str) else only
    labels = match_class_names(requested_names, class_names)
    if None in labels:
        unknown_name = requested_names[labels.index(None)]
        raise UserError(f"The model has no class {unknown_name!r}. Its classes are: {', '.join(class_names)}.")
    return np.isin(class_names, [class_names[label] for label in labels if label is not None])


def _list_sources(inputs: Any, on_error: ErrorHandler) -> tuple[Iterable[Any], int | None]:
    """Returns the files, streams and in-memory images of `inputs`, and the image count if it is known in advance."""
    is_single_input = isinstance(inputs, str | os.PathLike | Image.Image) or getattr(inputs, "ndim", 4) != 4
    if is_single_input:
        inputs = [inputs]
    sources = itertools.chain.from_iterable(_expand_input(item, on_error) for item in inputs)
    if not isinstance(inputs, Sized):
        return sources, None
    source_list = list(sources)
    has_video = any(
        isinstance(source, Stream) or (isinstance(source, Path) and is_video(source))
        for source in source_list[:MAX_PROBED_FILES]
    )
    return source_list, None if has_video else len(source_list)


def _expand_input(item: Any, on_error: ErrorHandler) -> list[Any]:
    if is_stream(item):
        return [Stream(item)]
    is_archive_member = isinstance(item, File) and item.span
    if is_archive_member or not isinstance(item, str | os.PathLike):
        return [item]
    try:
        return list(find_inputs([os.fspath(item)]))
    except UserError as error:
        on_error(error)
        return []


def _read_sources(sources: Iterable[Any], every: int) -> Iterator[Frame | UserError]:
    for source in sources:
        if not isinstance(source, Path | Stream):
            image = to_pil_image(source)
            yield Frame(None, image.size, cached_image=image)
        elif isinstance(source, Path) and not is_video(source):
            yield Frame(source, (0, 0))  # A prefetch thread decodes the file and sets the size.
        else:
            try:
                yield from read_frames(source, every) if isinstance(source, Path) else read_stream_frames(source, every)
            except UserError as error:
                yield error


def _filter_errors[Item](items: Iterable[Item | UserError], on_error: ErrorHandler) -> Iterator[Item]:
    for item in items:
        if isinstance(item, UserError):
            on_error(item)
        else:
            yield item
