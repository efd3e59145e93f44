"""CVAT's native XML, for images or for video: one file per task or project."""

import math
import re
from collections.abc import Iterator
from typing import ClassVar
from xml.etree.ElementTree import Element

from yolo_jax import limits
from yolo_jax.data import labels
from yolo_jax.data.files import File
from yolo_jax.data.formats.reader import SHAPE_WITHOUT_AREA, DatasetIndexBuilder
from yolo_jax.data.formats.xml_file import get_text, parse_xml
from yolo_jax.data.layout import DatasetFileIndex, get_image_stem, infer_splits, parse_portable_path
from yolo_jax.data.pairing import ImageQuery, ImageResolver
from yolo_jax.data.samples import DatasetIndex, Problem
from yolo_jax.data.split_spec import SPLIT_NAMES
from yolo_jax.errors import UserError

AREA_SHAPE_TAGS = ("box", "polygon", "ellipse", "mask")
AREA_LABEL_TYPES = ("", "any", "rectangle", *AREA_SHAPE_TAGS)


class CvatXmlReader:
    """The `LabelReader` for CVAT XML."""

    KEY: ClassVar[str] = "cvat"
    NAME: ClassVar[str] = "CVAT XML"
    SUFFIXES: ClassVar[tuple[str, ...]] = (".xml",)

    def __init__(self, file_index: DatasetFileIndex) -> None:
        self.file_index = file_index
        self.label_files = _find_label_files(file_index)
        self.is_declared = False
        self._builder = DatasetIndexBuilder(file_index)

    def read(self) -> DatasetIndex:
        splits_by_stem = infer_splits((file.name.stem for file in self.label_files), match_qualifiers=False)
        images_by_file = {file: self._parse_file(file, splits_by_stem.get(file.name.stem)) for file in self.label_files}
        resolver = ImageResolver(self.file_index, (query for images in images_by_file.values() for _, query in images))
        for file, images in images_by_file.items():
            first_index = self._builder.sample_count
            for element, query in images:
                try:
                    self._add_sample(file, element, query, resolver)
                except UserError as error:
                    self._builder.add_error(file, error, "unusable annotation")
            self._builder.detect_normalized_boxes(str(file), first_index)
        return self._builder.build(self.label_files)

    def _parse_file(self, file: File, default_split: str | None) -> list[tuple[Element, ImageQuery]]:
        """Registers the file's classes, and returns an <image> element and a query for each image or video frame."""
        root = parse_xml(file, limits.MAX_INDEX_BYTES)
        if root is None:
            raise UserError(f"{file} is empty. Export it again.")
        class_names = (
            get_text(label, "name")
            for label in root.iterfind("meta/*/labels/label")
            if get_text(label, "type") in AREA_LABEL_TYPES and not get_text(label, "parent")  # Not skeleton points.
        )
        self._builder.classes.add_class_list(dict.fromkeys(class_names))
        tasks_by_id = {get_text(task, "id"): task for task in root.iterfind("meta/project/tasks/task")}
        images = []
        for element in [*root.iterfind("image"), *_convert_tracks_to_images(file, root, tasks_by_id)]:
            path = parse_portable_path(element.get("name", ""))
            task = tasks_by_id.get(element.get("task_id", ""), Element("task"))
            subset = element.get("subset") or get_text(task, "subset")
            split = SPLIT_NAMES.get(subset.lower()) or default_split
            directory = file.directory / subset / path.parent
            images.append(
                (element, ImageQuery(get_image_stem(path), directory, path.name, split, get_text(task, "name")))
            )
        return images

    def _add_sample(self, file: File, element: Element, query: ImageQuery, resolver: ImageResolver) -> None:
        image_name = element.get("name", "")
        origin = f"{file} ({image_name})"
        annotations = list(self._parse_annotations(element, origin))
        size = labels.parse_image_size(element.get("width"), element.get("height"), origin)
        image = resolver.find_image(query) or labels.MissingImage(image_name, str(file))
        sample = labels.make_sample(query.stem, image, origin, size, annotations)
        directory = file.directory if isinstance(image, File) else query.directory
        self._builder.add_sample(sample, directory / query.file_name, [query.split] if query.split else None)

    def _parse_annotations(self, image: Element, location: str) -> Iterator[labels.Annotation]:
        for shape in image:
            if shape.get("outside") == "1":  # Marks the frame in which a track has left the image.
                continue
            if shape.tag not in AREA_SHAPE_TAGS:
                self._builder.problems.append(Problem(location, SHAPE_WITHOUT_AREA, shape.tag))
                continue
            class_name = shape.get("label", "").strip()
            if not class_name:
                raise UserError(f"{location} has a <{shape.tag}> with no label.")
            yield labels.Annotation(_parse_box(shape, location), self._builder.classes.get_or_add(class_name))


def _find_label_files(file_index: DatasetFileIndex) -> list[File]:
    files = [file_index.selected_file] if file_index.selected_file else file_index.get_files(".xml")
    sampled_files = files[:: len(files) // 8 + 1]
    if any(re.search(rb"<annotation[\s>]", file.read_text_prefix()) for file in sampled_files):
        # A VOC dataset: avoid reading each of its files a second time.
        files = [file for file in files if file.name.stem.lower() == "annotations"]
    cvat_names = {file.name.name for file in files if re.search(rb"<annotations[\s>]", file.read_text_prefix())}
    # A file with the same name as a CVAT file is included even if it is corrupt.
    return [file for file in files if file.name.name in cvat_names]


def _convert_tracks_to_images(file: File, root: Element, tasks_by_id: dict[str, Element]) -> list[Element]:
    """Returns an <image> element for each video frame that has a shape.

    In a project, each track's `task_id` selects its video, with that video's frame size and subset.
    """
    images: dict[tuple[str, int, str], Element] = {}
    for track in root.iterfind("track"):
        task_id = track.get("task_id", "")
        task = _get_task(file, root, task_id, tasks_by_id)
        attributes = {
            "task_id": task_id,
            "subset": track.get("subset", ""),
            "width": get_text(task, ".//original_size/width"),
            "height": get_text(task, ".//original_size/height"),
        }
        for shape in track:
            frame_index = int(labels.parse_float(shape.get("frame"), f"{file}: a frame"))
            key = (attributes["subset"], frame_index, task_id)
            if key not in images:
                images[key] = Element("image", attributes, name=f"frame_{frame_index:06d}")
            shape.set("label", track.get("label", ""))
            images[key].append(shape)
    return [images[key] for key in sorted(images)]


def _get_task(file: File, root: Element, task_id: str, tasks_by_id: dict[str, Element]) -> Element:
    """Returns the metadata element that contains the frame size of the video with `task_id`."""
    if task_id in tasks_by_id:
        return tasks_by_id[task_id]
    if len(tasks_by_id) > 1:
        raise UserError(f"{file} has a track with task_id={task_id!r}, which is not among its tasks. Export it again.")
    metadata = root.find("meta")
    return Element("meta") if metadata is None else metadata


def _parse_box(shape: Element, location: str) -> labels.Box:
    def parse_attributes(*names: str) -> list[float]:
        return [labels.parse_float(shape.get(name), f"{location}: {name}") for name in names]

    if shape.tag == "polygon":
        return labels.compute_bounding_box(re.split("[;,]", shape.get("points", "")), location)
    if shape.tag == "mask":
        left, top, width, height = parse_attributes("left", "top", "width", "height")
        return left, top, left + width, top + height
    if shape.tag == "box":
        left, top, right, bottom = parse_attributes("xtl", "ytl", "xbr", "ybr")
        return labels.compute_rotated_box_bounds((left, top, right, bottom), shape.get("rotation"), location)
    center_x, center_y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
    angle = math.radians(labels.parse_float(shape.get("rotation", 0), f"{location}: rotation"))
    cos, sin = math.cos(angle), math.sin(angle)
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return labels.convert_center_to_xyxy(center_x, center_y, half_width, half_height)
