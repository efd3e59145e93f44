"""Reads the split lists in a VOC dataset's ImageSets directories."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from yolo_jax import limits
from yolo_jax.data.files import File
from yolo_jax.data.layout import (
    DatasetFileIndex,
    get_image_stem,
    normalize_file_name,
    normalize_path,
    parse_portable_path,
)
from yolo_jax.data.samples import Problem
from yolo_jax.data.split_spec import SPLIT_NAMES

CLASS_FLAG_PATTERN = re.compile(r"\s+(-?1|0)$")  # A per-class list marks each image with -1, 0 or 1.


def read_image_sets(
    file_index: DatasetFileIndex, label_files: Sequence[File], problems: list[Problem]
) -> dict[File, dict[str, int]] | None:
    """Assigns label files to splits by the lists in ImageSets, over all years of a VOCdevkit.

    Args:
      file_index: The dataset's files.
      label_files: The VOC XML files.
      problems: Receives a fatal problem for each line that does not match exactly one label file.

    Returns:
      For each label file, its position in each split that lists it. None if the dataset has no lists.
    """
    split_lists = list(_find_split_lists(file_index))
    if not split_lists:
        return None
    files_by_key = collections.defaultdict(list)
    for file in label_files:
        stem = normalize_file_name(file.name.stem)
        files_by_key[stem].append(file)
        files_by_key[f"{normalize_file_name(file.directory.name)}/{stem}"].append(file)

    positions_by_file: dict[File, dict[str, int]] = {file: {} for file in label_files}
    positions = itertools.count()
    for list_file, root, split in split_lists:
        for _, line in list_file.read_lines(limits.MAX_INDEX_BYTES):
            path = parse_portable_path(line)
            if normalize_file_name(get_image_stem(path)) not in files_by_key:
                path = parse_portable_path(CLASS_FLAG_PATTERN.sub("", line))
            stem = normalize_file_name(get_image_stem(path))
            matches = files_by_key.get(f"{normalize_file_name(path.parent.name)}/{stem}") or files_by_key.get(stem, [])
            matches = [file for file in matches if file.name.parts[: len(root.parts)] == root.parts]
            if len(matches) == 1:
                positions_by_file[matches[0]].setdefault(split, next(positions))
                continue
            reason = f"{len(matches)} label files" if matches else f"no label file {get_image_stem(path)}.xml"
            detail = f"{list_file} lists {line}, which has {reason}. Fix the label files, or remove the line."
            problems.append(Problem(str(list_file), "listed image without exactly one label file", detail, fatal=True))
    return positions_by_file


def _find_split_lists(file_index: DatasetFileIndex) -> Iterator[tuple[File, PurePosixPath, str]]:
    """Yields each list, the parent of its ImageSets directory, and its split.

    Per-class lists such as dog_train.txt, which VoTT writes, are used only where there is no list such as train.txt.
    """
    lists_by_root = collections.defaultdict(list)
    for file in file_index.get_files(".txt"):
        parts = normalize_path(file.directory)
        if parts[-1:] == ("imagesets",):
            lists_by_root[file.directory.parent].append(file)
        elif parts[-2:] == ("imagesets", "main"):
            lists_by_root[file.directory.parent.parent].append(file)
    for root, files in lists_by_root.items():
        plain_lists = [file for file in files if file.name.stem.lower() in SPLIT_NAMES]
        for file in plain_lists or files:
            split = SPLIT_NAMES.get(file.name.stem.lower().rpartition("_")[2])
            is_unpublished = split == "test" and root.name == "VOC2012"  # Its labels were never released.
            if split and not is_unpublished:
                yield file, root, split
