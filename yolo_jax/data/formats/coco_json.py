"""COCO JSON labels: one file for the dataset, or one per split."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from yolo_jax import limits
from yolo_jax.data import labels
from yolo_jax.data.files import File
from yolo_jax.data.formats.json_file import parse_json, translate_schema_errors
from yolo_jax.data.formats.reader import DatasetIndexBuilder
from yolo_jax.data.layout import (
    DatasetFileIndex,
    get_image_stem,
    infer_splits,
    normalize_file_name,
    normalize_path,
    parse_portable_path,
)
from yolo_jax.data.pairing import ImageQuery, ImageResolver
from yolo_jax.data.samples import DatasetIndex, Problem
from yolo_jax.errors import UserError
from yolo_jax.ops.class_names import normalize_class_name

OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_")
SECTION_PATTERN = re.compile(rb'"(images|annotations|categories|licenses|info)"\s*:\s*[\[{]')
REQUIRED_SECTIONS = {b"images", b"annotations"}


class CocoJsonReader:
    """The `LabelReader` for COCO JSON."""

    KEY: ClassVar[str] = "coco"
    NAME: ClassVar[str] = "COCO JSON"
    SUFFIXES: ClassVar[tuple[str, ...]] = (".json",)

    def __init__(self, file_index: DatasetFileIndex) -> None:
        self.file_index = file_index
        self.label_files = _find_label_files(file_index)
        self.is_declared = False
        self._builder = DatasetIndexBuilder(file_index)

    def read(self) -> DatasetIndex:
        for file in self.label_files:
            file.validate_size(limits.MAX_INDEX_BYTES)
        documents = {file: parse_json(file) for file in self.label_files}
        splits_by_stem = infer_splits((file.name.stem for file in self.label_files), match_qualifiers=False)
        queries_by_file = {}
        for file, document in documents.items():
            split = splits_by_stem.get(file.name.stem) or self.file_index.get_split(file.directory)
            with translate_schema_errors(self.NAME, file):
                paths = [parse_portable_path(image["file_name"]) for image in document["images"]]
            queries_by_file[file] = [
                ImageQuery(get_image_stem(path), file.directory / path.parent, path.name, split) for path in paths
            ]
        resolver = ImageResolver(self.file_index, (query for queries in queries_by_file.values() for query in queries))

        supercategories = _find_unused_supercategories(documents)
        for file, document in documents.items():
            with translate_schema_errors(self.NAME, file):
                categories = _parse_categories(file, document).items()
                names_by_id = dict(category for category in categories if category not in supercategories)
                class_indices = self._builder.classes.add_class_list(names_by_id.values())
                class_index_by_id = dict(zip(names_by_id, class_indices, strict=True))
                self._add_samples(file, document, class_index_by_id, queries_by_file[file], resolver)
        for name in sorted({name for _, name in supercategories}):
            kind = "category that only groups the others: skipped"
            self._builder.problems.append(Problem(self.file_index.source, kind, name))
        return self._builder.build(self.label_files)

    def _add_samples(
        self,
        file: File,
        document: Any,
        class_index_by_id: dict[Any, int],
        queries: Sequence[ImageQuery],
        resolver: ImageResolver,
    ) -> None:
        builder = self._builder
        annotations_by_image = self._parse_annotations(file, document, class_index_by_id)
        self._report_crowds(file, annotations_by_image)
        recorded_ids = _get_recorded_category_ids(document)
        category_ids = {
            builder.classes.class_names[label]: recorded_ids[key] for key, label in class_index_by_id.items()
        }
        first_index = builder.sample_count
        for record, query in zip(document["images"], queries, strict=True):
            origin = f"{file} ({record['file_name']})"
            size = labels.parse_image_size(record.get("width"), record.get("height"), origin)
            image = resolver.find_image(query) or labels.MissingImage(record["file_name"], str(file))
            annotations = annotations_by_image[_normalize_id(record["id"])]
            sample = labels.make_sample(query.stem, image, origin, size, annotations)
            sample = dataclasses.replace(sample, coco_id=record["id"], coco_category_ids=category_ids)
            directory = file.directory if isinstance(image, File) else query.directory
            builder.add_sample(sample, directory / query.file_name, [query.split] if query.split else None)
        builder.detect_normalized_boxes(str(file), first_index)

    def _parse_annotations(
        self, file: File, document: Any, class_index_by_id: dict[Any, int]
    ) -> dict[Any, list[labels.Annotation]]:
        """Returns the annotations by image id. An invalid annotation is recorded as a fatal problem."""
        annotations_by_image: dict[Any, list[labels.Annotation]] = {
            _normalize_id(image["id"]): [] for image in document["images"]
        }
        if len(annotations_by_image) != len(document["images"]):
            raise UserError(f"{file} gives two images the same id, so their annotations cannot be assigned.")
        for position, record in enumerate(document["annotations"], 1):
            location = f"{file}: annotation {position}"
            category_id = _normalize_id(record["category_id"])
            image_id = _normalize_id(record["image_id"])
            try:
                if category_id not in class_index_by_id:
                    raise UserError(f"{location} has category_id {category_id!r}, which is not in `categories`.")
                if image_id not in annotations_by_image:
                    raise UserError(f"{location} has image_id {image_id!r}, which is not in `images`.")
                is_crowd = _normalize_id(record.get("iscrowd", 0)) == 1
                annotation = labels.Annotation(
                    _parse_box(record, location), class_index_by_id[category_id], crowd=is_crowd
                )
                annotations_by_image[image_id].append(annotation)
            except UserError as error:
                self._builder.add_error(file, error, "unusable annotation")
        return annotations_by_image

    def _report_crowds(self, file: File, annotations_by_image: dict[Any, list[labels.Annotation]]) -> None:
        crowd_flags = [annotation.crowd for annotations in annotations_by_image.values() for annotation in annotations]
        if crowd_flags and all(crowd_flags):
            raise UserError(
                f"{file} marks every object iscrowd=1, as CVAT does with masks, so none would be trained on or "
                "scored. Set iscrowd to 0 for single objects, or export boxes or polygons."
            )
        problem = Problem(str(file), "object marked iscrowd: neither trained on nor scored")
        self._builder.problems += [problem] * sum(crowd_flags)


def _find_label_files(file_index: DatasetFileIndex) -> list[File]:
    json_files = [file_index.selected_file] if file_index.selected_file else file_index.get_files(".json")
    if file_index.selected_file:
        file_index.selected_file.validate_size(limits.MAX_INDEX_BYTES)
    sections_by_file = {file: _detect_sections(file) for file in json_files}
    coco_files = [file for file in json_files if sections_by_file[file] >= REQUIRED_SECTIONS]
    detection_files = [file for file in coco_files if not file.name.name.startswith(OTHER_TASK_PREFIXES)]
    label_files = detection_files or coco_files

    # A truncated file may have lost its section keys. It is included so that reading it raises an error.
    names = {file.name.name for file in label_files}
    directories = {file.directory for file in label_files}
    corrupt_files = []
    for file, sections in sections_by_file.items():
        if sections >= REQUIRED_SECTIONS:
            continue
        if label_files:
            is_suspect = bool(sections) or file.name.name in names or file.directory in directories
        else:
            is_suspect = bool(sections & {b"images", b"categories", b"licenses"})
        if is_suspect and not _is_valid_json(file):
            corrupt_files.append(file)
    return label_files + corrupt_files


def _detect_sections(file: File) -> set[bytes]:
    """Returns the COCO section keys in `file`. Of a file over the size limit, only a prefix is read."""
    sections = set(SECTION_PATTERN.findall(file.read_text_prefix(limits.MAX_HEADER_BYTES)))
    size = file.get_size()
    if size > limits.MAX_INDEX_BYTES:
        return sections | REQUIRED_SECTIONS if sections - {b"info"} else sections
    if size > limits.MAX_HEADER_BYTES and not sections >= REQUIRED_SECTIONS:
        return set(SECTION_PATTERN.findall(file.read_text_prefix(size)))
    return sections


def _is_valid_json(file: File) -> bool:
    try:
        parse_json(file)
    except UserError:
        return False
    return True


def _find_unused_supercategories(documents: dict[File, Any]) -> set[tuple[Any, str]]:
    """Returns the (id, name) of each category without annotations that is the supercategory of another.

    Roboflow adds one such category for all classes, often with the name of one of them.
    """
    supercategories: set[tuple[Any, str]] = set()
    used_categories: set[tuple[Any, str | None]] = set()
    for file, document in documents.items():
        with translate_schema_errors(CocoJsonReader.NAME, file):
            names_by_id = _parse_categories(file, document)
            used_ids = {_normalize_id(record["category_id"]) for record in document["annotations"]}
            used_categories.update((category_id, names_by_id.get(category_id)) for category_id in used_ids)
            child_ids = collections.defaultdict(set)
            for category in document["categories"]:
                if category.get("supercategory"):
                    child_ids[normalize_class_name(str(category["supercategory"]))].add(_normalize_id(category["id"]))
            for category_id, name in names_by_id.items():
                children = child_ids[normalize_class_name(name)]
                if children - {category_id}:
                    supercategories.add((category_id, name))
    return supercategories - used_categories if used_categories else set()


def _parse_categories(file: File, document: Any) -> dict[Any, str]:
    """Returns the category names by normalized id."""
    limits.validate_limit(limits.MAX_CLASSES, len(document["categories"]), f"{file}: the number of categories")
    names_by_id: dict[Any, str] = {}
    for category in document["categories"]:
        category_id = _normalize_id(category["id"])
        name = "" if category["name"] is None else str(category["name"])
        if not name.strip():
            raise UserError(f"{file}: category {category_id!r} has no name.")
        first_name = names_by_id.setdefault(category_id, name)
        if first_name != name and normalize_class_name(first_name) != normalize_class_name(name):
            raise UserError(
                f"{file} gives category id {category_id!r} two names, {first_name!r} and {name!r}. "
                "Give each class its own id."
            )
    return names_by_id


def _get_recorded_category_ids(document: Any) -> dict[Any, Any]:
    """Returns each category id as the file spells it, by normalized id. pycocotools does not match 7 with "7"."""
    return {_normalize_id(category["id"]): category["id"] for category in document["categories"]}


def _normalize_id(value: Any) -> Any:
    """Converts "7" to 7, since some tools write both forms in one file."""
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 20 else value


def _parse_box(record: Any, location: str) -> labels.Box:
    """Returns an annotation's bbox as xyxy or, if it has none, the bounds of its polygons."""
    bbox = record.get("bbox")
    if bbox:
        if not isinstance(bbox, list) or len(bbox) != 4:
            raise UserError(f"{location}: bbox must be [x, y, width, height].")
        x, y, width, height = (labels.parse_float(value, f"{location}: a bbox value") for value in bbox)
        attributes = record.get("attributes")
        degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
        return labels.compute_rotated_box_bounds((x, y, x + width, y + height), degrees, location)
    polygons = record.get("segmentation")
    coordinates = [value for polygon in polygons for value in polygon] if isinstance(polygons, list) else []
    if not coordinates:
        raise UserError(f"{location} has neither a bbox nor a polygon.")
    return labels.compute_bounding_box(coordinates, location)


def read_coco_ids(file: File, paths: Sequence[Path]) -> tuple[dict[Path, Any], dict[str, Any]]:
    """Reads the ids that a COCO file assigns to images and categories.

    Args:
      file: The COCO file.
      paths: Image files, which are matched by file name and, if that is ambiguous, by their trailing directories.

    Returns:
      The image id of each path, and the category id of each class name.

    Raises:
      UserError: If `file` is invalid, or does not list one of `paths` exactly once.
    """
    document = parse_json(file)
    records_by_name = collections.defaultdict(list)
    with translate_schema_errors(CocoJsonReader.NAME, file):
        recorded_ids = _get_recorded_category_ids(document)
        category_ids = {name: recorded_ids[key] for key, name in _parse_categories(file, document).items()}
        for image in document["images"]:
            listed_parts = normalize_path(parse_portable_path(image["file_name"]))
            records_by_name[listed_parts[-1]].append((listed_parts, image["id"]))
    image_ids = {}
    for path in paths:
        path_parts = tuple(map(normalize_file_name, path.absolute().parts))
        matches = records_by_name[path_parts[-1]]
        if len(matches) > 1:
            matches = [(parts, image_id) for parts, image_id in matches if path_parts[-len(parts) :] == parts]
        if len(matches) != 1:
            raise UserError(f"{file} does not list {path} exactly once, so that image has no id.")
        _, image_ids[path] = matches[0]
    return image_ids, category_ids
