"""The CVAT XML reader."""

import pytest

from tests.support.label_files import (
    DOG_BOX,
    PNG,
    assert_rejected,
    create_expected_dogs,
    parametrize_cases,
    read_objects,
    write_files,
)

SHAPES = {
    "rotated box": '<box label="dog" xtl="40" ytl="60" xbr="120" ybr="100" rotation="90"/>',
    "fractions": '<box label="dog" xtl=".375" ytl=".25" xbr=".625" ybr=".75"/>',
    "ellipse and tag": '<ellipse label="dog" cx="80" cy="80" rx="40" ry="20" rotation="90"/><tag label="day"/>',
    "polygon": '<polygon label="dog" points="60,40;100,50;70,120"/>',
    "mask": '<mask label="dog" rle="1" left="60" top="40" width="40" height="80"/>',
}


def format_image_document(shapes, attributes=""):
    return f'<annotations><image name="a.png" width="160" height="160" {attributes}>{shapes}</image></annotations>'


def format_track(frame_index, attributes="", scale=1):
    corners = (f'{name}="{value * scale}"' for name, value in zip(("xtl", "ytl", "xbr", "ybr"), DOG_BOX, strict=True))
    return f'<track label="dog" {attributes}><box frame="{frame_index}" outside="0" {" ".join(corners)}/></track>'


def format_task(task_id, side, subset="default"):
    size = f"<original_size><width>{side}</width><height>{side}</height></original_size>"
    return f"<task><id>{task_id}</id><name>clip{task_id}</name><subset>{subset}</subset>{size}</task>"


def format_project(tasks, tracks):
    metadata = f"<meta><project><tasks>{''.join(tasks)}</tasks></project></meta>"
    return f"<annotations>{metadata}{''.join(tracks)}</annotations>"


@parametrize_cases("shapes", SHAPES)
def test_cvat_reader_parses_shape(tmp_path, shapes):
    write_files(tmp_path, {"a.png": PNG, "x.xml": format_image_document(shapes)})
    assert read_objects(tmp_path) == create_expected_dogs(train="a.png")


def test_cvat_reader_takes_split_from_subset(tmp_path):
    document = format_image_document(SHAPES["polygon"], 'subset="Test"')
    write_files(tmp_path, {"images/Test/a.png": PNG, "annotations.xml": document})
    assert read_objects(tmp_path) == create_expected_dogs(test="images/Test/a.png")


@parametrize_cases("metadata, scale", {"no size": ("", 1), "task": (f"<meta>{format_task(1, 320)}</meta>", 2)})
def test_cvat_reader_converts_tracks_to_frames(tmp_path, metadata, scale):
    document = f"<annotations>{metadata}{format_track(7, scale=scale)}</annotations>"
    write_files(tmp_path, {"images/frame_000007.PNG": PNG, "annotations.xml": document})
    assert read_objects(tmp_path) == create_expected_dogs(train="images/frame_000007.PNG")


def test_cvat_reader_uses_frame_size_of_each_task(tmp_path):
    tracks = [format_track(0, 'task_id="1"', scale=2), format_track(9, 'task_id="2"')]
    document = format_project([format_task(1, 320), format_task(2, 160)], tracks)
    paths = ["images/default/frame_000000.PNG", "images/default/frame_000009.PNG"]
    write_files(tmp_path, dict.fromkeys(paths, PNG) | {"annotations.xml": document})
    assert read_objects(tmp_path) == create_expected_dogs(train=" ".join(paths))


@pytest.mark.parametrize("track_subset", ["", 'subset="Validation"'])
def test_cvat_reader_separates_equal_frame_numbers_by_subset(tmp_path, track_subset):
    tracks = [format_track(0, 'task_id="1"'), format_track(0, f'task_id="2" {track_subset}', scale=2)]
    document = format_project([format_task(1, 160, "Train"), format_task(2, 320, "Validation")], tracks)
    train_path, val_path = "images/Train/frame_000000.PNG", "images/Validation/frame_000000.PNG"
    write_files(tmp_path, {train_path: PNG, val_path: PNG, "annotations.xml": document})
    assert read_objects(tmp_path) == create_expected_dogs(train=train_path, val=val_path)


def test_cvat_reader_separates_equal_frame_numbers_by_task_directory(tmp_path):
    tracks = [format_track(0, 'task_id="1"'), format_track(0, 'task_id="2"', scale=2)]
    document = format_project([format_task(1, 160), format_task(2, 320)], tracks)
    paths = ["images/clip1/frame_000000.PNG", "images/clip2/frame_000000.PNG"]
    write_files(tmp_path, dict.fromkeys(paths, PNG) | {"annotations.xml": document})
    assert read_objects(tmp_path) == create_expected_dogs(train=" ".join(paths))


INVALID_FILES = {
    r"val/annotations\.xml is not well": {
        "train/annotations.xml": format_image_document(""),
        "val/annotations.xml": "<?xml",
    },
    "task_id='3'": {
        "x.xml": format_project([format_task(1, 160), format_task(2, 320)], [format_track(0, 'task_id="3"')])
    },
    "<mask> with no label": {"x.xml": format_image_document(SHAPES["mask"].replace("dog", ""))},
}


@pytest.mark.parametrize("pattern", INVALID_FILES)
def test_cvat_reader_rejects_invalid_labels(tmp_path, pattern):
    assert_rejected(tmp_path, {"a.png": PNG} | INVALID_FILES[pattern], pattern)
