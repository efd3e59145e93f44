"""Expands paths, directories and glob patterns into a list of image and video files."""

import collections
import glob
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from yolo_jax.data.files import IMAGE_SUFFIXES, list_files
from yolo_jax.errors import UserError
from yolo_jax.inference.video import VIDEO_SUFFIXES
from yolo_jax.runtime.console import format_count
from yolo_jax.runtime.paths import parse_path

logger = logging.getLogger(__name__)

MEDIA_SUFFIXES = {*IMAGE_SUFFIXES, *VIDEO_SUFFIXES}
MAX_LISTED_SUFFIXES = 10


def find_inputs(arguments: Iterable[str], *output_directories: Path | None) -> list[Path]:
    """Returns the files that `arguments` specify, in order and without duplicates.

    Args:
      arguments: files, which may have any extension; directories, which are searched recursively; or glob patterns.
      *output_directories: each is excluded from searches, unless the argument itself lies inside it.

    Raises:
      UserError: if an argument matches no image or video.
    """
    paths_by_absolute_path: dict[str, Path] = {}
    for argument in arguments:
        argument_path = parse_path(argument)
        paths = [argument_path] if argument_path.is_file() else _search_files(argument_path, output_directories)
        for path in paths:
            paths_by_absolute_path.setdefault(os.path.abspath(path), path)
    return list(paths_by_absolute_path.values())


def _search_files(pattern: Path, output_directories: Iterable[Path | None]) -> list[Path]:
    if pattern.exists(follow_symlinks=False):
        matches = [pattern]
    else:
        matches = [Path(match) for match in sorted(glob.glob(str(pattern), recursive=True))]
    if not matches:
        raise UserError(f"{pattern} does not exist, and matches no file as a glob pattern.")
    paths = [match for match in matches if match.is_file() or not match.exists()]  # Dangling links are reported later.
    for directory in filter(Path.is_dir, matches):
        paths += [Path(file.path) for file in list_files(directory)]
    for output_directory in filter(None, output_directories):
        excluded_directory = output_directory.resolve()
        if not pattern.resolve().is_relative_to(excluded_directory):
            paths = [path for path in paths if not path.resolve().is_relative_to(excluded_directory)]

    media_paths = [path for path in paths if path.suffix.lower() in MEDIA_SUFFIXES]
    suffixes = (path.suffix.lower() for path in paths)
    skipped_counts = collections.Counter(suffix for suffix in suffixes if suffix not in MEDIA_SUFFIXES)
    if skipped_counts:
        most_common = skipped_counts.most_common(MAX_LISTED_SUFFIXES)
        summary = ", ".join(f"{count:,} {suffix or 'without an extension'}" for suffix, count in most_common)
        file_count = format_count(skipped_counts.total(), "file")
        logger.warning("note: skipped %s in %s (not an image or video extension): %s", file_count, pattern, summary)
    if not media_paths:
        raise UserError(f"{pattern} contains no images or videos.")
    return media_paths
