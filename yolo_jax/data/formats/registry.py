"""The supported label formats, and detection of the format that a dataset uses."""

import collections
import dataclasses
import re
from collections.abc import Sequence

from yolo_jax import limits
from yolo_jax.data.formats.coco_json import CocoJsonReader
from yolo_jax.data.formats.cvat_xml import CvatXmlReader
from yolo_jax.data.formats.labelme_json import LabelMeJsonReader
from yolo_jax.data.formats.reader import LabelReader
from yolo_jax.data.formats.voc_xml import VocXmlReader
from yolo_jax.data.formats.yolo_text import YoloTextReader
from yolo_jax.data.layout import DatasetFileIndex, has_label_component
from yolo_jax.data.samples import DatasetIndex, Problem
from yolo_jax.errors import UserError

READER_CLASSES: tuple[type[LabelReader], ...] = (
    CocoJsonReader,
    VocXmlReader,
    YoloTextReader,
    LabelMeJsonReader,
    CvatXmlReader,
)
# Detected only so that the error message can name the format.
CREATE_ML_PATTERN = re.compile(rb'(?s)"annotations".*"coordinates"')


def find_readers(file_index: DatasetFileIndex) -> list[LabelReader]:
    """Returns a reader for each format that has label files. A file passed as `--data` selects its own format."""
    selected_file = file_index.selected_file
    readers = [
        reader_class(file_index)
        for reader_class in READER_CLASSES
        if selected_file is None or selected_file.suffix in reader_class.SUFFIXES
    ]
    readers = [reader for reader in readers if reader.label_files]
    return [reader for reader in readers if selected_file in reader.label_files] or readers


def read_labels(file_index: DatasetFileIndex) -> DatasetIndex:
    """Detects a dataset's label format, and reads its labels.

    Args:
      file_index: The dataset's files.

    Returns:
      The dataset index.

    Raises:
      UserError: If there are no labels, labels in several formats, or broken links that may be labels.
    """
    readers = find_readers(file_index)
    candidates = [reader for reader in readers if reader.is_declared] or readers
    if len(candidates) > 1:
        format_names = ", ".join(reader.NAME for reader in candidates)
        raise UserError(
            f"{file_index.source} has labels in more than one format ({format_names}), which may disagree. "
            "Pass one of the label files as --data to select its format, or move the others away."
        )
    reader = candidates[0] if candidates else YoloTextReader(file_index, allow_unpaired=True)
    _validate_links(reader.file_index, [type(reader)] if reader.label_files else READER_CLASSES)
    if not reader.label_files:
        raise UserError(_describe_missing_labels(file_index))
    dataset = dataclasses.replace(reader.read(), label_format=reader.KEY)
    for other_reader in readers:
        if other_reader is not reader:
            kind = f"label file in {other_reader.NAME}, though the dataset declares {reader.NAME}: ignored"
            dataset.problems.extend(Problem(str(file), kind) for file in other_reader.label_files)
    return dataset


def _validate_links(file_index: DatasetFileIndex, reader_classes: Sequence[type[LabelReader]]) -> None:
    """Rejects broken links to label files or directories, without which images could be read as backgrounds."""
    suffixes = {suffix for reader_class in reader_classes for suffix in reader_class.SUFFIXES}
    label_links = [
        link
        for link in file_index.broken_links
        if link.suffix in suffixes or (not link.suffix and has_label_component(link.name))
    ]
    if label_links:
        link_count = len(file_index.broken_links)
        summary = f" {file_index.source} has {link_count:,} broken links." if link_count > 1 else ""
        raise UserError(label_links[0].describe_broken_link() + summary)


def _describe_missing_labels(file_index: DatasetFileIndex) -> str:
    if file_index.broken_links and not file_index.files:
        return file_index.broken_links[0].describe_broken_link()
    format_names = ", ".join(reader_class.NAME for reader_class in READER_CLASSES)
    for file in file_index.get_files(".json"):
        if CREATE_ML_PATTERN.search(file.read_text_prefix(limits.MAX_HEADER_BYTES)):
            return f"{file} is CreateML JSON, which is not supported. Export the labels as one of: {format_names}."
    suffix_counts = collections.Counter(file.suffix or "without an extension" for file in file_index.files)
    contents = ", ".join(f"{count} {suffix}" for suffix, count in suffix_counts.most_common(6)) or "nothing"
    return (
        f"{file_index.source} has no labels in a supported format ({format_names}). It contains: {contents}. "
        "Pass the directory that contains both the images and the labels."
    )
