"""The `predict` command."""

import argparse
import contextlib
import functools
import itertools
import logging
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from yolo_jax.cli.model_flags import get_precision_from_flags, load_detector_from_flags
from yolo_jax.detector import Detector
from yolo_jax.errors import UserError
from yolo_jax.inference.detect import MAX_UNPREPARED_IMAGES, ErrorHandler, detect
from yolo_jax.inference.inputs import find_inputs
from yolo_jax.inference.result import Result
from yolo_jax.inference.streams import is_stream
from yolo_jax.inference.video import VIDEO_SUFFIXES
from yolo_jax.reports import drawing, output_signatures, result_files
from yolo_jax.reports.annotated_outputs import open_annotated_writer
from yolo_jax.reports.prediction_summary import PredictionSummary, count_classes, format_class_counts
from yolo_jax.reports.prelabels import DEFAULT_LABEL_FORMAT, open_prelabel_writer
from yolo_jax.reports.result_files import ResultWriter
from yolo_jax.reports.window import open_window
from yolo_jax.reports.yolo_labels import open_yolo_writer
from yolo_jax.runtime.console import format_count, show_progress
from yolo_jax.runtime.overwrite_guard import validate_outputs
from yolo_jax.runtime.signals import defer_signals, treat_sigterm_as_sigint

logger = logging.getLogger(__name__)

DEFAULT_OUTPUT_DIRECTORY = Path("predictions")
MAX_LISTED_INPUTS = 20  # With more inputs, only the totals are printed.


def run(flags: argparse.Namespace) -> None:
    """Validates the inputs and outputs in `flags`, then loads the detector and runs it."""
    is_live = any(map(is_stream, flags.inputs))
    if is_live and len(flags.inputs) > 1:
        raise UserError("A camera or a stream never ends, so it must be the only input.")
    if flags.coco_ids and not flags.coco:
        raise UserError("--coco-ids sets the ids in the file that --coco writes. Pass --coco too.")
    if flags.label_format and not flags.labels:
        raise UserError("--label-format sets the format that --labels writes. Pass --labels too.")
    output_directory = _get_output_directory(flags)
    _validate_directories(flags, output_directory)
    input_paths = [] if is_live else find_inputs(flags.inputs, output_directory, flags.labels)
    outputs = [
        (flags.json, output_signatures.DETECTIONS_JSON_PATTERN),
        (flags.csv, output_signatures.DETECTIONS_CSV_PATTERN),
        (flags.coco, output_signatures.COCO_RESULTS_PATTERN),
    ]
    validate_outputs(outputs, [*input_paths, flags.model, flags.coco_ids])
    predict_files(load_detector_from_flags(flags), input_paths, flags)


def predict_files(detector: Detector, input_paths: Sequence[Path], flags: argparse.Namespace) -> None:
    """Runs a detector, writes the outputs that `flags` request, and logs a summary.

    Args:
      detector: the loaded model.
      input_paths: image and video files. If it is empty, the input is the camera or stream in `flags.inputs`.
      flags: the command's flags.

    Raises:
      UserError: if no input is readable.
      SystemExit: if an input was skipped, or a signal interrupted a finite input.
    """
    error_count = 0
    lists_inputs = len(input_paths) <= MAX_LISTED_INPUTS
    summary = PredictionSummary(lists_videos=lists_inputs)
    is_interrupted = False

    def on_error(error: UserError) -> None:
        nonlocal error_count
        error_count += 1
        logger.warning("skipped: %s", error)

    results = _detect_with_flags(detector, input_paths, flags, on_error)
    first_result = next(results, None)  # Before any output is opened, so that a failed run keeps previous outputs.
    if first_result is None:
        raise UserError("None of the inputs could be read.")
    results = itertools.chain([first_result], results)

    with contextlib.ExitStack() as stack, treat_sigterm_as_sigint():
        draw_result = functools.partial(_draw_result, detector, flags)
        show_result = stack.enter_context(open_window(draw_result)) if flags.show else None
        writers = [stack.enter_context(writer) for writer in _create_writers(detector, input_paths, flags, on_error)]
        try:
            for result in show_progress(results, "predicting", _count_images(input_paths), " frames"):
                with defer_signals() as received_signals:  # A result is written to every output or to none.
                    summary.add_result(result)
                    for write_result in writers:
                        write_result(result)
                if lists_inputs and result.frame is None:
                    logger.info("%s: %s", result.path, format_class_counts(count_classes(result)) or "no detections")
                if received_signals:
                    raise KeyboardInterrupt
                if show_result:
                    show_result(result)
        except KeyboardInterrupt:
            is_interrupted = True

    _log_summary(summary, flags)
    if error_count:
        sys.exit(f"error: {format_count(error_count, 'file')} could not be read or drawn; the rest were processed.")
    if is_interrupted and input_paths:
        logger.warning("interrupted; the outputs contain the results so far")
        sys.exit(128 + signal.SIGINT)


def _validate_directories(flags: argparse.Namespace, output_directory: Path | None) -> None:
    for flag_name, directory in (("--output", output_directory), ("--yolo", flags.yolo), ("--labels", flags.labels)):
        if directory and directory.exists() and not directory.is_dir():
            raise UserError(f"{flag_name}={directory} is a file; it must be a directory.")
    if flags.labels and flags.yolo and flags.yolo.resolve().is_relative_to(flags.labels.resolve()):
        raise UserError(f"--yolo={flags.yolo} would add a second set of labels to --labels. Pass another directory.")


def _get_result_paths(flags: argparse.Namespace) -> list[Path | None]:
    return [flags.json, flags.csv, flags.coco, flags.yolo, flags.labels]


def _get_output_directory(flags: argparse.Namespace) -> Path | None:
    """Returns the directory for annotated images and videos, or None if only other outputs are requested."""
    has_other_outputs = flags.show or any(_get_result_paths(flags))
    return flags.output or (DEFAULT_OUTPUT_DIRECTORY if flags.stages or not has_other_outputs else None)


def _count_images(input_paths: Sequence[Path]) -> int | None:
    """Returns None for a stream or if there is a video, whose frame count is unknown."""
    has_video = any(path.suffix.lower() in VIDEO_SUFFIXES for path in input_paths)
    return len(input_paths) if input_paths and not has_video else None


def _detect_with_flags(
    detector: Detector, input_paths: Sequence[Path], flags: argparse.Namespace, on_error: ErrorHandler
) -> Iterator[Result]:
    image_count = _count_images(input_paths)
    has_few_images = image_count is not None and image_count <= MAX_UNPREPARED_IMAGES
    precision = "float32" if has_few_images and flags.precision == "auto" else get_precision_from_flags(flags)
    if precision != "float32" and flags.precision == "auto":
        logger.info("precision: %s, the fastest on this CPU; --precision=float32 is exact", precision)
    return detect(
        detector,
        input_paths or flags.inputs,
        score_threshold=flags.score_threshold,
        iou_threshold=flags.iou_threshold,
        max_detections=flags.max_detections,
        across_classes=flags.across_classes,
        dtype=None if precision == "float32" else precision,
        on_error=on_error,
        tiles=flags.tiles,
        only=flags.only,
        every=flags.every,
    )


def _draw_result(detector: Detector, flags: argparse.Namespace, result: Result) -> Image.Image:
    annotations = drawing.create_annotations(result, detector.class_names, not flags.hide_labels, not flags.hide_scores)
    return drawing.draw_annotations(result.load_pil_image(), annotations, line_width=flags.line_width)


def _create_writers(
    detector: Detector, input_paths: Sequence[Path], flags: argparse.Namespace, on_error: ErrorHandler
) -> Iterator[contextlib.AbstractContextManager[ResultWriter]]:
    class_names = detector.class_names
    is_live = not input_paths
    source_paths = input_paths or [result_files.STREAM_PATH]
    output_directory = _get_output_directory(flags)
    if flags.labels:
        label_format = flags.label_format or detector.label_format or DEFAULT_LABEL_FORMAT
        yield open_prelabel_writer(flags.labels, label_format, class_names, source_paths)
    if flags.yolo:
        yield open_yolo_writer(flags.yolo, class_names, source_paths, is_live)
    if flags.json:
        yield result_files.open_json_writer(flags.json, class_names, is_live)
    if flags.csv:
        yield result_files.open_csv_writer(flags.csv, class_names, is_live)
    if flags.coco:
        yield result_files.open_coco_writer(flags.coco, class_names, source_paths, flags.coco_ids, is_live)
    if output_directory:
        draw_result = functools.partial(_draw_result, detector, flags)
        yield open_annotated_writer(
            output_directory, detector, source_paths, draw_result, on_error, with_stages=flags.stages, live=is_live
        )


def _log_summary(summary: PredictionSummary, flags: argparse.Namespace) -> None:
    for line in summary.format_lines():
        logger.info(line)
    output_paths = [str(path) for path in (_get_output_directory(flags), *_get_result_paths(flags)) if path]
    if output_paths:
        logger.info("written to %s", ", ".join(output_paths))
