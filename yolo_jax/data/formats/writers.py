"""Serializes a model's detections in each label format, as that format's labeling tools write it.

Each format that has a field for it marks the labels as model-labelled.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np
from jaxtyping import Float, Integer

from yolo_jax.data.formats.coco_json import CocoJsonReader
from yolo_jax.data.formats.cvat_xml import CvatXmlReader
from yolo_jax.data.formats.labelme_json import LabelMeJsonReader
from yolo_jax.data.formats.voc_xml import CORNER_TAGS, VocXmlReader
from yolo_jax.data.formats.yolo_text import YoloTextReader
from yolo_jax.errors import UserError

MODEL_LABELLED = "model-labelled by yolo_jax"
LABELME_VERSION = "5.5.0"
INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


class LabeledImage(NamedTuple):
    """An image's detections.

    Attributes:
      path: the image file, relative to the directory of the dataset's images.
      size: its width and height, after EXIF rotation.
      boxes: xyxy, in pixels.
      scores, labels: one for each box.
    """

    path: PurePosixPath
    size: tuple[int, int]
    boxes: Float[np.ndarray, "objects 4"]
    scores: Float[np.ndarray, " objects"]
    labels: Integer[np.ndarray, " objects"]

    def iterate_objects(self) -> Iterator[tuple[int, float, list[float]]]:
        """Yields the label, score and box of each object, rounded for text output."""
        return zip(self.labels.tolist(), self.scores.round(4).tolist(), self.boxes.round(2).tolist(), strict=True)


def format_yolo_rows(
    boxes: Float[np.ndarray, "objects 4"], labels: Integer[np.ndarray, " objects"], size: tuple[int, int]
) -> str:
    """Returns a YOLO label file for xyxy `boxes` in an image of `size`."""
    width, height = size
    lines = []
    for label, (left, top, right, bottom) in zip(labels.tolist(), boxes.tolist(), strict=True):
        center = f"{(left + right) / 2 / width:.6f} {(top + bottom) / 2 / height:.6f}"
        lines.append(f"{label} {center} {(right - left) / width:.6f} {(bottom - top) / height:.6f}\n")
    return "".join(lines)


def format_class_list(class_names: Sequence[str]) -> str:
    """Returns the classes.txt of YOLO labels."""
    return "".join(" ".join(name.split()) + "\n" for name in class_names)


def validate_xml_text(text: str) -> None:
    """Raises `UserError` if `text`, a class name or a file name, has a character that XML cannot store."""
    if INVALID_XML_CHARACTER.search(text):
        raise UserError(f"The name {text!r} has a character that XML cannot store. Pass another --label-format.")


def _format_yolo(images: Sequence[LabeledImage], _class_names: Sequence[str]) -> str:
    (image,) = images
    return format_yolo_rows(image.boxes, image.labels, image.size)


def _format_voc(images: Sequence[LabeledImage], class_names: Sequence[str]) -> str:
    (image,) = images
    width, height = image.size
    root = Element("annotation")
    _add_children(root, {"filename": image.path.name, "source": {"annotation": MODEL_LABELLED}})
    _add_children(root, {"size": {"width": width, "height": height, "depth": 3}, "segmented": 0})
    for label, _, box in image.iterate_objects():
        left, top, right, bottom = map(round, box)
        # One-based, inclusive pixel indices. A box has at least one pixel.
        left, top = min(left + 1, width), min(top + 1, height)
        corners = dict(zip(CORNER_TAGS, (left, top, max(left, right), max(top, bottom)), strict=True))
        fields = {"name": class_names[label], "pose": "Unspecified", "truncated": 0, "difficult": 0, "bndbox": corners}
        _add_children(root, {"object": fields})
    return _format_xml(root)


def _format_labelme(images: Sequence[LabeledImage], class_names: Sequence[str]) -> str:
    (image,) = images
    shapes: list[dict[str, Any]] = [
        {
            "label": class_names[label],
            "points": [box[:2], box[2:]],
            "group_id": None,
            "description": MODEL_LABELLED,
            "shape_type": "rectangle",
            "flags": {},
            "score": score,
        }
        for label, score, box in image.iterate_objects()
    ]
    document = {
        "version": LABELME_VERSION,
        "flags": {MODEL_LABELLED: True},
        "shapes": shapes,
        "imagePath": image.path.name,
        "imageData": None,
        "imageHeight": image.size[1],
        "imageWidth": image.size[0],
    }
    return json.dumps(document, indent=2) + "\n"


def _format_coco(images: Sequence[LabeledImage], class_names: Sequence[str]) -> str:
    image_records = []
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images, 1):
        width, height = image.size
        image_records.append({"id": image_id, "file_name": str(image.path), "width": width, "height": height})
        for label, score, (left, top, right, bottom) in image.iterate_objects():
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
            bbox = [left, top, round(right - left, 2), round(bottom - top, 2)]
            area = round(bbox[2] * bbox[3], 2)
            annotations.append(ids | {"bbox": bbox, "area": area, "segmentation": [], "iscrowd": 0, "score": score})
    document = {
        "info": {"description": MODEL_LABELLED},
        "licenses": [],
        "categories": [{"id": index, "name": name, "supercategory": ""} for index, name in enumerate(class_names, 1)],
        "images": image_records,
        "annotations": annotations,
    }
    return json.dumps(document) + "\n"


def _format_cvat(images: Sequence[LabeledImage], class_names: Sequence[str]) -> str:
    root = Element("annotations")
    task = {"name": MODEL_LABELLED, "size": len(images), "mode": "annotation"}
    _add_children(root, {"version": "1.1", "meta": {"task": task}})
    labels_element = SubElement(root[-1][0], "labels")
    for name in class_names:
        _add_children(labels_element, {"label": {"name": name, "type": "any", "attributes": {}}})
    for index, image in enumerate(images):
        width, height = map(str, image.size)
        element = SubElement(root, "image", id=str(index), name=str(image.path), width=width, height=height)
        for label, _, box in image.iterate_objects():
            corners = dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, box), strict=True))
            attributes = {"label": class_names[label], "source": "auto", "occluded": "0", **corners, "z_order": "0"}
            SubElement(element, "box", attributes)
    return _format_xml(root)


def _add_children(parent: Element, children: Mapping[str, Any]) -> None:
    """Appends an element for each key. A value is its text, or a mapping of its own children."""
    for tag, value in children.items():
        element = SubElement(parent, tag)
        if isinstance(value, Mapping):
            _add_children(element, value)
        else:
            element.text = str(value)


def _format_xml(root: Element) -> str:
    indent(root)
    return tostring(root, "unicode") + "\n"


class LabelWriter(NamedTuple):
    """How one label format is written.

    Attributes:
      name: the format's name, for messages.
      suffix: the extension of its label files.
      format_file: returns the text of one label file, given its images and the class names.
      shared_file_stem: if one label file has all images, its path without the extension, as in CVAT's exports.
    """

    name: str
    suffix: str
    format_file: Callable[[Sequence[LabeledImage], Sequence[str]], str]
    shared_file_stem: str = ""

    @property
    def is_per_image(self) -> bool:
        """Whether each image has its own label file."""
        return not self.shared_file_stem


LABEL_WRITERS = {
    VocXmlReader.KEY: LabelWriter(VocXmlReader.NAME, ".xml", _format_voc),
    YoloTextReader.KEY: LabelWriter(YoloTextReader.NAME, ".txt", _format_yolo),
    LabelMeJsonReader.KEY: LabelWriter(LabelMeJsonReader.NAME, ".json", _format_labelme),
    CocoJsonReader.KEY: LabelWriter(CocoJsonReader.NAME, ".json", _format_coco, "annotations/instances_default"),
    CvatXmlReader.KEY: LabelWriter(CvatXmlReader.NAME, ".xml", _format_cvat, "annotations"),
}
