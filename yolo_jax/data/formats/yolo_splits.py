"""Resolves the directories and image lists that a YOLO config declares as splits.

A "declared" path or image is one that data.yaml, a Darknet .data file or a split list such as train.txt lists.
The paths were often written on another machine, so they are matched by their trailing components.
"""

import collections
import functools
import os
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath, PurePosixPath

from yolo_jax import limits
from yolo_jax.data.files import File
from yolo_jax.data.formats.yolo_config import YoloDatasetConfig
from yolo_jax.data.layout import (
    DatasetFileIndex,
    PathKey,
    get_directory_key,
    get_image_stem,
    is_output_directory,
    normalize_file_name,
    normalize_path,
    parse_portable_path,
)
from yolo_jax.data.samples import Problem
from yolo_jax.data.split_spec import SPLIT_NAMES
from yolo_jax.errors import UserError


def get_relative_name(path: PurePath, root: PurePath) -> PurePosixPath:
    """Returns the name of the absolute `path` in an index of `root`, with forward slashes on every platform."""
    if path.is_relative_to(root.anchor):
        return PurePosixPath(*path.relative_to(root, walk_up=True).parts)
    # On Windows, no relative path leads to another drive. The drive is named as if it were a sibling of root's.
    return PurePosixPath(*[".."] * len(root.parts), path.drive.replace("\\", "_"), *path.parts[1:])


def expand_user(path: PurePosixPath) -> Path:
    """Returns `path` as a native path with "~" expanded. Unlike in `Path.expanduser`, an unknown user is no error."""
    return Path(os.path.expanduser(path))


class SplitResolver:
    """Maps a config's declared paths to directories, lists and images of a file index."""

    def __init__(self, file_index: DatasetFileIndex, config: YoloDatasetConfig) -> None:
        self._file_index = file_index
        self._config = config
        self._directories = {normalize_path(directory): directory for directory in file_index.directories}
        self._directory_names = {parts[-1] for parts in self._directories if parts}
        self._text_files = {normalize_path(file.name): file for file in file_index.get_files(".txt")}
        self._base_directory = self._find_base_directory()

    def resolve_path(self, declared_path: str) -> PurePosixPath | File | None:
        """Returns the directory or image list that `declared_path` refers to, or None."""
        return self._resolve_under(self._base_directory, declared_path)

    def get_images_by_split(self, problems: list[Problem]) -> dict[str, list[File]]:
        """Lists the images of each declared split.

        Args:
          problems: Receives the splits that are ignored, and the listed images that are missing.

        Returns:
          The images by split name.

        Raises:
          UserError: If only some of a split's paths exist, or a line of a list matches several images.
        """
        config_file = self._config.file
        images_by_split = {}
        for split, declared_paths in self._config.splits.items():
            targets = {path: self.resolve_path(path) for path in declared_paths}
            missing_paths = [path for path, target in targets.items() if target is None]
            if missing_paths and len(missing_paths) < len(targets):
                raise UserError(
                    f"{config_file} lists {missing_paths[0]} for {split}, which is missing. "
                    "Add it, or remove the entry."
                )
            if missing_paths:
                kind = "split whose declared path does not exist: ignored"
                problems.append(Problem(str(config_file), kind, f"{split}: {missing_paths[0]}"))
                continue
            images: list[File] = []
            for target in targets.values():
                if isinstance(target, File):
                    images += self._read_image_list(target, problems)
                elif target is not None:
                    images += self._list_images(target)
            images_by_split[split] = list(dict.fromkeys(images))
        if "train" in images_by_split and images_by_split.get("val") == images_by_split["train"]:
            problems.append(Problem(str(config_file), "val split that is identical to the train split: ignored"))
            del images_by_split["val"]
        return images_by_split

    def get_directory_keys(self) -> list[PathKey]:
        """Returns the keys of the declared directories, in which every label file must have an image."""
        targets = map(self.resolve_path, self._config.split_paths)
        return [get_directory_key(target) for target in targets if isinstance(target, PurePosixPath)]

    def has_unmatched_lines(self, image_list: File) -> bool:
        """Returns whether `image_list` has a line that matches no image of the index."""
        lines = image_list.read_lines(limits.MAX_INDEX_BYTES)
        matches = (self._match_images(parse_portable_path(line)) for _, line in lines)
        return not all(images for images, _ in matches)

    def _find_base_directory(self) -> PurePosixPath:
        """Returns the first candidate for the config's `path` under which a declared split exists."""
        config_directory = self._config.file.directory
        root = parse_portable_path(self._config.root)
        root = self._make_relative_to_config(root) or root
        candidates = [
            _join_paths(config_directory, root),
            _join_paths(config_directory, "datasets", root),  # Ultralytics also looks here for a relative `path`.
            *(_join_paths(config_directory, *root.parts[start:]) for start in range(1, len(root.parts))),
            config_directory,
            *config_directory.parents,
        ]
        for candidate in candidates:
            if any(self._resolve_under(candidate, path) for path in self._config.split_paths):
                return candidate
        return candidates[0]

    def _make_relative_to_config(self, path: PurePosixPath) -> PurePosixPath | None:
        """Returns `path` relative to the config's directory, if it is an absolute path that exists on this machine."""
        native_path = expand_user(path)
        root = self._file_index.root
        if root is None or not native_path.is_absolute() or not os.path.exists(native_path):
            return None
        config_directory = root.resolve() / self._config.file.directory
        return get_relative_name(Path(os.path.normpath(native_path)), config_directory)

    def _resolve_under(self, base_directory: PurePosixPath, declared_path: str) -> PurePosixPath | File | None:
        """Tries the full path, and then its trailing components, longest first: Roboflow writes ../train for train."""
        path = parse_portable_path(declared_path)
        local_path = self._make_relative_to_config(path)
        if local_path is None:
            candidates = [normalize_path(_join_paths(base_directory, path))]
        else:
            candidates = [normalize_path(_join_paths(self._config.file.directory, local_path))]
        parts = normalize_path(path)
        ends_with_split = not SPLIT_NAMES.keys().isdisjoint(parts[-2:])
        for start, first_part in enumerate(parts):
            # "val/images" must not be shortened to "images", which may belong to another split.
            has_lost_split = ends_with_split and SPLIT_NAMES.keys().isdisjoint(parts[start:])
            if first_part not in ("..", "/") and not has_lost_split:
                candidates.append(normalize_path(base_directory) + parts[start:])
        targets: Mapping[PathKey, PurePosixPath | File]
        targets = self._text_files if path.suffix.lower() == ".txt" else self._directories
        return next((targets[candidate] for candidate in candidates if candidate in targets), None)

    def _list_images(self, root: PurePosixPath) -> list[File]:
        """Returns the images under `root`, except those in subdirectories of masks or visualizations."""
        depth = len(root.parts)
        directories = {
            directory
            for directory in self._file_index.directories
            if directory.parts[:depth] == root.parts and ".." not in directory.parts[depth:]
        }
        if not is_output_directory(root):
            directories = {directory for directory in directories if not is_output_directory(directory)}
        return [image for image in self._file_index.images if image.directory in directories]

    def _read_image_list(self, image_list: File, problems: list[Problem]) -> Iterator[File]:
        for _, line in image_list.read_lines(limits.MAX_INDEX_BYTES):
            path = parse_portable_path(line)
            images, matched_depth = self._match_images(path)
            if images:
                yield self._select_best_match(images, image_list, path, matched_depth)
            else:
                detail = f"{image_list} lists {line}, which is missing. Add it, or remove the line."
                problems.append(Problem(str(image_list), "listed image that is missing", detail, fatal=True))

    @functools.cached_property
    def _images_by_path_suffix(self) -> dict[PathKey, list[File]]:
        images_by_path_suffix = collections.defaultdict(list)
        for image in self._file_index.images:
            parts = (*normalize_path(image.directory), normalize_file_name(image.name.stem))
            for start in range(len(parts)):
                images_by_path_suffix[parts[start:]].append(image)
        return images_by_path_suffix

    def _match_images(self, path: PurePosixPath) -> tuple[list[File], int]:
        """Returns the images that share the most trailing components with `path`, and the number of those."""
        directory_parts = (part for part in normalize_path(path.parent) if part != "..")
        parts = (*directory_parts, normalize_file_name(get_image_stem(path)))
        start = next((start for start in range(len(parts)) if parts[start:] in self._images_by_path_suffix), 0)
        images = self._images_by_path_suffix.get(parts[start:], [])
        matched_depth = len(parts) - start
        base_depth = len(self._base_directory.parts)
        if start == 0 or any(len(image.name.parts) - base_depth == matched_depth for image in images):
            return images, matched_depth
        # After a partial match, the preceding component must not name another directory or split of this dataset.
        preceding_part = parts[start - 1]
        if preceding_part in self._directory_names and matched_depth < 3:
            return [], 0
        split = SPLIT_NAMES.get(preceding_part)
        if split:
            images = [image for image in images if self._file_index.get_split(image.directory) in (None, split)]
        return images, matched_depth

    def _select_best_match(self, images: list[File], image_list: File, path: PurePosixPath, matched_depth: int) -> File:
        def compute_match_score(image: File) -> tuple[bool, bool, bool]:
            has_same_name = normalize_file_name(image.name.name) == normalize_file_name(path.name)
            unmatched_parts = image.name.parts[:-matched_depth]
            is_full_match = unmatched_parts in (self._base_directory.parts, image_list.directory.parts)
            return has_same_name, is_full_match, not is_output_directory(image.directory)

        if len(images) == 1:
            return images[0]
        best, second_best, *_ = sorted(images, key=compute_match_score, reverse=True)
        if compute_match_score(best) == compute_match_score(second_best):
            raise UserError(
                f"{image_list} lists {path}, which matches both {best} and {second_best}. Give a longer path."
            )
        return best


def _join_paths(*parts: PurePosixPath | str) -> PurePosixPath:
    """Joins paths, and removes ".." components lexically."""
    return PurePosixPath(posixpath.normpath(PurePosixPath(*parts)))
