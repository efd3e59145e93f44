"""Infers the coordinate frame of a label's boxes: before or after EXIF rotation, at the recorded or the actual size.

One label is often ambiguous. A dataset is labeled with one tool, so the unambiguous labels decide for the others.
"""

import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from yolo_jax.data.inspection import ImageInfo
from yolo_jax.data.samples import Sample

FIT_TOLERANCE = 0.02  # A box that exceeds the image by at most this fraction of a side still fits it.
FIRST_TRANSPOSED_ORIENTATION = 5
# Each EXIF orientation is an optional transpose, followed by these flips of x and of y.
FLIPS_BY_ORIENTATION = {2: (1, 0), 3: (1, 1), 4: (0, 1), 6: (1, 0), 7: (1, 1), 8: (0, 1)}


class CoordinateFrame(NamedTuple):
    """The image on which a label's boxes were drawn. A field is None if the label alone is ambiguous.

    Attributes:
      ignores_exif: The boxes refer to the stored pixels, before EXIF rotation.
      resized: The boxes refer to the size that the label records, which differs from the image's size.
      records_stored_shape: The recorded aspect ratio is that of the stored pixels, not of the rotated image.
    """

    ignores_exif: bool | None = False
    resized: bool | None = False
    records_stored_shape: bool = False


IDENTITY_FRAME = CoordinateFrame()


def infer_coordinate_frame(sample: Sample, info: ImageInfo) -> CoordinateFrame:
    """Infers as much of a label's coordinate frame as the label itself determines.

    Args:
      sample: The label, with its boxes and its recorded size.
      info: The image's EXIF orientation and its size after rotation.

    Returns:
      The frame, with None in the ambiguous fields.
    """
    rotated_size = (info.width, info.height)
    recorded_size = sample.size
    if info.orientation == 1 and recorded_size in (None, rotated_size):
        return IDENTITY_FRAME
    stored_size = _get_stored_size(info)
    ignores_exif = None if info.orientation > 1 else False
    if recorded_size is None:
        fits_stored = _boxes_fit(sample, stored_size)
        return CoordinateFrame(ignores_exif if fits_stored == _boxes_fit(sample, rotated_size) else fits_stored)

    stored_distance = _compute_aspect_distance(recorded_size, stored_size)
    records_stored_shape = stored_distance < _compute_aspect_distance(recorded_size, rotated_size)
    fits_recorded = _boxes_fit(sample, recorded_size)
    if records_stored_shape:
        fits_transposed = _boxes_fit(sample, recorded_size[::-1])
        ignores_exif = None if fits_recorded == fits_transposed else fits_recorded
        fits_recorded = fits_recorded or fits_transposed
    elif stored_size != rotated_size:
        ignores_exif = False

    actual_size = stored_size if records_stored_shape else rotated_size
    fits_actual = _boxes_fit(sample, actual_size)
    has_swapped_sides = recorded_size == actual_size[::-1] and fits_actual
    if sample.relative or recorded_size == actual_size or has_swapped_sides:
        return CoordinateFrame(ignores_exif, False, records_stored_shape)
    resized = None if fits_recorded == fits_actual else fits_recorded
    return CoordinateFrame(ignores_exif, resized, records_stored_shape)


def _get_stored_size(info: ImageInfo) -> tuple[int, int]:
    is_transposed = info.orientation >= FIRST_TRANSPOSED_ORIENTATION
    return (info.height, info.width) if is_transposed else (info.width, info.height)


def _compute_aspect_distance(size: tuple[int, int], other_size: tuple[int, int]) -> float:
    return abs(math.log(size[0] * other_size[1] / (size[1] * other_size[0])))


def _boxes_fit(sample: Sample, size: tuple[int, int]) -> bool:
    return sample.relative or bool((sample.boxes <= np.array([size * 2]) * (1 + FIT_TOLERANCE) + 1).all())


class CoordinateFrameVotes:
    """Counts the coordinate frames of a dataset's labels, and resolves the ambiguous ones by majority."""

    def __init__(self) -> None:
        # Votes on `ignores_exif`, from labels that record the stored shape and from the other rotated images.
        self._stored_shape_votes: collections.Counter[bool | None] = collections.Counter()
        self._other_exif_votes: collections.Counter[bool | None] = collections.Counter()
        self._resized_votes: collections.Counter[bool | None] = collections.Counter()

    def add(self, labels: Iterable[tuple[Sample, ImageInfo, CoordinateFrame]]) -> None:
        """Counts each label's inferred frame."""
        for sample, info, frame in labels:
            if info.orientation > 1:
                votes = self._stored_shape_votes if frame.records_stored_shape else self._other_exif_votes
                votes[frame.ignores_exif] += 1
            if sample.size not in (None, (info.width, info.height), (info.height, info.width)):
                self._resized_votes[frame.resized] += 1

    def is_inconclusive(self) -> bool:
        """Returns whether some label is ambiguous in a field on which no label has voted."""
        has_exif_votes = (
            self._stored_shape_votes.total() or self._other_exif_votes[True] or self._other_exif_votes[False]
        )
        has_resized_votes = self._resized_votes[True] or self._resized_votes[False]
        lacks_exif_votes = self._other_exif_votes[None] and not has_exif_votes
        lacks_resized_votes = self._resized_votes[None] and not has_resized_votes
        return bool(lacks_exif_votes or lacks_resized_votes)

    def resolve_frame(self, frame: CoordinateFrame) -> CoordinateFrame:
        """Fills in the ambiguous fields. Without votes, a recorded size is trusted and EXIF rotation is assumed."""
        if None not in frame:
            return frame
        ignores_exif, resized, records_stored_shape = frame
        if ignores_exif is None:
            stored_shape_majority = self._stored_shape_votes[True] >= self._stored_shape_votes[False]
            if records_stored_shape:
                ignores_exif = stored_shape_majority
            else:
                votes = self._stored_shape_votes + self._other_exif_votes
                votes[stored_shape_majority] += self._stored_shape_votes[None]
                ignores_exif = votes[True] > votes[False]
        if resized is None:
            resized = self._resized_votes[True] >= self._resized_votes[False]
        return CoordinateFrame(ignores_exif, resized, records_stored_shape)


def convert_to_image_coordinates(
    sample: Sample, info: ImageInfo, frame: CoordinateFrame
) -> Float[np.ndarray, "objects 4"]:
    """Converts a label's boxes to pixels of the EXIF-corrected image.

    Args:
      sample: The label.
      info: The image's EXIF orientation and its size after rotation.
      frame: The label's resolved coordinate frame.

    Returns:
      The xyxy boxes, not clipped.
    """
    rotated_size = (info.width, info.height)
    frame_size = _get_stored_size(info) if frame.ignores_exif else rotated_size
    boxes = sample.boxes * np.array(frame_size * 2) if sample.relative else sample.boxes
    if frame.resized and sample.size:
        is_size_transposed = frame.records_stored_shape and not frame.ignores_exif
        recorded_size = sample.size[::-1] if is_size_transposed else sample.size
        boxes = boxes * np.array(frame_size * 2) / np.array(recorded_size * 2)
    if not frame.ignores_exif:
        return boxes
    if info.orientation >= FIRST_TRANSPOSED_ORIENTATION:
        boxes = boxes[:, [1, 0, 3, 2]]
    flipped_boxes = np.array(rotated_size * 2) - boxes[:, [2, 3, 0, 1]]
    return np.where(FLIPS_BY_ORIENTATION.get(info.orientation, (0, 0)) * 2, flipped_boxes, boxes)


def describe_corrections(
    sample: Sample, info: ImageInfo, inferred_frame: CoordinateFrame, resolved_frame: CoordinateFrame
) -> list[str]:
    """Returns a `Problem.kind` for each correction or assumption that `resolved_frame` applies to the label."""
    if not len(sample.labels):
        return []
    kinds = []
    if resolved_frame.ignores_exif:
        kinds.append("image labeled without its EXIF rotation: boxes rotated to match")
    elif inferred_frame.ignores_exif is None:
        kinds.append("image with an EXIF rotation that its label may have ignored: assumed labeled after rotation")
    has_wrong_size = sample.size not in (None, (info.width, info.height))
    if resolved_frame.resized:
        kinds.append("image resized since it was labeled: boxes scaled to match")
    elif has_wrong_size and not resolved_frame.ignores_exif and not sample.relative:
        kinds.append("label whose recorded size matches neither its image nor its boxes: the image's size is used")
    return kinds
