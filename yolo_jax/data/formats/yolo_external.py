"""Adds the files that a YOLO config declares outside the dataset's directory to the file index."""

import os
from pathlib import Path, PurePath, PurePosixPath

from yolo_jax import limits
from yolo_jax.data.files import File, list_files
from yolo_jax.data.formats.yolo_config import YoloDatasetConfig
from yolo_jax.data.formats.yolo_splits import SplitResolver, expand_user, get_relative_name
from yolo_jax.data.layout import DatasetFileIndex, parse_portable_path
from yolo_jax.data.samples import Problem


def add_external_files(file_index: DatasetFileIndex, config: YoloDatasetConfig) -> DatasetFileIndex:
    """Extends an index by the declared directories and lists that lie outside its root.

    Args:
      file_index: The files under the dataset's directory.
      config: The config that declares the splits.

    Returns:
      An index in which external files have names that start with "..". It is `file_index` itself if there are none,
      or if the directory is a copy that contains all of them.
    """
    if file_index.root is None:
        return file_index
    root = file_index.root.resolve()
    external_paths = _find_external_paths(file_index, config, root)
    label_directories = [get_label_directory(path) for path in external_paths]
    local_files = {file.name: file for file in (*file_index.files, *file_index.broken_links)}
    files = dict(local_files)
    for path in dict.fromkeys(external_paths + label_directories):
        if not path.exists() or root.is_relative_to(path):
            continue
        path_name = get_relative_name(path, root)
        for file in [File(PurePosixPath(), str(path))] if path.is_file() else list_files(path):
            name = path_name / file.name
            files.setdefault(name, File(name, file.path, broken_link_target=file.broken_link_target))
    if len(files) == len(local_files):
        return file_index
    sorted_files = [files[name] for name in sorted(files)]
    extended_index = DatasetFileIndex(file_index.source, sorted_files, root, file_index.selected_file)
    extended_index.problems += [problem for problem in file_index.problems if problem not in extended_index.problems]
    return extended_index


def get_label_directory[PathT: PurePath](image_directory: PathT) -> PathT:
    """Returns `image_directory` with its last "images" component, if it has one, replaced by "labels"."""
    for ancestor in (image_directory, *image_directory.parents):
        if ancestor.name.lower() == "images":
            return ancestor.with_name("labels") / image_directory.relative_to(ancestor)
    return image_directory


def _find_external_paths(file_index: DatasetFileIndex, config: YoloDatasetConfig, root: Path) -> list[Path]:
    resolver = SplitResolver(file_index, config)
    base_directory = root / config.file.directory / expand_user(parse_portable_path(config.root))
    existing_paths = []
    local_matches = []
    for declared_path in dict.fromkeys(config.split_paths):
        path = _find_on_disk(base_directory, declared_path)
        if path:
            existing_paths.append(path)
            local_matches.append(resolver.resolve_path(declared_path))
    external_paths = [path for path in existing_paths if not (path.is_relative_to(root) or root.is_relative_to(path))]

    is_local_copy = len(external_paths) == len(set(local_matches) - {None}) == len(existing_paths)
    if external_paths and is_local_copy:
        kind = "declared path of which the dataset's directory has a copy: the copy is read"
        file_index.problems.append(Problem(str(external_paths[0]), kind))
        external_paths = []

    # An image list may refer to images in further directories.
    external_lists = [path for path in external_paths if path.is_file()]
    local_lists = [Path(match.path) for match in local_matches if isinstance(match, File)]
    for list_path in external_lists + local_lists:
        list_file = File.from_path(list_path)
        if not list_path.is_relative_to(root) or resolver.has_unmatched_lines(list_file):
            lines = list_file.read_lines(limits.MAX_INDEX_BYTES)
            image_paths = (_find_on_disk(list_path.parent, line) for _, line in lines)
            external_paths += {path.parent for path in image_paths if path}
    return external_paths


def _find_on_disk(base_directory: Path, declared_path: str) -> Path | None:
    # `normpath` removes ".." lexically, for which pathlib has no method.
    path = Path(os.path.normpath(base_directory / expand_user(parse_portable_path(declared_path))))
    return path if os.path.exists(path) else None
