"""Draws the stages of one prediction, as in figure 2 of the paper: grid, boxes, class map and final detections."""

import numpy as np
from jaxtyping import Float, Integer
from PIL import Image, ImageDraw

from yolo_jax.data.images import resize_on_host
from yolo_jax.detector import Detector, forward
from yolo_jax.inference.result import Result
from yolo_jax.ops.grid import compute_probabilities, decode, get_cell_corners, split_predictions
from yolo_jax.reports import drawing
from yolo_jax.reports.fonts import get_display_name, load_font

PANEL_SIZE = 560
GRID_COLOR = (255, 255, 255)
GRID_SHADOW_COLOR = (0, 0, 0)
BOX_COLOR = (255, 230, 0)
MAX_BOX_LINE_WIDTH = 6
CELL_FONT_SIZE = 11
MIN_LABELED_CELL_SIZE = 48  # In pixels. Class names do not fit in smaller cells.


def draw_prediction_stages(detector: Detector, image: Image.Image, result: Result) -> Image.Image:
    """Draws a four-panel figure of one prediction.

    Args:
      detector: runs once on the full image, without tiles, for the first three panels.
      image: the RGB input image.
      result: the image's final detections, for the fourth panel.

    Returns:
      The S x S grid, all S * S * B boxes, the most probable class of each cell, and `result`.
    """
    grid = detector.grid
    output = forward(detector, resize_on_host(image, detector.input_size, detector.preprocessing.resize))
    raw_confidence, class_probabilities = compute_probabilities(split_predictions(output, grid), grid)
    confidence = np.asarray(raw_confidence).clip(0, 1).reshape(-1, grid.boxes)  # Linear outputs are unbounded.
    cell_labels = np.asarray(class_probabilities).argmax(axis=-1).ravel()

    background = drawing.make_thumbnail(image, [], image.size, PANEL_SIZE)
    pixel_scale = np.array([background.size * 2])
    cell_corners = get_cell_corners(grid).reshape(-1, 2)
    cells = np.hstack([cell_corners, cell_corners + 1]) / grid.size * pixel_scale
    normalized_boxes = np.asarray(decode(output, grid)[0])
    boxes = normalized_boxes.clip(0, 1) * pixel_scale

    boxes_by_cell = normalized_boxes.reshape(-1, grid.boxes, 4)
    shares_boxes = grid.boxes > 1 and np.allclose(boxes_by_cell, boxes_by_cell[:, :1], atol=1e-3)
    boxes_caption = f"2. All {len(boxes):,} boxes; line width is confidence"
    if shares_boxes:
        boxes_caption = f"2. All {len(boxes):,} boxes ({grid.size**2:,} distinct); line width is confidence"
    annotations = drawing.create_annotations(result, detector.class_names)
    panels = [
        (f"1. The {grid.size} x {grid.size} grid on the input", _draw_grid(background, cells)),
        (boxes_caption, _draw_boxes(background, boxes, confidence.ravel())),
        (
            "3. Most probable class per cell; opacity is confidence",
            _draw_class_map(background, cells, cell_labels, confidence.max(axis=-1), detector.class_names),
        ),
        ("4. After the score threshold and NMS", drawing.make_thumbnail(image, annotations, image.size, PANEL_SIZE)),
    ]
    return drawing.make_contact_sheet(panels, columns=2)


def _draw_grid(background: Image.Image, cells: Float[np.ndarray, "cells 4"]) -> Image.Image:
    panel = background.copy()
    panel_draw = ImageDraw.Draw(panel)
    # The offset shadow keeps the lines visible on bright images.
    for offset, color in ((1, GRID_SHADOW_COLOR), (0, GRID_COLOR)):
        for cell in (cells + offset).tolist():
            panel_draw.rectangle(cell, outline=color)
    return panel


def _draw_boxes(
    background: Image.Image, boxes: Float[np.ndarray, "boxes 4"], confidence: Float[np.ndarray, " boxes"]
) -> Image.Image:
    panel = background.point(lambda value: round(0.7 * value))  # Dimmed, for contrast with the thin lines.
    panel_draw = ImageDraw.Draw(panel, "RGBA")
    # The paper's 98 boxes are all clearly visible; the hundreds of a finer grid would hide the image.
    min_opacity = min(0.5, 40 / len(boxes))
    for index in np.argsort(confidence):
        box_confidence = float(confidence[index])
        opacity = min_opacity + (1 - min_opacity) * box_confidence
        line_width = 1 + round((MAX_BOX_LINE_WIDTH - 1) * box_confidence * 2 * min_opacity)
        panel_draw.rectangle(boxes[index].tolist(), outline=(*BOX_COLOR, round(255 * opacity)), width=line_width)
    return panel


def _draw_class_map(
    background: Image.Image,
    cells: Float[np.ndarray, "cells 4"],
    labels: Integer[np.ndarray, " cells"],
    confidence: Float[np.ndarray, " cells"],
    class_names: tuple[str, ...],
) -> Image.Image:
    panel = background.copy()
    panel_draw = ImageDraw.Draw(panel, "RGBA")
    for cell, label, cell_confidence in zip(cells.tolist(), labels.tolist(), confidence.tolist(), strict=True):
        panel_draw.rectangle(cell, (*drawing.get_class_color(label), round(90 + 150 * cell_confidence)))
        left, top, right, bottom = cell
        if right - left >= MIN_LABELED_CELL_SIZE and bottom - top >= 2 * CELL_FONT_SIZE:
            name = get_display_name(class_names, label)[: int((right - left) / drawing.CAPTION_CHARACTER_WIDTH)]
            center = ((left + right) / 2, (top + bottom) / 2)
            font = load_font(name, CELL_FONT_SIZE)
            panel_draw.text(center, name, "white", font, anchor="mm", stroke_width=1, stroke_fill="black")
    return panel
