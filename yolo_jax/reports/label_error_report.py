"""Presents suspected label errors as the rows of label_errors.json, and as a contact sheet."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image

from yolo_jax.data.images import decode_image
from yolo_jax.data.labels import MissingImage
from yolo_jax.data.samples import Split
from yolo_jax.evaluation.label_errors import LabelError
from yolo_jax.ops.boxes import box_intersection_area
from yolo_jax.reports import drawing
from yolo_jax.reports.fonts import get_display_name

SHEET_ERROR_COUNT = 24
OTHER_LABEL_COLOR = (130, 130, 130)
CONTEXT_FACTOR = 3  # A crop's side, relative to the longer side of the boxes in it.
MIN_CROP_SIDE = 128


def format_label_errors(errors: Sequence[LabelError], split: Split) -> str:
    """Returns the text of label_errors.json, with one error per line."""
    return "[" + ",".join(f"\n{json.dumps(describe_label_error(error, split))}" for error in errors) + "\n]\n"


def describe_label_error(error: LabelError, split: Split) -> dict[str, Any]:
    """Returns one row of label_errors.json. Its `box` is the label's, or the detection's if the label is missing."""
    sample, class_names = split.samples[error.image_index], split.class_names
    detection = None
    if error.detection:
        label, score, box = error.detection
        detection = {"label": class_names[label], "score": round(score, 4), "box": box.round(2).tolist()}
    return {
        "image": sample.name if isinstance(sample.image, MissingImage) else str(sample.image),
        "kind": error.kind,
        "score": round(error.score, 4),
        "box": _get_boxes(error, split)[0].round(2).tolist(),
        "label": None if error.object_index is None else class_names[sample.labels[error.object_index]],
        "detection": detection,
        "label_file": sample.origin,
    }


def draw_label_errors(errors: Sequence[LabelError], split: Split) -> Image.Image:
    """Returns a contact sheet with a crop around each of the first `SHEET_ERROR_COUNT` errors."""
    thumbnails = []
    for rank, error in enumerate(errors[:SHEET_ERROR_COUNT], 1):
        name = split.samples[error.image_index].name
        thumbnails.append((f"{rank}. {error.kind} {error.score:.2f} in {name[-28:]}", _draw_error(error, split)))
    return drawing.make_contact_sheet(thumbnails)


def _get_boxes(error: LabelError, split: Split) -> Float[np.ndarray, "boxes 4"]:
    """Returns the label's box and then the detection's, of those that `error` has."""
    boxes = []
    if error.object_index is not None:
        boxes.append(split.samples[error.image_index].boxes[error.object_index])
    if error.detection:
        boxes.append(error.detection.box)
    return np.array(boxes, float)


def _draw_error(error: LabelError, split: Split) -> Image.Image:
    """Draws the detection in red, the suspected label in white, and the other labels in gray."""
    sample, class_names = split.samples[error.image_index], split.class_names
    annotations = []
    if error.detection:
        label, score, box = error.detection
        text = f"model: {get_display_name(class_names, label)} {score:.2f}"
        annotations.append(drawing.BoxAnnotation(box.tolist(), text, drawing.FALSE_POSITIVE_COLOR))
    if error.object_index is not None:
        text = f"label: {get_display_name(class_names, int(sample.labels[error.object_index]))}"
        box = sample.boxes[error.object_index]
        annotations.append(drawing.BoxAnnotation(box.tolist(), text, drawing.GROUND_TRUTH_COLOR, is_text_below=True))

    image = decode_image(sample.image).pixels
    window = _compute_crop_window(_get_boxes(error, split), image.size)
    visible_boxes = sample.boxes[box_intersection_area(sample.boxes, window[None]) > 0]
    annotations += [drawing.BoxAnnotation(box, "", OTHER_LABEL_COLOR) for box in visible_boxes]
    offset = np.tile(window[:2], 2)
    annotations = [annotation._replace(box=(np.array(annotation.box) - offset).tolist()) for annotation in annotations]
    crop = image.crop(tuple(window.tolist()))
    return drawing.make_thumbnail(crop, annotations, crop.size)


def _compute_crop_window(boxes: Float[np.ndarray, "boxes 4"], image_size: tuple[int, int]) -> Float[np.ndarray, "4"]:
    """Returns an xyxy window of whole pixels around `boxes`. It is square if the image is large enough."""
    top_left, bottom_right = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    size = np.minimum(max(MIN_CROP_SIDE, CONTEXT_FACTOR * (bottom_right - top_left).max()), image_size).round()
    corner = ((top_left + bottom_right - size) / 2).clip(0, image_size - size).round()
    return np.concatenate([corner, corner + size])
