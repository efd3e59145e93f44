"""Parses the rows of YOLO text labels: a class id, then a box, a box with keypoints, or a polygon."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from yolo_jax import limits
from yolo_jax.data import labels
from yolo_jax.data.files import File
from yolo_jax.errors import UserError

ROW_PATTERN = re.compile(rb"\W*\d+(\.0*)?([ \t,;]+-?[01]?\.?\d*(e-?\d+)?){4}")
BOX_VALUE_COUNT = 4
VISIBILITY_FLAGS = {0, 1, 2}  # Not labeled, occluded, visible.
UNLABELED_KEYPOINT_VALUES = {0, -1}
KEYPOINT_TOLERANCE = 0.05  # How far a keypoint may plausibly lie outside its box, as a fraction of the image.


class Row(NamedTuple):
    """A parsed row. If its values are valid both as a box with keypoints and as a polygon, both boxes are set.

    Attributes:
      line_number: The row's line in its file, for messages.
      class_id: The first value.
      value_count: The number of values after `class_id`.
      box: The xyxy box, if the row can start with `x y width height`.
      polygon_box: The bounds of the points, if the row can be a polygon.
      has_plausible_keypoints: Whether each keypoint lies in `box`, or is unlabeled and zero.
      shape_hash: A hash of the values of a pose or a polygon, and 0 for a plain box.
    """

    line_number: int
    class_id: float
    value_count: int
    box: labels.Box | None
    polygon_box: labels.Box | None = None
    has_plausible_keypoints: bool = False
    shape_hash: int = 0


class RowDisambiguator:
    """Decides whether an ambiguous row is a pose or a polygon, from the dataset's unambiguous rows.

    A pose row without a visible keypoint has only the flags 0 and 1, which are also valid polygon coordinates.
    """

    def __init__(self, rows: Iterable[Row]) -> None:
        self._pose_value_counts = set()
        self._has_polygons = False
        for row in rows:
            if row.polygon_box is None:
                self._pose_value_counts.add(row.value_count)
            elif row.box is None:
                self._has_polygons = True

    def get_box(self, row: Row) -> labels.Box:
        """Returns the row's xyxy box, in fractions of the image."""
        if row.box is None or row.polygon_box is None:
            box = row.box or row.polygon_box
            assert box is not None
            return box
        # All rows of a pose dataset have the same length.
        if row.value_count in self._pose_value_counts:
            return row.box
        return row.box if row.has_plausible_keypoints and not self._has_polygons else row.polygon_box


def starts_with_row(file: File) -> bool:
    """Returns whether a text file starts with a class id and four numbers."""
    return bool(ROW_PATTERN.match(file.read_text_prefix()))


def read_rows(file: File, has_keypoints: bool) -> list[Row]:
    """Parses a label file.

    Args:
      file: The file.
      has_keypoints: Whether the dataset declares `kpt_shape`, so that every row starts with a box.

    Returns:
      The rows. Reading stops one row past the limit on objects, which is enough to reject the file.

    Raises:
      UserError: If a row is not a box, a pose or a polygon in fractions of the image.
    """
    lines = itertools.islice(file.read_lines(), limits.MAX_OBJECTS_PER_IMAGE + 1)
    return [_parse_row(line, line_number, f"{file}, line {line_number}", has_keypoints) for line_number, line in lines]


def _parse_row(line: str, line_number: int, location: str, has_keypoints: bool) -> Row:
    class_id, *values = _parse_values(line, location)
    value_count = len(values)
    # The fifth value of a box row is a detector's score.
    if value_count in (BOX_VALUE_COUNT, BOX_VALUE_COUNT + 1):
        return Row(line_number, class_id, value_count, _convert_box(values, location))
    row = Row(line_number, class_id, value_count, box=None, shape_hash=hash(tuple(values)))
    extra_values = values[BOX_VALUE_COUNT:]
    # Tools write an unlabeled keypoint as zeros or -1. A polygon has no two such vertices at its end.
    has_only_unlabeled_keypoints = len(extra_values) >= 4 and UNLABELED_KEYPOINT_VALUES.issuperset(extra_values)
    if (has_keypoints and extra_values) or has_only_unlabeled_keypoints:
        return row._replace(box=_convert_box(values, location))

    # A keypoint is x, y and a visibility flag.
    flags = values[BOX_VALUE_COUNT + 2 :: 3]
    can_be_pose = bool(flags) and value_count % 3 == 1 and VISIBILITY_FLAGS.issuperset(flags)
    can_be_polygon = value_count >= 6 and value_count % 2 == 0
    if can_be_pose and (not can_be_polygon or 2 in flags):
        return row._replace(box=_convert_box(values, location))
    if not can_be_polygon:
        raise UserError(
            f"{location} has {value_count + 1} values. A row is `class x y width height`, or a class and a polygon."
        )
    _validate_fractions(values, location)
    polygon_box = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    if not can_be_pose:
        return row._replace(polygon_box=polygon_box)
    box = _convert_box(values, location)
    keypoints = itertools.batched(extra_values, 3, strict=True)
    is_plausible = all(_is_plausible_keypoint(keypoint, box) for keypoint in keypoints)
    return row._replace(box=box, polygon_box=polygon_box, has_plausible_keypoints=is_plausible)


def _parse_values(line: str, location: str) -> list[float]:
    fields = line.replace(";", " ").replace(", ", " ").split()
    if len(fields) <= 1:
        fields = line.rstrip(",").split(",")
    if len(fields) >= 5 and fields[0][:1].isalpha() and re.fullmatch(r"[\d.]+", fields[-1]):
        raise UserError(
            f"{location} starts with a name. Rows of names and pixels are not YOLO text, "
            "which has `id x y width height` in fractions of the image."
        )
    return [labels.parse_float(field, f"{location}: a value") for field in fields]


def _convert_box(values: Sequence[float], location: str) -> labels.Box:
    center_x, center_y, width, height = values[:BOX_VALUE_COUNT]
    _validate_fractions((center_x, center_y, width, height), location)
    return labels.convert_center_to_xyxy(center_x, center_y, width / 2, height / 2)


def _validate_fractions(values: Sequence[float], location: str) -> None:
    if max(values) > labels.MAX_NORMALIZED_COORDINATE:
        raise UserError(f"{location} has the value {max(values):g}. YOLO text has fractions of the image, not pixels.")


def _is_plausible_keypoint(keypoint: Sequence[float], box: labels.Box) -> bool:
    x, y, visibility = keypoint
    if x == y == visibility == 0:
        return True
    left, top, right, bottom = box
    return max(left - x, top - y, x - right, y - bottom) <= KEYPOINT_TOLERANCE
