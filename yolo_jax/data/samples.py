"""The types that every dataset reader returns."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Bool, Float, Integer

from yolo_jax.data.split_spec import SplitSelector, parse_split_spec
from yolo_jax.errors import UserError
from yolo_jax.ops.split_membership import CRC32_MASK


class ImageSource(Protocol):
    """An encoded image. `str(source)` is its location, for messages."""

    def read(self) -> bytes: ...


class Problem(NamedTuple):
    """One finding about a dataset. The field names are keys of `check --json`.

    Attributes:
      file: the image or label file concerned.
      kind: what was found and how it was handled. Problems are counted by this string.
      detail: further information, or the whole error message if the problem is fatal.
      fatal: whether the problem prevents training.
    """

    file: str
    kind: str
    detail: str = ""
    fatal: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """An image and its labeled objects.

    Attributes:
      name: an id that is unique within the dataset. For VOC it is the image id.
      image: the encoded image.
      origin: the path of the label file, for messages.
      size: the (width, height) that the labels record, if any. The audit sets it to the EXIF-corrected image's.
      boxes: xyxy in continuous, zero-based pixel coordinates, or in 0..1 if `relative`.
      labels: class indices.
      difficult: whether evaluation ignores the object.
      crowd: whether the box is a crowd region of many objects (COCO's `iscrowd`). `difficult` is then true too.
      relative: whether `boxes` are normalized. The audit converts them to pixels.
      shape_hashes: a hash of each object's keypoints or polygon, if the labels have those. Objects that differ in it
        are not duplicates, even if their boxes are equal.
      coco_id: the image's id in its COCO file.
      coco_category_ids: the category ids of that COCO file, by class name.
      record_index: the position in its TFDS split, which slices follow. It is 0 in other formats.
      checksum: a 64-bit hash of the image file, set by the audit.
      thumbnail: the image as 8 x 8 RGB bytes, set by the audit.
      source_rows: if the audit merged duplicate labels, the index into `boxes` of each label before merging.
    """

    name: str
    image: ImageSource
    origin: str
    size: tuple[int, int] | None
    boxes: Float[np.ndarray, "objects 4"]
    labels: Integer[np.ndarray, " objects"]
    difficult: Bool[np.ndarray, " objects"]
    crowd: Bool[np.ndarray, " objects"]
    relative: bool = False
    coco_id: int | str | None = None
    coco_category_ids: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)
    record_index: int = 0
    checksum: int = 0
    thumbnail: bytes = dataclasses.field(default=b"", repr=False)
    source_rows: Sequence[int] | None = dataclasses.field(default=None, repr=False)
    shape_hashes: Sequence[int] | None = dataclasses.field(default=None, repr=False)

    @property
    def crc32(self) -> int:
        """The image file's CRC-32. It seeds random choices; only `checksum` is wide enough to identify an image."""
        return self.checksum & CRC32_MASK

    def get_normalized_boxes(self) -> Float[np.ndarray, "objects 4"]:
        """Returns the boxes of an audited sample as xyxy in 0..1."""
        assert self.size is not None, "The audit sets the size."
        width, height = self.size
        return self.boxes / np.array([[width, height, width, height]])


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """A named list of samples, whose labels index `class_names`."""

    name: str
    class_names: tuple[str, ...]
    samples: Sequence[Sample]

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def objects(self) -> int:
        """The number of labeled objects, including difficult ones."""
        return sum(len(sample.labels) for sample in self.samples)

    def take(self, count: int) -> Self:
        """Returns the split with only its first `count` samples."""
        return dataclasses.replace(self, samples=self.samples[:count])


def concatenate_splits(parts: Sequence[Split]) -> Split:
    """Returns one split with the samples of all `parts`. A sample that is in several parts appears once."""
    samples_by_name = {sample.name: sample for part in parts for sample in part.samples}
    return Split("+".join(part.name for part in parts), parts[0].class_names, list(samples_by_name.values()))


@dataclasses.dataclass(frozen=True, eq=False)
class DatasetIndex:
    """A dataset as its label files describe it, before any image is opened.

    Attributes:
      source: the path or TFDS name that it was read from.
      class_names: the name of each label.
      splits: the samples, by split name.
      problems: what the reader found.
      label_files: the label files that a JSON output must not overwrite.
      label_format: the `LabelReader.KEY` of its label files, or "" if it has none, as in TFDS.
    """

    source: str
    class_names: tuple[str, ...]
    splits: dict[str, list[Sample]]
    problems: list[Problem] = dataclasses.field(default_factory=list)
    label_files: list[Path] = dataclasses.field(default_factory=list)
    label_format: str = ""

    @property
    def split_names(self) -> tuple[str, ...]:
        """The names of the splits that have images."""
        return tuple(name for name, samples in self.splits.items() if samples)

    @property
    def default_eval_split(self) -> str:
        """The split to evaluate on if none is named: test, else val, else all of the training data."""
        return next((name for name in ("test", "val") if name in self.split_names), "trainval")

    def split(self, spec: str) -> Split:
        """Returns the unaudited samples that `spec` selects, as one split. See `get_split_parts`."""
        return concatenate_splits(self.get_split_parts(spec))

    def get_split_parts(self, spec: str) -> list[Split]:
        """Returns one unaudited split for each term of `spec`.

        Args:
          spec: such as "train", "train+val" or "test[:10%]". Unless the dataset has splits with these names,
            "trainval" is "train+val" and "all" is every split.

        Raises:
          UserError: if `spec` is invalid, names a split that has no images, or has a slice that is out of range.
        """
        parts = [part for selector in parse_split_spec(spec) for part in self._select(selector)]
        return list({part.name: part for part in parts}.values())

    def get_other_samples(self, split: Split) -> Iterator[Sample]:
        """Yields each sample of the dataset that is not in `split`, once."""
        visited = set(split.samples)
        for samples in self.splits.values():
            for sample in samples:
                if sample not in visited:
                    visited.add(sample)
                    yield sample

    def _select(self, selector: SplitSelector) -> list[Split]:
        parts = []
        for name in self._expand_split_name(selector.name):
            if name not in self.split_names:
                available = ", ".join(self.split_names) or "none"
                raise UserError(f"{self.source} has no images in a split named {name!r}. Its splits: {available}.")
            parts.append(Split(name, self.class_names, self.splits[name]))
        if not selector.is_sliced:
            return parts
        parts_in_record_order = [
            dataclasses.replace(part, samples=sorted(part.samples, key=lambda sample: sample.record_index))
            for part in parts
        ]
        samples = concatenate_splits(parts_in_record_order).samples
        return [Split(str(selector), self.class_names, samples[selector.resolve_slice(len(samples))])]

    def _expand_split_name(self, name: str) -> Sequence[str]:
        if name == "trainval" and name not in self.splits:
            return ["train", "val"] if "val" in self.splits else ["train"]
        if name == "all" and name not in self.splits and self.split_names:
            return self.split_names
        return [name]
