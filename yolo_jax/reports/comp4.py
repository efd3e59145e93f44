"""The VOC devkit's result files: one per class, with rows of image id, score, xmin, ymin, xmax, ymax."""

import logging
import urllib.parse
from collections.abc import Collection
from pathlib import Path

import numpy as np

from yolo_jax import limits
from yolo_jax.data.files import File
from yolo_jax.data.labels import parse_float
from yolo_jax.data.samples import Split
from yolo_jax.data.split_spec import parse_split_spec
from yolo_jax.errors import UserError
from yolo_jax.evaluation.matching import DetectionTable, group_indices
from yolo_jax.ops.class_names import match_class_names
from yolo_jax.runtime.storage import write_text

logger = logging.getLogger(__name__)

VOC_PIXEL_OFFSET = np.array([[1, 1, 0, 0]])  # VOC's coordinates are one-based and include both ends.
# The first row of a file from `write_comp4`. Its number formats distinguish it from another detector's results.
COMP4_PATTERN = rb"[^\n]+ -?\d\.\d{8}e[+-]\d+( -?\d+\.\d{4}){4}\n"


def get_comp4_path(directory: Path, split_name: str, class_name: str) -> Path:
    """Returns the path of one class's result file."""
    return directory / f"comp4_det_{_format_split_name(split_name)}_{_quote(class_name)}.txt"


def validate_image_names(split: Split) -> None:
    """Raises `UserError` if the name of an image has a line break, which would split a row of a result file."""
    for sample in split.samples:
        if sample.name.splitlines() != [sample.name]:
            raise UserError(f"The image name {sample.name!r} has a line break, which --comp4 cannot store. Rename it.")


def write_comp4(detections: DetectionTable, split: Split, directory: Path) -> None:
    """Writes one result file for each class of `split` to `directory`."""
    rows_by_class = group_indices(detections.labels, len(split.class_names))
    for class_name, rows in zip(split.class_names, rows_by_class, strict=True):
        image_indices, _, scores, boxes = detections.take(rows)
        voc_boxes = boxes + VOC_PIXEL_OFFSET
        lines = []
        for image_index, score, box in zip(image_indices.tolist(), scores.tolist(), voc_boxes.tolist(), strict=True):
            coordinates = " ".join(f"{value:.4f}" for value in box)
            lines.append(f"{split.samples[image_index].name} {score:.8e} {coordinates}\n")
        write_text(get_comp4_path(directory, split.name, class_name), "".join(lines))


def find_comp4_files(directory: Path, split_name: str) -> list[tuple[str, Path]]:
    """Returns the class name and path of each result file for `split_name`, or of every one if none names that split.

    Raises:
      UserError: if `directory` has no result file.
    """
    paths = sorted(path for path in directory.glob("comp*_det_*") if path.suffix.lower() == ".txt")
    if not paths:
        raise UserError(f"{directory} has no files named comp4_det_{_format_split_name(split_name)}_CLASS.txt.")
    split_prefix = f"_det_{_format_split_name(split_name)}_"
    files = [(path.stem.partition(split_prefix)[2], path) for path in paths if split_prefix in path.stem]
    files = files or [(path.stem.partition("_det_")[2].partition("_")[2], path) for path in paths]
    return [(urllib.parse.unquote(quoted_name), path) for quoted_name, path in files]


def read_comp4(directory: Path, split: Split, skipped_images: Collection[str] = ()) -> DetectionTable:
    """Reads the result files in `directory`.

    Args:
      directory: has one file per class.
      split: gives the image ids and class names.
      skipped_images: ids of images whose rows are ignored if `split` lacks them, such as those outside a slice.

    Returns:
      The detections, in zero-based pixel coordinates.

    Raises:
      UserError: if no file matches a class, two match one, or a row is malformed or names an unknown image.
    """
    files = find_comp4_files(directory, split.name)
    labels = match_class_names([name for name, _ in files], split.class_names)
    image_indices: dict[str, int | None] = dict.fromkeys(skipped_images)
    image_indices |= {sample.name: index for index, sample in enumerate(split.samples)}
    tables: dict[int, DetectionTable] = {}
    for (name, path), label in zip(files, labels, strict=True):
        if label is None:
            logger.warning(
                f"note: {path} is for {name!r}, which is not a class of the data: ignored. "
                f"If the data has it under another name, pass --class-map=DATA_CLASS={name}"
            )
        elif label in tables:
            raise UserError(f"{directory} has more than one file for {name}. Keep one.")
        else:
            tables[label] = _read_class_file(File.from_path(path), label, image_indices, split.name)
    if not tables:
        raise UserError(f"No file in {directory} is for a class of the data: {', '.join(split.class_names)}.")
    missing_names = [name for label, name in enumerate(split.class_names) if label not in tables]
    if missing_names:
        logger.warning(f"note: {directory} has no file for {', '.join(missing_names)}: scored as no detections")
    return DetectionTable(*map(np.concatenate, zip(*tables.values(), strict=True)))


def _read_class_file(file: File, label: int, image_indices: dict[str, int | None], split_name: str) -> DetectionTable:
    """`image_indices` maps each valid image id to its sample's index, or to None if its rows are skipped."""
    indices, rows = [], []
    for line_number, line in file.read_lines(limits.MAX_INDEX_BYTES):
        image_id, *fields = line.rsplit(maxsplit=5)
        location = f"{file}, line {line_number}"
        if len(fields) != 5:
            raise UserError(f"{location} must be: image id, score, xmin, ymin, xmax, ymax, separated by spaces.")
        if image_id not in image_indices:
            raise UserError(
                f"{location} is for image {image_id[:60]!r}, which is not in the {split_name} split. Check --split."
            )
        if image_indices[image_id] is not None:
            indices.append(image_indices[image_id])
            rows.append([parse_float(field, location) for field in fields])
    values = np.array(rows).reshape(-1, 5)
    scores, boxes = values[:, 0], values[:, 1:] - VOC_PIXEL_OFFSET
    return DetectionTable(np.array(indices, int), np.full(len(values), label), scores, boxes)


def _format_split_name(split_name: str) -> str:
    """Omits slices: the results for "test[:16]" are in the files for "test"."""
    return _quote("+".join(selector.name for selector in parse_split_spec(split_name)))


def _quote(name: str) -> str:
    return urllib.parse.quote(name, safe="+")
