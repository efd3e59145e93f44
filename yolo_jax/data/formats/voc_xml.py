"""PASCAL VOC XML labels: a VOCdevkit, or label files beside their images or in a parallel directory.

A parallel directory is one such as annotations/train for images/train; see `layout.get_directory_key`.
"""

import dataclasses
import re
from collections.abc import Iterator
from typing import ClassVar, NamedTuple
from xml.etree.ElementTree import Element

from yolo_jax.data import labels
from yolo_jax.data.files import File
from yolo_jax.data.formats.reader import NORMALIZED_BOXES, DatasetIndexBuilder
from yolo_jax.data.formats.voc_splits import read_image_sets
from yolo_jax.data.formats.xml_file import get_text, parse_xml
from yolo_jax.data.layout import DatasetFileIndex, get_image_stem, normalize_file_name, parse_portable_path
from yolo_jax.data.pairing import ImageQuery, ImageResolver
from yolo_jax.data.samples import DatasetIndex, ImageSource, Problem
from yolo_jax.errors import UserError

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
DIFFICULT_VALUES = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


class _VocObject(NamedTuple):
    """An object with its box as recorded. `rotation` is CVAT's attribute, in degrees."""

    box: labels.Box
    label: int
    is_difficult: bool
    rotation: str | None


@dataclasses.dataclass(frozen=True)
class _VocDocument:
    """The contents of one label file."""

    image: ImageSource
    size: tuple[int, int] | None
    objects: list[_VocObject]
    is_zero_based: bool


class VocXmlReader:
    """The `LabelReader` for VOC XML."""

    KEY: ClassVar[str] = "voc"
    NAME: ClassVar[str] = "VOC XML"
    SUFFIXES: ClassVar[tuple[str, ...]] = (".xml", ".tar")

    def __init__(self, file_index: DatasetFileIndex) -> None:
        self.file_index = file_index
        self.is_declared = False
        self._builder = DatasetIndexBuilder(file_index)
        files = file_index.get_files(".xml")
        has_voc_file = any(re.search(rb"(?i)<annotation[\s>]", file.read_text_prefix()) for file in files)
        self.label_files = files if has_voc_file else []

    def read(self) -> DatasetIndex:
        builder = self._builder
        positions_by_file = read_image_sets(self.file_index, self.label_files, builder.problems)
        documents = dict(self._parse_documents())
        all_boxes = (voc_object.box for document in documents.values() for voc_object in document.objects)
        is_dataset_normalized = labels.are_boxes_normalized(all_boxes)
        for file, document in documents.items():
            is_normalized = _is_document_normalized(document, is_dataset_normalized)
            if is_normalized:
                builder.problems.append(Problem(str(file), NORMALIZED_BOXES))
            is_one_based = not (is_normalized or document.is_zero_based)
            try:
                annotations = [_convert_object(voc_object, is_one_based, str(file)) for voc_object in document.objects]
                sample = labels.make_sample(
                    file.name.stem, document.image, str(file), document.size, annotations, is_normalized
                )
            except UserError as error:
                builder.add_error(file, error)
                continue
            builder.add_sample(sample, file.name, None if positions_by_file is None else list(positions_by_file[file]))
        dataset = builder.build(self.label_files, sort_classes=True)
        if positions_by_file:
            # Keep the order of each list, since a run's data fingerprint depends on it.
            positions_by_origin = {str(file): positions for file, positions in positions_by_file.items()}
            for split, samples in dataset.splits.items():
                samples.sort(key=lambda sample: positions_by_origin[sample.origin].get(split, 0))
        return dataset

    def _parse_documents(self) -> Iterator[tuple[File, _VocDocument]]:
        queries = (ImageQuery(file.name.stem, file.directory) for file in self.label_files)
        resolver = ImageResolver(self.file_index, queries)
        label_stems = {normalize_file_name(file.name.stem) for file in self.label_files}
        for file in self.label_files:
            try:
                root = parse_xml(file)
                if root is None:  # An empty file marks a background image.
                    root = Element("annotation")
                if root.tag != "annotation":
                    self._builder.problems.append(
                        Problem(str(file), "XML file that is not a VOC <annotation>: ignored")
                    )
                    continue
                image = _find_image(file, root, resolver, label_stems)
                size = labels.parse_image_size(get_text(root, "size/width"), get_text(root, "size/height"), str(file))
                # These values identify CVAT's exporter, whose coordinates are zero-based.
                is_zero_based = get_text(root, "source/annotation") == get_text(root, "source/image") == "Unknown"
                yield file, _VocDocument(image, size, list(self._parse_objects(file, root)), is_zero_based)
            except UserError as error:
                self._builder.add_error(file, error)

    def _parse_objects(self, file: File, root: Element) -> Iterator[_VocObject]:
        elements = list(_find_object_elements(root))
        labels.validate_object_count(len(elements), str(file))
        for position, element in enumerate(elements, 1):
            location = f"{file}: object {position}"
            class_name = get_text(element, "name")
            if get_text(element, "deleted") == "1":  # The LabelMe web tool keeps deleted objects in its files.
                self._builder.problems.append(Problem(str(file), "object marked <deleted>: skipped", class_name))
                continue
            if not class_name:
                raise UserError(f"{location} has no <name>.")
            difficult_text = get_text(element, "difficult").lower()
            if difficult_text not in DIFFICULT_VALUES:
                raise UserError(f"{location}: <difficult> is {difficult_text[:40]!r}; it must be 0 or 1.")
            boxes = _parse_boxes(element, location)
            label = self._builder.classes.get_or_add(class_name)
            attributes = {
                get_text(attribute, "name"): get_text(attribute, "value")
                for attribute in element.findall("attributes/attribute")
            }
            for box in boxes:
                yield _VocObject(box, label, DIFFICULT_VALUES[difficult_text], attributes.get("rotation"))


def _find_image(file: File, root: Element, resolver: ImageResolver, label_stems: set[str]) -> ImageSource:
    # Pairs of files are often renamed without updating <filename>, so the label file's own stem has priority.
    recorded_path = parse_portable_path(get_text(root, "filename"))
    recorded_stem = get_image_stem(recorded_path)
    query = ImageQuery(file.name.stem, file.directory, recorded_path.name, directory_name=get_text(root, "folder"))
    image = resolver.find_image(query)
    if image is None and normalize_file_name(recorded_stem) not in label_stems:
        image = resolver.find_image(query._replace(stem=recorded_stem))
    return image or labels.MissingImage(f"{file.name.stem}.*", str(file))


def _find_object_elements(parent: Element) -> Iterator[Element]:
    """Yields the elements that describe objects, at any depth: inside <objects>, or as <item>s of an <object>.

    The <part>s of a person have boxes too, but are not objects.
    """
    for element in parent:
        if element.tag == "part" or (not len(element) and element.tag != "object"):
            continue
        if element.find("bndbox") is not None:
            yield element
            if element.find(".//object") is not None:
                yield from _find_object_elements(element)
            continue
        has_own_shape = element.tag == "object" and element.find("polygon") is not None
        nested_objects = [] if has_own_shape else list(_find_object_elements(element))
        if nested_objects:
            yield from nested_objects
        elif element.tag == "object":
            yield element


def _parse_boxes(element: Element, location: str) -> list[labels.Box]:
    """Returns an object's <bndbox>es, of which some converters write several, or else the bounds of its <polygon>."""
    boxes: list[labels.Box] = []
    for bndbox in element.findall("bndbox"):
        left, top, right, bottom = (
            labels.parse_float(bndbox.findtext(tag, ""), f"{location}: {tag}") for tag in CORNER_TAGS
        )
        boxes.append((left, top, right, bottom))
    if boxes:
        return boxes
    polygon = element.find("polygon")
    if polygon is None:
        raise UserError(f"{location} has no <bndbox>.")
    return [labels.compute_bounding_box([child.text for child in polygon.iter() if child.tag[0] in "xy"], location)]


def _is_document_normalized(document: _VocDocument, is_dataset_normalized: bool) -> bool:
    """Returns whether the boxes are normalized to 0..1.

    If other label files are in pixels, a file with only integer coordinates, such as (0, 0, 1, 1), is in pixels too.
    """
    boxes = [voc_object.box for voc_object in document.objects]
    if not labels.are_boxes_normalized(boxes):
        return False
    return is_dataset_normalized or any(not value.is_integer() for box in boxes for value in box)


def _convert_object(voc_object: _VocObject, is_one_based: bool, location: str) -> labels.Annotation:
    """Converts a recorded box to continuous, zero-based, axis-aligned coordinates."""
    left, top, right, bottom = voc_object.box
    if is_one_based and voc_object.rotation is None:  # Only CVAT writes a rotation.
        # VOC's pixel ranges are one-based and inclusive. Swapped corners stay swapped, for the audit to report.
        left, right = (left - 1, right) if left <= right else (left, right - 1)
        top, bottom = (top - 1, bottom) if top <= bottom else (top, bottom - 1)
    box = labels.compute_rotated_box_bounds((left, top, right, bottom), voc_object.rotation, location)
    return labels.Annotation(box, voc_object.label, voc_object.is_difficult)
