"""YOLO text labels: one file per image, and one row per object.

A "declared" image or directory is one that data.yaml, a Darknet .data file or a split list such as train.txt lists.
Directories are "parallel" if they differ only in words such as "images" and "labels": labels/train and images/train.
"""

import collections
import dataclasses
import functools
from pathlib import PurePosixPath
from typing import ClassVar

from yolo_jax.data import labels
from yolo_jax.data.files import File
from yolo_jax.data.formats.reader import LABEL_FILE_IN_NO_SPLIT, UNLABELED_IMAGE, DatasetIndexBuilder
from yolo_jax.data.formats.yolo_config import (
    YoloDatasetConfig,
    compute_proximity,
    find_class_lists,
    find_config_files,
    is_class_list,
    read_config,
    select_primary_config,
)
from yolo_jax.data.formats.yolo_external import add_external_files
from yolo_jax.data.formats.yolo_rows import Row, RowDisambiguator, read_rows, starts_with_row
from yolo_jax.data.formats.yolo_splits import SplitResolver
from yolo_jax.data.layout import (
    DatasetFileIndex,
    PathKey,
    get_directory_key,
    has_label_component,
    normalize_file_name,
    normalize_path,
    parse_portable_path,
)
from yolo_jax.data.pairing import ImageQuery, ImageResolver
from yolo_jax.data.samples import DatasetIndex, Problem
from yolo_jax.data.split_spec import SPLIT_NAMES
from yolo_jax.errors import UserError
from yolo_jax.ops.class_names import normalize_class_name

type ClassIndexById = dict[int, int]  # From a class list's ids to the dataset's class indices.

BACKGROUND_IMAGE = "image with no label file: a background, as in any dataset with a data.yaml"


class YoloTextReader:
    """The `LabelReader` for YOLO text."""

    KEY: ClassVar[str] = "yolo"
    NAME: ClassVar[str] = "YOLO text"
    SUFFIXES: ClassVar[tuple[str, ...]] = (".txt", ".yaml", ".yml", ".names", ".data")

    def __init__(self, file_index: DatasetFileIndex, allow_unpaired: bool = False) -> None:
        """With `allow_unpaired`, files with YOLO label rows count as label files even if none of them has an image."""
        self._configs = [read_config(file, file_index) for file in find_config_files(file_index)]
        self._primary_config = select_primary_config(self._configs)
        self.is_declared = self._primary_config is not None
        self.file_index = add_external_files(file_index, self._primary_config) if self._primary_config else file_index
        self._builder = DatasetIndexBuilder(self.file_index)
        # An ambiguous match is stored as its error, which matters only if the file turns out to be in a split.
        self._images_by_file = self._pair_text_files()
        accepts_unpaired = allow_unpaired or any(self._images_by_file.values())
        self.label_files = [
            file
            for file, image in self._images_by_file.items()
            if image or (accepts_unpaired and not is_class_list(file) and starts_with_row(file))
        ]

    def read(self) -> DatasetIndex:
        config = self._primary_config or self._infer_config_from_split_lists()
        class_maps_by_directory = self._load_class_lists()
        images_by_split: dict[str, list[File]] = {}
        splits_by_file: dict[File, list[str] | None] = dict.fromkeys(self.label_files)
        if config:
            resolver = SplitResolver(self.file_index, config)
            images_by_split = resolver.get_images_by_split(self._builder.problems)
            if images_by_split:
                splits_by_file = self._assign_splits(images_by_split, resolver)
        self._add_labeled_samples(splits_by_file, class_maps_by_directory)
        unused_image_message = UNLABELED_IMAGE
        if images_by_split and config and config.is_yaml:
            self._add_background_images(images_by_split, {self._images_by_file[file] for file in splits_by_file})
            unused_image_message = "image in no split: skipped"
        return self._builder.build(self.label_files, unused_image_message=unused_image_message)

    def _pair_text_files(self) -> dict[File, File | UserError | None]:
        """Returns the image of each text file that can be a label file."""
        files = [
            file for file in self.file_index.get_files(".txt") if "imagesets" not in normalize_path(file.directory)
        ]
        if not files:
            return {}
        # test.txt or classes.txt is not the label file of an unrelated test.jpg or classes.jpg.
        declared_paths = (parse_portable_path(path) for config in self._configs for path in config.split_paths)
        reserved_stems = {normalize_file_name(path.stem) for path in declared_paths if path.suffix.lower() == ".txt"}
        reserved_stems |= {*SPLIT_NAMES, "classes", "labels", "readme"}
        files = [
            file
            for file in files
            if normalize_file_name(file.name.stem) not in reserved_stems or self._can_be_label_file(file)
        ]
        image_stems = self.file_index.image_stems
        queries = {file: ImageQuery(file.name.stem, file.directory) for file in files}
        matched_queries = (query for query in queries.values() if normalize_file_name(query.stem) in image_stems)
        resolver = ImageResolver(self.file_index, matched_queries)
        images_by_file: dict[File, File | UserError | None] = {}
        for file, query in queries.items():
            try:
                images_by_file[file] = resolver.find_image(query)
            except UserError as error:
                images_by_file[file] = error
        return images_by_file

    def _can_be_label_file(self, file: File) -> bool:
        """Returns whether a file named like a split list or a class list, such as test.txt, is a label file instead.

        It is one if it has YOLO label rows, or if it is blank and the same or a parallel directory has its image.
        """
        if file.read_text_prefix().strip():
            return starts_with_row(file)
        key = (get_directory_key(file.directory), normalize_file_name(file.name.stem))
        return key in self._image_keys

    @functools.cached_property
    def _image_keys(self) -> set[tuple[PathKey, str]]:
        images = self.file_index.images
        return {(get_directory_key(image.directory), normalize_file_name(image.name.stem)) for image in images}

    def _infer_config_from_split_lists(self) -> YoloDatasetConfig | None:
        """Returns a config for the lists named like train.txt that are nearest to the root, if there are any."""
        candidates = [
            file
            for file in self.file_index.get_files(".txt")
            if file.name.stem.lower() in SPLIT_NAMES
            and not self._images_by_file.get(file)
            and "segmentation" not in normalize_path(file.directory)
        ]
        min_depth = min((len(file.name.parts) for file in candidates), default=0)
        image_lists = [file for file in candidates if len(file.name.parts) == min_depth and not starts_with_row(file)]
        if not image_lists:
            return None
        splits = collections.defaultdict(list)
        for file in image_lists:
            splits[SPLIT_NAMES[file.name.stem.lower()]].append(str(file.name))
        # These paths are relative to the dataset's root, so the config is named as if it were there.
        file = dataclasses.replace(image_lists[0], name=PurePosixPath(image_lists[0].name.name), cached_directory=None)
        return YoloDatasetConfig(file, class_names={}, splits=splits)

    def _load_class_lists(self) -> dict[PurePosixPath, ClassIndexById]:
        """Registers the classes, and returns the class id mapping for each directory of label files."""
        class_maps_by_file = {}
        for class_list in self._select_class_lists():
            class_indices = self._builder.classes.add_class_list(class_list.class_names.values())
            class_maps_by_file[class_list.file] = dict(zip(class_list.class_names, class_indices, strict=True))
        lists_by_directory = collections.defaultdict(list)
        for file in class_maps_by_file:
            lists_by_directory[file.directory].append(file)
        class_maps_by_directory = {}
        for directory in {file.directory for file in self.label_files}:
            first_list, *other_lists = _find_nearest_lists(directory, lists_by_directory)
            for other_list in other_lists:
                if class_maps_by_file[other_list] != class_maps_by_file[first_list]:
                    raise UserError(
                        f"{first_list} and {other_list} give different class names for {directory}. "
                        "Remove the wrong one."
                    )
            class_maps_by_directory[directory] = class_maps_by_file[first_list]
        return class_maps_by_directory

    def _select_class_lists(self) -> list[YoloDatasetConfig]:
        """Returns the configs that name classes or, if there are none, the plain class lists."""
        class_lists = [read_config(file, self.file_index) for file in find_class_lists(self.file_index)]
        configs = [self._primary_config] if self._primary_config else self._configs
        configs = [config for config in configs if config.class_names]
        if configs:
            message = f"class list that differs from {configs[0].file.name.name}: ignored"
            for class_list in class_lists:
                if _get_normalized_class_names(class_list) != _get_normalized_class_names(configs[0]):
                    self._builder.problems.append(Problem(str(class_list.file), message))
            return configs
        if not class_lists:
            read_rows(self.label_files[0], has_keypoints=False)  # If these are not YOLO rows, report that instead.
            raise UserError(
                f"{self.file_index.source} has YOLO text labels but no class names. "
                "Add `names` to data.yaml, or a classes.txt with one name per line."
            )
        return class_lists

    def _assign_splits(
        self, images_by_split: dict[str, list[File]], resolver: SplitResolver
    ) -> dict[File, list[str] | None]:
        """Returns the splits of each declared image's label file.

        A label file that has no image, but is in a split's directory, maps to None, so that the image is reported as
        missing.
        """
        files_by_image = collections.defaultdict(list)
        for file in self.label_files:
            files_by_image[self._images_by_file[file]].append(file)
        splits_by_file: dict[File, list[str] | None] = {}
        for split, images in images_by_split.items():
            if split != "test" and images and not any(image in files_by_image for image in images):
                raise UserError(
                    f"No image of {split} has a label file, starting with {images[0]}. "
                    "Add the labels, or remove the split."
                )
            for image in images:
                for file in _select_label_files(image, files_by_image.get(image, [])):
                    splits_by_file[file] = [*(splits_by_file.get(file) or ()), split]
        declared_keys = resolver.get_directory_keys()
        for file in self.label_files:
            if file in splits_by_file:
                continue
            key = get_directory_key(file.directory)
            is_in_declared_directory = any(key[: len(declared_key)] == declared_key for declared_key in declared_keys)
            if is_in_declared_directory and not isinstance(self._images_by_file[file], File):
                splits_by_file[file] = None
            else:
                self._builder.problems.append(Problem(str(file), LABEL_FILE_IN_NO_SPLIT))
        return splits_by_file

    def _add_labeled_samples(
        self, splits_by_file: dict[File, list[str] | None], class_maps_by_directory: dict[PurePosixPath, ClassIndexById]
    ) -> None:
        has_keypoints = any(config.has_keypoints for config in self._configs)
        rows_by_file: dict[File, list[Row]] = {}
        for file in splits_by_file:
            try:
                rows_by_file[file] = read_rows(file, has_keypoints)
            except UserError as error:
                self._builder.add_error(file, error)
        disambiguator = RowDisambiguator(row for rows in rows_by_file.values() for row in rows)
        for file, rows in rows_by_file.items():
            image = self._images_by_file[file] or labels.MissingImage(f"{file.name.stem}.*", str(file))
            class_index_by_id = class_maps_by_directory[file.directory]
            try:
                if isinstance(image, UserError):
                    raise image
                annotations = [
                    labels.Annotation(disambiguator.get_box(row), _get_class_index(file, row, class_index_by_id))
                    for row in rows
                ]
                sample = labels.make_sample(file.name.stem, image, str(file), None, annotations, relative=True)
                if any(row.shape_hash for row in rows):
                    sample = dataclasses.replace(sample, shape_hashes=[row.shape_hash for row in rows])
                self._builder.add_sample(sample, file.name, splits_by_file[file])
            except UserError as error:
                self._builder.add_error(file, error)

    def _add_background_images(self, images_by_split: dict[str, list[File]], labeled_images: set[object]) -> None:
        """Adds the declared images that have no label file as samples without objects."""
        splits_by_image = collections.defaultdict(list)
        for split, images in images_by_split.items():
            if labeled_images.isdisjoint(images):  # A test split is often published without labels.
                continue
            for image in images:
                if image not in labeled_images:
                    splits_by_image[image].append(split)
        for image, splits in splits_by_image.items():
            self._builder.problems.append(Problem(str(image), BACKGROUND_IMAGE))
            sample = labels.make_sample(image.name.stem, image, str(image), None, [])
            self._builder.add_sample(sample, image.name, splits)


def _get_normalized_class_names(config: YoloDatasetConfig) -> dict[int, str]:
    return {class_id: normalize_class_name(name) for class_id, name in config.class_names.items()}


def _find_nearest_lists(directory: PurePosixPath, lists_by_directory: dict[PurePosixPath, list[File]]) -> list[File]:
    """Returns the class lists nearest to `directory`. Splits that were labeled separately may each have their own."""
    for ancestor in (directory, *directory.parents):
        if ancestor in lists_by_directory:
            return lists_by_directory[ancestor]
    proximities = {candidate: compute_proximity(candidate, directory) for candidate in lists_by_directory}
    best_proximity = max(proximities.values())
    nearest_directories = (candidate for candidate, proximity in proximities.items() if proximity == best_proximity)
    return [file for candidate in nearest_directories for file in lists_by_directory[candidate]]


def _select_label_files(image: File, files: list[File]) -> list[File]:
    """Among copies of an image's label file, prefers those in the parallel labels/ directory, then those beside it."""
    image_key = get_directory_key(image.directory)
    parallel_files = [file for file in files if get_directory_key(file.directory) == image_key]
    return [file for file in parallel_files if has_label_component(file.directory)] or parallel_files or files


def _get_class_index(file: File, row: Row, class_index_by_id: ClassIndexById) -> int:
    if row.class_id not in class_index_by_id:
        raise UserError(
            f"{file}, line {row.line_number} has class id {row.class_id:g}, "
            f"which is not among the {len(class_index_by_id)} ids of the class list. Add its name."
        )
    return class_index_by_id[int(row.class_id)]
