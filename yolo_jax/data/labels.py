"""Converts the values in a label file to boxes and samples."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from yolo_jax import limits
from yolo_jax.data.samples import ImageSource, Sample
from yolo_jax.errors import UserError

type Box = tuple[float, float, float, float]

MAX_NORMALIZED_COORDINATE = 1.5  # A normalized coordinate exceeds 1 if its box extends outside the image.
MAX_ABSOLUTE_VALUE = 1e9


class Annotation(NamedTuple):
    """One labeled object: its xyxy box, its class index and its flags."""

    box: Sequence[float]
    label: int
    difficult: bool = False
    crowd: bool = False


@dataclasses.dataclass(frozen=True)
class MissingImage:
    """A placeholder that raises an error only when it is read, since scoring saved detections needs no images."""

    file_name: str
    origin: str

    def __str__(self) -> str:
        return self.file_name

    def read(self) -> bytes:
        raise UserError(
            f"{self.origin} labels an image {self.file_name}, which is missing. Add it or remove its labels."
        )


def make_sample(
    name: str,
    image: ImageSource,
    origin: str,
    size: tuple[int, int] | None,
    annotations: Sequence[Annotation],
    relative: bool = False,
) -> Sample:
    """Packs an image's annotations into arrays.

    Args:
      name: The sample's name.
      image: The encoded image.
      origin: The path of the label file, for messages.
      size: The width and height that the label records, if any.
      annotations: The image's objects.
      relative: Whether the boxes are normalized to 0..1 instead of in pixels.

    Returns:
      The sample.

    Raises:
      UserError: If there are more objects than the limit.
    """
    validate_object_count(len(annotations), origin)
    return Sample(
        name=name,
        image=image,
        origin=origin,
        size=size,
        boxes=np.array([annotation.box for annotation in annotations], np.float64).reshape(-1, 4),
        labels=np.array([annotation.label for annotation in annotations], np.int32),
        difficult=np.array([annotation.difficult or annotation.crowd for annotation in annotations], bool),
        crowd=np.array([annotation.crowd for annotation in annotations], bool),
        relative=relative,
    )


def make_classification_sample(name: str, image: ImageSource, label: int) -> Sample:
    """Returns a sample with one object of class `label` that covers the whole image."""
    return make_sample(name, image, str(image), None, [Annotation((0, 0, 1, 1), label)], relative=True)


def validate_object_count(object_count: int, origin: str) -> None:
    """Raises `UserError` if the image that `origin` labels has more objects than the limit."""
    limits.validate_limit(limits.MAX_OBJECTS_PER_IMAGE, object_count, f"{origin}: the number of objects in one image")


def parse_float(text: object, location: str) -> float:
    """Parses a number from a label file.

    Args:
      text: A string or a JSON value.
      location: The file and the field, for the error message.

    Returns:
      The value.

    Raises:
      UserError: If `text` is not a finite number of magnitude below 1e9.
    """
    try:
        value = float(text)  # type: ignore[arg-type]
    except TypeError, ValueError, OverflowError:
        value = math.nan
    if not abs(value) < MAX_ABSOLUTE_VALUE:
        has_decimal_comma = re.fullmatch(r"\s*-?\d+,\d+\s*", str(text))
        advice = " Write decimals with a point." if has_decimal_comma else ""
        raise UserError(
            f"{location} is {str(text)[:40]!r}, which is not a finite number of magnitude below 1e9.{advice}"
        )
    return value


def parse_image_size(width: object, height: object, location: str) -> tuple[int, int] | None:
    """Returns the recorded width and height, or None if either is absent or 0, as some tools write it."""
    if not width or not height:
        return None
    size = round(parse_float(width, f"{location}: width")), round(parse_float(height, f"{location}: height"))
    return size if min(size) > 0 else None


def are_boxes_normalized(boxes: Iterable[Sequence[float]]) -> bool:
    """Returns whether there are boxes and no coordinate exceeds `MAX_NORMALIZED_COORDINATE`, which rules out pixels."""
    has_boxes = False
    for box in boxes:
        if max(box) > MAX_NORMALIZED_COORDINATE:
            return False
        has_boxes = True
    return has_boxes


def compute_bounding_box(coordinates: Sequence[object], location: str) -> Box:
    """Returns the bounding box of the points x0, y0, x1, y1, ..., or raises `UserError` that names `location`."""
    if len(coordinates) < 4 or len(coordinates) % 2:
        raise UserError(f"{location} must have at least two points, each with an x and a y.")
    values = [parse_float(coordinate, f"{location}: a point") for coordinate in coordinates]
    return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])


def compute_rotated_box_bounds(box: Box, degrees: object, location: str) -> Box:
    """Returns the axis-aligned bounds of `box` rotated about its center. CVAT stores a box before its rotation."""
    angle = math.radians(parse_float(degrees, f"{location}: rotation")) if degrees else 0
    if not angle:
        return box
    left, top, right, bottom = box
    center_x, center_y = (left + right) / 2, (top + bottom) / 2
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    half_width = (right - center_x) * cos + (bottom - center_y) * sin
    half_height = (right - center_x) * sin + (bottom - center_y) * cos
    return convert_center_to_xyxy(center_x, center_y, half_width, half_height)


def convert_center_to_xyxy(center_x: float, center_y: float, half_width: float, half_height: float) -> Box:
    """Returns the xyxy box with this center and half size."""
    return center_x - half_width, center_y - half_height, center_x + half_width, center_y + half_height
