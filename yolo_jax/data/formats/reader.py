"""The interface of a label format's reader, and the index builder that all readers use."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import ClassVar, NamedTuple, Protocol

from yolo_jax.data import labels
from yolo_jax.data.classes import ClassRegistry, remap_labels
from yolo_jax.data.files import File
from yolo_jax.data.layout import DatasetFileIndex, is_output_directory
from yolo_jax.data.samples import DatasetIndex, ImageSource, Problem, Sample

# Values of `Problem.kind` that several formats use.
UNLABELED_IMAGE = "image with no label file: skipped (an empty label file marks an image with no objects)"
LABEL_FILE_IN_NO_SPLIT = "label file in no split: skipped"
SHAPE_WITHOUT_AREA = "shape that marks no object's area: skipped"
NORMALIZED_BOXES = "labels whose coordinates are all at most 1.5: read as fractions of the image"


class LabelReader(Protocol):
    """Detects and reads one label format.

    Attributes:
      KEY: The format's value of `--label-format`, which model files store.
      NAME: The format's name, for messages.
      SUFFIXES: The extensions of the files that select this format when one is passed as `--data`.
      file_index: The dataset's files.
      label_files: The files in this format, including corrupt ones. Empty if the dataset does not use the format.
      is_declared: Whether a config file declares this format, in which case other formats' files are ignored.
    """

    KEY: ClassVar[str]
    NAME: ClassVar[str]
    SUFFIXES: ClassVar[tuple[str, ...]]
    file_index: DatasetFileIndex
    label_files: list[File]
    is_declared: bool

    def __init__(self, file_index: DatasetFileIndex) -> None: ...

    def read(self) -> DatasetIndex: ...


class _Entry(NamedTuple):
    sample: Sample
    unique_name: PurePosixPath  # Replaces the sample's name if another sample has the same name.
    splits: Sequence[str]


class DatasetIndexBuilder:
    """Collects a reader's samples, classes and problems, and assembles them into a `DatasetIndex`."""

    def __init__(self, file_index: DatasetFileIndex) -> None:
        self.classes = ClassRegistry()
        self.problems: list[Problem] = []
        self._file_index = file_index
        self._entries: list[_Entry] = []

    def add_sample(self, sample: Sample, label_path: PurePosixPath, splits: Sequence[str] | None = None) -> None:
        """Adds a sample to `splits`. By default, the label's or the image's directory gives the split, else "train"."""
        image_path = sample.image.name if isinstance(sample.image, File) else label_path
        if splits is None:
            get_split = self._file_index.get_split
            splits = [get_split(label_path.parent) or get_split(image_path.parent) or "train"]
        self._entries.append(_Entry(sample, image_path, splits))

    def add_error(self, file: File, error: Exception, kind: str = "unusable label file") -> None:
        """Records a fatal problem. Reading continues, so that `check` can list all of them."""
        self.problems.append(Problem(str(file), kind, str(error), fatal=True))

    def detect_normalized_boxes(self, origin: str, first_index: int = 0) -> None:
        """Marks the samples from `first_index` on as `relative`, if all their boxes are normalized to 0..1."""
        entries = self._entries[first_index:]
        if labels.are_boxes_normalized(box for entry in entries for box in entry.sample.boxes):
            self.problems.append(Problem(origin, NORMALIZED_BOXES))
            self._entries[first_index:] = [
                entry._replace(sample=dataclasses.replace(entry.sample, relative=True)) for entry in entries
            ]

    @property
    def sample_count(self) -> int:
        return len(self._entries)

    def build(
        self, label_files: Iterable[File], sort_classes: bool = False, unused_image_message: str = UNLABELED_IMAGE
    ) -> DatasetIndex:
        """Assembles the index.

        Args:
          label_files: The files that were read. Outputs must not overwrite the JSON files among them.
          sort_classes: Whether to order the classes alphabetically, for formats without a class list.
          unused_image_message: The `Problem.kind` for an image that belongs to no sample.

        Returns:
          The index, whose sample names are unique.
        """
        source = self._file_index.source
        class_names = self.classes.get_sorted_names() if sort_classes else tuple(self.classes.class_names)
        samples = remap_labels(self._make_names_unique(), self.classes.class_names, class_names)
        problems = list(self.problems)
        splits: dict[str, list[Sample]] = {}
        for sample, entry in zip(samples, self._entries, strict=True):
            if not entry.splits:
                problems.append(Problem(sample.origin, LABEL_FILE_IN_NO_SPLIT))
            for split in entry.splits:
                splits.setdefault(split, []).append(sample)
        problems += dict.fromkeys(_find_images_labeled_twice(splits.values()))
        problems += self.classes.describe_aliases(source)
        used_images = {sample.image for sample in samples}
        for image in self._file_index.images:
            if image not in used_images:
                is_output = is_output_directory(image.directory)
                kind = "image in a directory of masks or visualizations: skipped" if is_output else unused_image_message
                problems.append(Problem(str(image), kind))
        problems += self._file_index.problems
        label_paths = [Path(file.path) for file in label_files if file.suffix == ".json"]
        return DatasetIndex(source, class_names, splits, problems, label_files=label_paths)

    def _make_names_unique(self) -> Iterator[Sample]:
        name_counts = collections.Counter(entry.sample.name for entry in self._entries)
        for sample, unique_name, _ in self._entries:
            yield sample if name_counts[sample.name] == 1 else dataclasses.replace(sample, name=str(unique_name))


def _find_images_labeled_twice(splits: Iterable[Sequence[Sample]]) -> Iterator[Problem]:
    """Two label sets for one image are fatal, since each treats the other's objects as background."""
    for samples in splits:
        first_by_image: dict[ImageSource, Sample] = {}
        for sample in samples:
            first = first_by_image.setdefault(sample.image, sample)
            if first is not sample:
                detail = f"{sample.image} is labeled twice, in {first.origin} and {sample.origin}. Keep one of them."
                yield Problem(sample.origin, "image labeled twice", detail, fatal=True)
