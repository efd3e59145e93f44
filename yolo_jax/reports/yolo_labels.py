"""Writes detections as YOLO text labels, for correction in a labeling tool.

An existing label file may contain manual work, so it is never overwritten. It is accepted only if it is identical to
what would be written, which lets an interrupted command be run again.
"""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from yolo_jax.data.formats.writers import format_class_list, format_yolo_rows
from yolo_jax.errors import UserError
from yolo_jax.inference.result import Result
from yolo_jax.reports.result_files import ResultWriter, get_source_path
from yolo_jax.runtime.storage import write_text

CLASSES_FILENAME = "classes.txt"


@contextlib.contextmanager
def open_yolo_writer(
    output_directory: Path, class_names: Sequence[str], input_paths: Sequence[Path], live: bool
) -> Iterator[ResultWriter]:
    """Opens a writer that saves classes.txt and one label file for each image or frame, each atomically.

    Args:
      output_directory: receives the directory structure of the inputs.
      class_names: the lines of classes.txt.
      input_paths: all inputs.
      live: whether the input is a camera or a stream. Its frames do not repeat, so each run gets a new file prefix.

    Yields:
      A function that writes one result.

    Raises:
      UserError: if an existing file differs from what would be written. No new label has been written by then,
        unless the difference is in a later frame of a video.
    """
    stems = _assign_stems(output_directory, input_paths)
    if live:
        stems = {path: _find_unused_stem(stem) for path, stem in stems.items()}
    # The inputs that already have a label file. New labels are deferred until all of these have been compared.
    unverified_paths = {}
    for input_path, stem in stems.items():
        for label_path in (_get_label_path(stem, None), _get_label_path(stem, 0)):
            if label_path.exists():
                unverified_paths[input_path] = label_path
    deferred_labels: list[tuple[Path, str]] = []

    classes_path = output_directory / CLASSES_FILENAME
    if unverified_paths and not classes_path.exists():
        raise _create_conflict_error(next(iter(unverified_paths.values())))
    classes_text = format_class_list(class_names)
    if not _verify_existing_file(classes_path, classes_text):
        write_text(classes_path, classes_text)

    def write_result(result: Result) -> None:
        input_path = get_source_path(result)
        label_path = _get_label_path(stems[input_path], result.frame)
        text = format_yolo_rows(result.boxes, result.labels, result.size)
        if _verify_existing_file(label_path, text):
            unverified_paths.pop(input_path, None)
        else:
            deferred_labels.append((label_path, text))
        if not unverified_paths:
            for deferred_path, deferred_text in deferred_labels:
                write_text(deferred_path, deferred_text, durable=False)
            deferred_labels.clear()

    yield write_result
    if deferred_labels:
        raise _create_conflict_error(next(iter(unverified_paths.values())))


def _assign_stems(output_directory: Path, input_paths: Sequence[Path]) -> dict[Path, Path]:
    """Maps each input to its label path without ".txt". If a.jpg and a.png are both inputs, the second is a.png.txt."""
    input_root = os.path.commonpath([os.path.abspath(path.parent) for path in input_paths])
    used_stems = {str((output_directory / CLASSES_FILENAME).with_suffix("")).casefold()}
    stems = {}
    for input_path in input_paths:
        mirrored_path = output_directory / os.path.relpath(os.path.abspath(input_path), input_root)
        stem = mirrored_path.with_suffix("")
        stems[input_path] = mirrored_path if str(stem).casefold() in used_stems else stem
        used_stems.add(str(stems[input_path]).casefold())
    return stems


def _find_unused_stem(stem: Path) -> Path:
    numbered_stems = (stem.with_name(f"{stem.name}{number}") for number in itertools.count(2))
    candidates = itertools.chain([stem], numbered_stems)
    return next(candidate for candidate in candidates if not any(stem.parent.glob(f"{candidate.name}_*.txt")))


def _get_label_path(stem: Path, frame_index: int | None) -> Path:
    return Path(f"{stem}.txt" if frame_index is None else f"{stem}_{frame_index:06d}.txt")


def _verify_existing_file(path: Path, text: str) -> bool:
    """Returns whether `path` exists, and raises `UserError` if it does with content other than `text`."""
    if not os.path.lexists(path):
        return False
    expected = text.encode()
    if not (path.is_file() and path.stat().st_size == len(expected) and path.read_bytes() == expected):
        raise _create_conflict_error(path)
    return True


def _create_conflict_error(path: Path) -> UserError:
    return UserError(
        f"{path} exists and does not match this prediction. Label files are never overwritten; pass a new directory "
        "to --yolo."
    )
