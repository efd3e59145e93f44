"""Draws labeled boxes on images, and arranges images in contact sheets."""

import colorsys
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from yolo_jax.data.images import to_pil_image
from yolo_jax.errors import UserError
from yolo_jax.evaluation.matching import DetectionTable
from yolo_jax.inference.result import Result
from yolo_jax.ops.nms import Detections
from yolo_jax.reports.fonts import get_display_name, load_font
from yolo_jax.runtime.console import escape_control_characters

Color = tuple[int, int, int]
TRUE_POSITIVE_COLOR = (60, 200, 80)
FALSE_POSITIVE_COLOR = (255, 70, 70)
GROUND_TRUTH_COLOR = (255, 255, 255)
GOLDEN_RATIO_CONJUGATE = 0.618034
MAX_LABEL_LENGTH = 60
# Contact sheet dimensions, in pixels.
THUMBNAIL_SIZE = 400
THUMBNAIL_MARGIN = 3
CAPTION_HEIGHT = 22
CAPTION_FONT_SIZE = 13
CAPTION_CHARACTER_WIDTH = 7


class BoxAnnotation(NamedTuple):
    """An xyxy box to draw, with its label text, which may be empty.

    `is_text_below` keeps the text apart from that of another box at the same position.
    """

    box: Sequence[float]
    text: str
    color: Color
    is_text_below: bool = False


def get_class_color(label: int) -> Color:
    """Returns the RGB color of a class. Golden-ratio hue steps keep any number of classes distinguishable."""
    hue = (0.1 + GOLDEN_RATIO_CONJUGATE * label) % 1
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.7, 1))
    return red, green, blue


def draw(
    image: Any,
    found: Detections | Result,
    class_names: Sequence[str],
    line_width: int | None = None,
    labels: bool = True,
    scores: bool = True,
) -> Image.Image:
    """Draws detections on a copy of an image.

    Args:
      image: an RGB array [H, W, 3], a Pillow image, or a path.
      found: the detections of that one image, from `predict` or `detect`.
      class_names: the detector's `class_names`.
      line_width: in pixels. By default it is proportional to the image size.
      labels: whether to draw class names.
      scores: whether to draw scores.

    Returns:
      A new Pillow image.

    Raises:
      UserError: if `found` has a batch dimension.
    """
    if isinstance(found, Detections):
        if found.valid.ndim != 1:
            raise UserError(
                f"draw takes the detections of one image, but found.valid has shape {found.valid.shape}. To select "
                "image i of a batch, pass jax.tree.map(lambda x: x[i], found)."
            )
        found = Detections(*(np.asarray(field)[np.asarray(found.valid)] for field in found))
    annotations = create_annotations(found, class_names, labels, scores)
    return draw_annotations(to_pil_image(image), annotations, line_width=line_width)


def create_annotations(
    detections: Detections | DetectionTable | Result,
    class_names: Sequence[str],
    show_labels: bool = True,
    show_scores: bool = True,
) -> list[BoxAnnotation]:
    """Returns an annotation, in its class's color, for each row of the unpadded `detections`."""
    annotations = []
    rows = zip(detections.boxes.tolist(), detections.scores.tolist(), detections.labels.tolist(), strict=True)
    for box, score, label in rows:
        text_parts = []
        if show_labels:
            text_parts.append(get_display_name(class_names, label))
        if show_scores:
            text_parts.append(f"{score:.2f}")
        annotations.append(BoxAnnotation(box, " ".join(text_parts), get_class_color(label)))
    return annotations


def draw_annotations(
    image: Image.Image,
    annotations: Iterable[BoxAnnotation],
    scale: tuple[float, float] = (1, 1),
    line_width: int | None = None,
) -> Image.Image:
    """Draws annotations on a copy of an image.

    Args:
      image: an RGB image.
      annotations: earlier ones are drawn over later ones, and all text over all boxes.
      scale: the x and y factors from the annotations' coordinates to the image's pixels.
      line_width: in pixels. By default it is proportional to the image size.

    Returns:
      The annotated copy.
    """
    image = image.copy()
    image_draw = ImageDraw.Draw(image)
    font_size = max(11, min(max(image.size), 2 * min(image.size)) // 45)
    back_to_front = list(annotations)[::-1]
    boxes = [np.multiply(annotation.box, scale * 2).tolist() for annotation in back_to_front]
    for box, annotation in zip(boxes, back_to_front, strict=True):
        image_draw.rectangle(box, outline=annotation.color, width=line_width or max(2, font_size // 6))
    for box, annotation in zip(boxes, back_to_front, strict=True):
        if not annotation.text:
            continue
        text = escape_control_characters(annotation.text)[:MAX_LABEL_LENGTH]
        font = load_font(text, font_size)
        text_width = image_draw.textlength(text, font) + 4
        text_height = font_size + 4
        left = max(0, min(box[0], image.width - text_width))
        top = box[1] - text_height if box[1] >= text_height else max(0, box[1])  # Above the box, if it fits.
        if annotation.is_text_below:
            top = min(box[3], image.height - text_height)
        image_draw.rectangle((left, top, left + text_width, top + text_height), annotation.color)
        image_draw.text((left + 2, top + 1), text, "black", font)
    return image


def make_thumbnail(
    image: Image.Image,
    annotations: Iterable[BoxAnnotation],
    size: tuple[int, int],
    thumbnail_size: int = THUMBNAIL_SIZE,
) -> Image.Image:
    """Resizes an image and draws annotations on it.

    Args:
      image: an RGB image.
      annotations: in the coordinates of an image of `size`.
      size: a width and height, which also set the thumbnail's aspect ratio.
      thumbnail_size: the length of the thumbnail's longer side.

    Returns:
      The annotated thumbnail.
    """
    scale = thumbnail_size / max(size)
    thumbnail = image.resize([max(1, round(side * scale)) for side in size])
    return draw_annotations(thumbnail, annotations, (scale, scale))


def make_contact_sheet(thumbnails: Sequence[tuple[str, Image.Image]], columns: int = 4) -> Image.Image:
    """Returns the (caption, image) pairs of `thumbnails` in a grid. A caption that is too long loses its start."""
    columns = min(columns, len(thumbnails))
    row_count = math.ceil(len(thumbnails) / columns)
    content_width = max(THUMBNAIL_SIZE, *(image.width for _, image in thumbnails))
    cell_width = content_width + 2 * THUMBNAIL_MARGIN
    cell_height = max(image.height for _, image in thumbnails) + CAPTION_HEIGHT + 2 * THUMBNAIL_MARGIN
    sheet = Image.new("RGB", (columns * cell_width, row_count * cell_height), "white")
    sheet_draw = ImageDraw.Draw(sheet)
    max_caption_length = content_width // CAPTION_CHARACTER_WIDTH
    for index, (caption, image) in enumerate(thumbnails):
        row, column = divmod(index, columns)
        left = column * cell_width + THUMBNAIL_MARGIN
        top = row * cell_height
        text = escape_control_characters(caption)[-max_caption_length:]
        sheet_draw.text((left, top + 4), text, "black", load_font(text, CAPTION_FONT_SIZE))
        sheet.paste(image, (left, top + CAPTION_HEIGHT))
    return sheet
