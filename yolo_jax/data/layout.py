"""An index of a dataset's files, and what directory names indicate: splits, images, labels or generated outputs."""

import collections
import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath

from yolo_jax.data.files import IMAGE_SUFFIXES, File
from yolo_jax.data.samples import Problem
from yolo_jax.data.split_spec import SPLIT_NAMES

type PathKey = tuple[str, ...]

IMAGE_WORDS = {"images", "image", "imgs", "img", "jpegimages", "pngimages", "photos", "pictures", "frames"}
LABEL_WORDS = {"labels", "label", "annotations", "annotation", "anns", "ann", "xmls", "xml", "txt", "json"}
# Ignored when a name such as "instances_train2017" or "obj_train_data" is tested for a split name.
STOP_WORDS = (
    IMAGE_WORDS | LABEL_WORDS | {"data", "dataset", "set", "split", "obj", "instances", "coco", "voc", "yolo", "dev"}
)
WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\dA-Za-z_]+")
OUTPUT_DIRECTORY_PATTERN = re.compile(
    r"segmentation.*|.*visuali[sz](ation|ed).*|vis|viz|drawn|seg|depth"
    r"|((gt|seg|binary|instance|semantic|train|val|test)[_ -])?(mask|trimap|overlay|prediction|drawing|preview)s?"
)
# "test2017" is a split, but "test_01" may be one of several recording sessions.
NON_YEAR_NUMBER_PATTERN = re.compile(r"(?<!\d)(?!(19|20)\d\d(?!\d))\d")
# Ultralytics writes predictions here, in the format of label files.
PREDICTION_RUN_PATTERN = re.compile(r"(^|/)runs/(detect|segment|pose|obb)/")


def normalize_file_name(name: str) -> str:
    """Returns a key that is equal for file names that differ only in letter case or Unicode form."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name.casefold())


def parse_portable_path(text: str) -> PurePosixPath:
    """Parses a path from a label file, which may have been written on Windows or on a POSIX system."""
    text = text.strip()
    return PurePosixPath(PureWindowsPath(text).as_posix() if "\\" in text else text)


def get_image_stem(path: PurePosixPath) -> str:
    """Returns the stem of a recorded image name, which may lack an extension and may contain other dots."""
    return path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name


@functools.lru_cache(maxsize=1 << 16)
def normalize_path(path: PurePosixPath) -> PathKey:
    """Returns the components of `path`, each normalized by `normalize_file_name`."""
    return tuple(map(normalize_file_name, path.parts))


@functools.lru_cache(maxsize=1 << 16)
def get_directory_key(directory: PurePosixPath) -> PathKey:
    """Returns a key that parallel directories share: images/train and labels/train both give ("train",)."""
    return tuple(part for part in normalize_path(directory) if part not in IMAGE_WORDS and part not in LABEL_WORDS)


def has_label_component(path: PurePosixPath) -> bool:
    """Returns whether a component of `path` is a name such as "labels" or "annotations"."""
    return not LABEL_WORDS.isdisjoint(normalize_path(path))


def has_image_component(path: PurePosixPath) -> bool:
    """Returns whether a component of `path` is a name such as "images" or "JPEGImages"."""
    return not IMAGE_WORDS.isdisjoint(normalize_path(path))


@functools.lru_cache(maxsize=1 << 16)
def is_output_directory(directory: PurePosixPath) -> bool:
    """Returns whether the name of `directory` indicates masks or visualizations, and not images to train on.

    A directory inside images/ never does, because "mask" may be a class name there.
    """
    has_output_component = any(map(OUTPUT_DIRECTORY_PATTERN.fullmatch, normalize_path(directory)))
    return has_output_component and not has_image_component(directory.parent)


def _parse_split_words(name: str) -> tuple[set[str], tuple[str, ...]]:
    """Returns the splits that `name` mentions, and its qualifiers: the other words that are not stop words."""
    if name.lower() in SPLIT_NAMES:
        return {SPLIT_NAMES[name.lower()]}, ()
    words = [word.lower() for word in WORD_PATTERN.findall(name)]
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    qualifiers = tuple(word for word in words if word not in SPLIT_NAMES and word not in STOP_WORDS)
    return {"trainval"} if splits == {"train", "val"} else splits, qualifiers


def infer_splits(names: Iterable[str], match_qualifiers: bool = True) -> dict[str, str]:
    """Infers which of the names of sibling files or directories denote splits.

    "val2017" is a split by itself. A qualified name such as "bees_val" is a split only if a sibling, such as
    "bees_train", denotes another split.

    Args:
      names: The sibling names, without extensions.
      match_qualifiers: Whether that sibling must have the same qualifiers ("bees").

    Returns:
      The split of each name that denotes one.
    """
    candidates = []
    splits_by_group = collections.defaultdict(set)
    for name in names:
        splits, qualifiers = _parse_split_words(name)
        if len(splits) == 1:
            group = qualifiers if match_qualifiers else ()
            is_qualified = bool(qualifiers or NON_YEAR_NUMBER_PATTERN.search(name))
            splits_by_group[group].update(splits)
            candidates.append((name, splits.pop(), group, is_qualified))
    return {
        name: split
        for name, split, group, is_qualified in candidates
        if not is_qualified or len(splits_by_group[group]) > 1
    }


class DatasetFileIndex:
    """A dataset's files, indexed by extension.

    Attributes:
      source: The value of `--data`, for messages.
      root: The dataset's directory, or None for an archive.
      selected_file: The label or config file that was passed as `--data`, if any.
      files: The usable files. A broken link to an image is included, and raises an error if it is read.
      images: The files that have an image extension.
      broken_links: The links whose targets do not exist.
      problems: The files that were skipped, and the directory names that were not interpreted as splits.
    """

    def __init__(
        self, source: str, files: Sequence[File], root: Path | None = None, selected_file: File | None = None
    ) -> None:
        self.source = source
        self.root = root
        self.selected_file = selected_file
        self.files: list[File] = []
        self.broken_links: list[File] = []
        self.problems: list[Problem] = []
        self._files_by_suffix: dict[str, list[File]] = collections.defaultdict(list)
        self.images: list[File] = []
        self._split_cache: dict[PurePosixPath, str | None] = {PurePosixPath(): None}
        for file in files:
            self._add_file(file)

    def _add_file(self, file: File) -> None:
        if PREDICTION_RUN_PATTERN.search(str(file.name)):
            self.problems.append(Problem(str(file), "file in a detector's runs directory: skipped"))
            return
        suffix = file.suffix
        if file.broken_link_target is not None:
            self.broken_links.append(file)
            self.problems.append(
                Problem(str(file), "link whose target does not exist", f"-> {file.broken_link_target}")
            )
            if suffix not in IMAGE_SUFFIXES:
                return
        self.files.append(file)
        (self.images if suffix in IMAGE_SUFFIXES else self._files_by_suffix[suffix]).append(file)

    def get_files(self, *suffixes: str) -> list[File]:
        """Returns the files that have one of these lowercase, non-image extensions."""
        return [file for suffix in suffixes for file in self._files_by_suffix[suffix]]

    @functools.cached_property
    def directories(self) -> set[PurePosixPath]:
        """The directories that contain a file, at any depth."""
        parents = {file.directory for file in self.files}
        return parents.union(*(parent.parents for parent in parents))

    @functools.cached_property
    def image_stems(self) -> set[str]:
        """The normalized stems of all images."""
        return {normalize_file_name(image.name.stem) for image in self.images}

    @functools.cached_property
    def _splits_by_directory(self) -> dict[PurePosixPath, str]:
        names_by_parent = collections.defaultdict(list)
        for directory in self.directories:
            names_by_parent[directory.parent].append(directory.name)
        splits_by_directory = {}
        for parent, names in names_by_parent.items():
            for name, split in infer_splits(names).items():
                splits_by_directory[parent / name] = split
        return splits_by_directory

    def get_split(self, directory: PurePosixPath) -> str | None:
        """Returns the split that `directory` or its nearest ancestor denotes, or None."""
        if directory not in self._split_cache:
            split = self._splits_by_directory.get(directory)
            if split is None and directory.name:
                split = self.get_split(directory.parent)
            mentioned_splits, _ = _parse_split_words(directory.name)
            if split is None and mentioned_splits:
                kind = "directory whose name only mentions a split: not treated as a split"
                self.problems.append(Problem(str(directory), kind))
            self._split_cache[directory] = split
        return self._split_cache[directory]
