from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import yolo_jax as yj
from yolo_jax.reports import drawing, fonts, prediction_stages


def count_runs(mask):
    return int((np.diff(mask.astype(int), prepend=0) == 1).sum())


def test_draw_applies_line_width_and_hides_text():
    detections = yj.Detections(np.array([[10.0, 30, 50, 60]]), np.array([0.9]), np.array([0]), np.array([True]))
    image = yj.draw(np.zeros((70, 70, 3), np.uint8), detections, ["a"], line_width=5, labels=False, scores=False)
    assert np.asarray(image).any(axis=-1).sum() == 41 * 31 - 31 * 21


def test_display_name_falls_back_to_class_index(monkeypatch):
    math_font_file = Path(fonts._get_default_font_file()).with_name("STIXGeneral.ttf")
    monkeypatch.setattr(fonts, "_list_system_fonts", lambda: [str(math_font_file)])
    fonts._find_font_for_code_points.cache_clear()
    names = ["кот", "猫", "\N{MATHEMATICAL FRAKTUR CAPITAL A}"]
    assert [fonts.get_display_name(names, label) for label in range(3)] == [names[0], "class 1", names[2]]
    assert "STIX" in fonts.load_font(names[2], 12).path
    fonts._find_font_for_code_points.cache_clear()


def test_stages_show_paper_grid_and_all_boxes(monkeypatch):
    grid = yj.Grid()
    # The two predictors of each cell share a small centered box. One of them is confident, in cell (3, 3) only.
    output = np.zeros(grid.shape, np.float32)
    output[..., :10] = [0.5, 0.5, 0.25, 0.25, 0.0] * 2
    output[3, 3, 9] = 1.0
    detector = yj.Detector({}, yj.Network(), 448, [str(label) for label in range(grid.classes)])
    monkeypatch.setattr(prediction_stages, "forward", lambda *_: output)
    make_contact_sheet = mock.Mock(wraps=drawing.make_contact_sheet)
    monkeypatch.setattr(drawing, "make_contact_sheet", make_contact_sheet)
    empty = np.zeros(0)
    result = yj.Result(None, (560, 560), boxes=empty.reshape(0, 4), scores=empty, labels=np.int32(empty), names=empty)
    prediction_stages.draw_prediction_stages(detector, Image.new("RGB", (560, 560)), result)

    (grid_caption, grid_panel), (boxes_caption, boxes_panel), *_ = make_contact_sheet.call_args.args[0]
    assert "7 x 7" in grid_caption
    assert "98 boxes (49 distinct)" in boxes_caption
    assert len(boxes_caption) <= drawing.THUMBNAIL_SIZE // drawing.CAPTION_CHARACTER_WIDTH
    assert count_runs(np.asarray(grid_panel)[40, :, 0] > 100) == 7  # The last line lies outside the image.
    is_box_outline = np.asarray(boxes_panel)[..., 0] > 100
    for row in range(7):
        assert count_runs(is_box_outline[80 * row + 40]) == 2 * 7
    assert is_box_outline[280].sum() > is_box_outline[40].sum()
