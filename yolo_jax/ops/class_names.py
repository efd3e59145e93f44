"""The PASCAL VOC class names, and matching of class names between datasets and models."""

import collections
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

# In the order of the VOC devkit and of Darknet's weight files.
VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip

# Spaces and underscores inside a name, or a hyphen between two letters.
WORD_SEPARATOR_PATTERN = re.compile(r"(?<=[^ _])[ _]+(?=[^ _])|(?<=[^\W\d_])-(?=[^\W\d_])")


def fold_class_name(name: str) -> str:
    """Returns `name` case-folded, in Unicode form NFKC, and with each run of whitespace replaced by one space.

    This is the sort key of class names, so changing it would change the class indices of existing datasets.
    """
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def normalize_class_name(name: str) -> str:
    """Returns the key by which class names are compared, which ignores case, Unicode form and word separators.

    "Potted Plant", "potted_plant", "potted-plant" and "pottedplant" have one key. A separator between two digits is
    significant ("1 1" and "11"), and so is a hyphen that may be a sign ("B-" and "B", "level -1" and "level 1").
    """

    def replace_separator(match: re.Match[str]) -> str:
        previous_character, next_character = match.string[match.start() - 1], match.string[match.end()]
        return " " if previous_character.isdigit() and next_character.isdigit() else ""

    return WORD_SEPARATOR_PATTERN.sub(replace_separator, fold_class_name(name))


def match_class_names(names: Sequence[str], known_names: Sequence[str]) -> list[int | None]:
    """Finds each of `names` in `known_names`.

    An exact match has priority. Otherwise names match by `normalize_class_name`, if the normalized name is unique in
    both sequences.

    Args:
      names: the class names to look up.
      known_names: the class names to search.

    Returns:
      For each name, its index in `known_names`, or None if it has no match.
    """
    index_by_name = {name: index for index, name in enumerate(known_names)}
    known_counts = collections.Counter(map(normalize_class_name, index_by_name))
    query_counts = collections.Counter(map(normalize_class_name, set(names)))
    index_by_key = {}
    for name, index in index_by_name.items():
        key = normalize_class_name(name)
        if known_counts[key] == query_counts[key] == 1:
            index_by_key[key] = index
    return [index_by_name.get(name, index_by_key.get(normalize_class_name(name))) for name in names]


def lookup_by_class_name(names: Sequence[str], table: Mapping[str, Any]) -> list[Any]:
    """Returns the value in `table` for each of `names`, or None where `match_class_names` finds no key."""
    values = list(table.values())
    return [None if index is None else values[index] for index in match_class_names(names, list(table))]
