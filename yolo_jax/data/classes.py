"""Class names: one list for a whole dataset, matched by name across label files, splits and models."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from yolo_jax import limits
from yolo_jax.data.files import File
from yolo_jax.data.samples import Problem, Sample
from yolo_jax.errors import UserError
from yolo_jax.ops.class_names import fold_class_name, match_class_names, normalize_class_name
from yolo_jax.runtime.paths import parse_path


class ClassRegistry:
    """Assigns class indices to names in order of first occurrence.

    Attributes:
      class_names: The first spelling of each class, with runs of whitespace collapsed.
    """

    def __init__(self) -> None:
        self.class_names: list[str] = []
        self._aliases: dict[str, str] = {}
        self._indices_by_key: dict[str, int] = {}
        self._indices_by_spelling: dict[str, int] = {}

    def get_or_add(self, name: str) -> int:
        """Returns the class index for `name`, and appends `name` to `class_names` if it is new.

        Names that differ only in letter case or spacing get the same index.
        """
        if name not in self._indices_by_spelling:
            index = self._indices_by_key.get(normalize_class_name(name))
            if index is None:
                return self._add_class(name)
            self._indices_by_spelling[name] = index
            self._aliases[name] = self.class_names[index]
        return self._indices_by_spelling[name]

    def add_class_list(self, names: Iterable[str]) -> list[int]:
        """Registers the names of one class list, whose entries are distinct classes even if they are spelled alike.

        Args:
          names: The entries. A repeated name gets its position as a suffix: "k (2)".

        Returns:
          The class index of each entry.

        Raises:
          UserError: If there are more classes than the limit.
        """
        unique_names: dict[str, None] = {}
        for position, name in enumerate(map(_collapse_whitespace, names)):
            limits.validate_limit(limits.MAX_CLASSES, position + 1, "The number of classes")
            unique_names[f"{name} ({position})" if name in unique_names else name] = None
        indices = []
        for name, index in zip(unique_names, match_class_names(list(unique_names), self.class_names), strict=True):
            if index is None:
                index = self._add_class(name)
            elif self.class_names[index] != name:
                self._aliases[name] = self.class_names[index]
            indices.append(index)
        return indices

    def get_sorted_names(self) -> tuple[str, ...]:
        """Returns the class names in alphabetical order, for formats that have no class list."""
        return tuple(sorted(self.class_names, key=fold_class_name))

    def describe_aliases(self, source: str) -> list[Problem]:
        """Returns a problem of the dataset `source` for each spelling that was merged into another."""
        kind = "class name with two spellings: read as one class"
        return [Problem(source, kind, f"{alias!r} as {name!r}") for alias, name in self._aliases.items()]

    def _add_class(self, name: str) -> int:
        index = len(self.class_names)
        limits.validate_limit(limits.MAX_CLASSES, index + 1, "The number of classes")
        self._indices_by_spelling[name] = index
        self._indices_by_key.setdefault(normalize_class_name(name), index)
        self.class_names.append(_collapse_whitespace(name))
        return index


def _collapse_whitespace(name: str) -> str:
    return " ".join(name.split())


def remap_labels(samples: Iterable[Sample], old_names: Sequence[str], new_names: Sequence[str]) -> list[Sample]:
    """Converts labels from indices into `old_names` to indices into `new_names`.

    Args:
      samples: The samples to convert.
      old_names: The class names that their labels index.
      new_names: A list that contains every class name that the samples use.

    Returns:
      The converted samples.
    """
    if tuple(old_names) == tuple(new_names):
        return list(samples)
    new_indices = np.array([index or 0 for index in match_class_names(old_names, new_names)], np.int32)
    return [dataclasses.replace(sample, labels=new_indices[sample.labels]) for sample in samples]


def parse_class_names_option(option: str | None) -> list[str] | None:
    """Parses an option that lists class names.

    Args:
      option: The path of a file with one name per line, or comma-separated names.

    Returns:
      The names, or None if `option` is empty.

    Raises:
      UserError: If `option` names a .txt or .names file that does not exist.
    """
    if not option:
        return None
    path = parse_path(option)
    if path.is_file():
        return [line for _, line in File.from_path(path).read_lines()]
    if path.suffix in (".txt", ".names"):
        raise UserError(f"The list of class names {option} does not exist.")
    return [name.strip() for name in option.split(",")]
