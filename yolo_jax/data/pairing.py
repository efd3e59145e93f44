"""Finds the image that a label belongs to, in time linear in the number of files."""

import collections
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from yolo_jax.data.files import IMAGE_SUFFIXES, File
from yolo_jax.data.layout import (
    IMAGE_WORDS,
    DatasetFileIndex,
    get_directory_key,
    has_image_component,
    has_label_component,
    is_output_directory,
    normalize_file_name,
    normalize_path,
)
from yolo_jax.errors import UserError


class ImageQuery(NamedTuple):
    """What a label records about its image.

    Attributes:
      stem: The image's file name without the extension.
      directory: The label file's directory, joined with any directory in the recorded image path.
      file_name: The recorded file name, if any.
      split: The label's split, if it is known from something other than `directory`.
      directory_name: The recorded name of the image's directory, such as VOC's <folder>.
    """

    stem: str
    directory: PurePosixPath
    file_name: str = ""
    split: str | None = None
    directory_name: str = ""


class ImageResolver:
    """Resolves image queries against a dataset's files.

    The constructor takes all queries, so that it knows which directories and images have labels of their own. Those are
    never matched to another label that happens to have the same stem.
    """

    def __init__(self, file_index: DatasetFileIndex, queries: Iterable[ImageQuery]) -> None:
        self._file_index = file_index
        queries = list(queries)
        query_directories = {query.directory for query in queries}
        self._labeled_keys = set(map(get_directory_key, query_directories)) - {()}
        self._labeled_directory_names = {key[-1] for key in self._labeled_keys}
        self._labeled_stems = {(self._get_split(query), normalize_file_name(query.stem)) for query in queries}

        self._images_by_scope: dict[tuple[object, str], list[File]] = collections.defaultdict(list)
        image_directories = set()
        for image in file_index.images:
            image_directories.add(image.directory)
            key = get_directory_key(image.directory)
            stem = normalize_file_name(image.name.stem)
            parent_scopes = [("children", key[:-1])] if len(key) > 1 else []
            for scope in (key, *parent_scopes, *key[-1:], None):
                self._images_by_scope[scope, stem].append(image)
        self._splits_with_images = set(map(file_index.get_split, image_directories))
        self._image_directory_keys = set(map(get_directory_key, filter(has_image_component, image_directories)))

    def find_image(self, query: ImageQuery) -> File | None:
        """Finds the image for `query`.

        The search covers, in order: the label's own and parallel directories, their children, directories with the
        same name, and the whole dataset.

        Args:
          query: What the label records about its image.

        Returns:
          The image, or None if there is none.

        Raises:
          UserError: If two images match equally well.
        """
        key = get_directory_key(query.directory)
        stem = normalize_file_name(query.stem)
        split = self._get_split(query)
        matches: list[File] = []
        for scope in (key, ("children", key), *key[-1:], None):
            images = self._images_by_scope.get((scope, stem), ())
            candidates = [image for image in images if self._is_candidate(image, query, split)]
            # An image with another extension than the recorded one, or in a label directory, is only a fallback.
            preferred = [
                image
                for image in candidates
                if _matches_file_name(image, query) and not _is_label_directory(image.directory)
            ]
            if preferred:
                matches = preferred
                break
            matches = matches or candidates
        if len(matches) > 1:
            return self._select_best_match(matches, query, split)
        return matches[0] if matches else None

    def _get_split(self, query: ImageQuery) -> str | None:
        return query.split or self._file_index.get_split(query.directory)

    def _is_candidate(self, image: File, query: ImageQuery, split: str | None) -> bool:
        label_key = get_directory_key(query.directory)
        image_key = get_directory_key(image.directory)
        if _is_label_directory(image.directory) and image_key in self._image_directory_keys:
            return False  # A mask in labels/, while the parallel images/ exists.
        if label_key == image_key:
            return True
        has_same_directory_name = label_key[-1:] == image_key[-1:]
        if is_output_directory(image.directory) and not has_same_directory_name:
            is_recorded_directory = normalize_file_name(query.directory_name) == image_key[-1]
            if not is_recorded_directory:
                return False

        image_split = self._file_index.get_split(image.directory)
        if image_split and split not in (None, image_split, "trainval"):
            is_labeled_in_own_split = (image_split, normalize_file_name(query.stem)) in self._labeled_stems
            if split in self._splits_with_images or is_labeled_in_own_split:
                return False

        # Reject an image in a directory that has labels of its own.
        if image_key and image_key[-1] in self._labeled_directory_names and not has_same_directory_name:
            return False
        depths = range(1, len(image_key) + 1)
        unshared_ancestors = (image_key[:depth] for depth in depths if image_key[:depth] != label_key[:depth])
        return self._labeled_keys.isdisjoint(unshared_ancestors)

    def _select_best_match(self, images: Sequence[File], query: ImageQuery, split: str | None) -> File:
        label_parts = normalize_path(query.directory)

        def compute_match_score(image: File) -> tuple[int, ...]:
            image_parts = normalize_path(image.directory)
            return (
                _matches_file_name(image, query),
                image_parts == label_parts,
                image_parts[-1:] == (normalize_file_name(query.directory_name),),
                self._file_index.get_split(image.directory) == split,
                len(set(image_parts) & set(label_parts)),
                -len(set(image_parts) - set(label_parts) - IMAGE_WORDS),
                image.name.stem == query.stem,
            )

        best, second_best, *_ = sorted(images, key=compute_match_score, reverse=True)
        if compute_match_score(best) == compute_match_score(second_best):
            raise UserError(f"The labels for {query.stem} match both {best} and {second_best}. Rename or remove one.")
        return best


def _is_label_directory(directory: PurePosixPath) -> bool:
    return has_label_component(directory) and not has_image_component(directory)


def _matches_file_name(image: File, query: ImageQuery) -> bool:
    """Returns False only if `query` records an image file name with its stem, and `image` has another name."""
    file_name = normalize_file_name(query.file_name)
    if not file_name.endswith(IMAGE_SUFFIXES) or not file_name.startswith(f"{normalize_file_name(query.stem)}."):
        return True
    return normalize_file_name(image.name.name) == file_name
