"""Writes copies of the input images and videos with their detections drawn on them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from yolo_jax.detector import Detector
from yolo_jax.errors import UserError
from yolo_jax.inference.detect import ErrorHandler
from yolo_jax.inference.result import Result
from yolo_jax.reports.image_files import UniquePathAllocator, choose_image_suffix, save_image
from yolo_jax.reports.prediction_stages import draw_prediction_stages
from yolo_jax.reports.result_files import ResultWriter, get_source_path
from yolo_jax.reports.video_file import FrameWriter, open_video_writer


@contextlib.contextmanager
def open_annotated_writer(
    output_directory: Path,
    detector: Detector,
    input_paths: Sequence[Path],
    draw_result: Callable[[Result], Image.Image],
    on_error: ErrorHandler,
    *,
    with_stages: bool,
    live: bool,
) -> Iterator[ResultWriter]:
    """Opens a writer that saves an annotated image for each input image, and an MP4 file for each video.

    Args:
      output_directory: an existing file in it is overwritten only if it is a previous annotated image.
      detector: produces the stage figures.
      input_paths: are never overwritten.
      draw_result: returns a result's annotated image.
      on_error: called once for each video whose frames cannot be encoded.
      with_stages: also saves NAME_stages.png for each still image.
      live: writes videos in place, so that they can be played while they grow.

    Yields:
      A function that writes one result.
    """
    allocator = UniquePathAllocator(output_directory, input_paths)
    current_video_path: Path | None = None
    write_frame: FrameWriter | None = None

    def write_image(result: Result, source_path: Path) -> None:
        image = result.load_pil_image()
        annotated_image = draw_result(dataclasses.replace(result, cached_image=image))
        suffix = choose_image_suffix(annotated_image, source_path)
        save_image(annotated_image, allocator.allocate_path(source_path.stem, suffix))
        if with_stages:
            figure = draw_prediction_stages(detector, image, result)
            save_image(figure, allocator.allocate_path(f"{source_path.stem}_stages", ".png"))

    def write_video_frame(result: Result, source_path: Path) -> None:
        nonlocal current_video_path, write_frame
        if source_path != current_video_path:
            video_stack.close()
            current_video_path = source_path
            write_frame = None
            path = allocator.allocate_path(source_path.stem, ".mp4")
            try:
                write_frame = video_stack.enter_context(open_video_writer(path, result.size, result.pixel_aspect, live))
            except UserError as error:
                on_error(error)
        if write_frame is not None:
            write_frame(draw_result(result), result.seconds, result.duration)

    def write_result(result: Result) -> None:
        write = write_image if result.frame is None else write_video_frame
        write(result, get_source_path(result))

    with contextlib.ExitStack() as video_stack:
        yield write_result
