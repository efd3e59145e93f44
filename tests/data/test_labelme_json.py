"""The LabelMe JSON reader."""

import base64
import json

from tests.support.label_files import (
    DOG,
    DOG_BOX,
    PNG,
    assert_rejected,
    parametrize_cases,
    read_objects,
    write_files,
)


def create_shape(shape_type, points, label="dog"):
    return {"label": label, "shape_type": shape_type, "points": points, "group_id": 1}


def format_document(*shapes, **fields):
    return json.dumps({"shapes": shapes, "imagePath": "a.png", "imageWidth": 160, "imageHeight": 160} | fields)


UPPER_POLYGON = [[60, 40], [70, 50], [61, 55]]
LOWER_POLYGON = [[100, 120], [90, 99], [80, 99]]
SHAPES = {
    "reversed rectangle": (
        [create_shape("rectangle", [DOG_BOX[2:], DOG_BOX[:2]]), create_shape("point", [[1, 1]])],
        DOG_BOX,
    ),
    "fractions": ([create_shape("rectangle", [[0.375, 0.25], [0.625, 0.75]])], DOG_BOX),
    "group": ([create_shape("polygon", UPPER_POLYGON), create_shape("polygon", LOWER_POLYGON)], DOG_BOX),
    "group with two spellings": (
        [create_shape("polygon", UPPER_POLYGON), create_shape("polygon", LOWER_POLYGON, "Dog ")],
        DOG_BOX,
    ),
    "circle": ([create_shape("circle", [[50, 50], [53, 54]])], [45, 45, 55, 55]),
}


@parametrize_cases("shapes, expected_box", SHAPES)
def test_labelme_reader_parses_shapes(tmp_path, shapes, expected_box):
    write_files(tmp_path, {"a.png": PNG, "a.json": format_document(*shapes)})
    assert read_objects(tmp_path) == {("train", "a.png"): [("dog", expected_box)]}


def test_labelme_reader_uses_embedded_image_if_file_is_missing(tmp_path):
    shape = create_shape("rectangle", [DOG_BOX[:2], DOG_BOX[2:]])
    write_files(tmp_path, {"a.json": format_document(shape, imageData=base64.b64encode(PNG).decode())})
    assert list(read_objects(tmp_path).values()) == [DOG]


def test_labelme_reader_rejects_truncated_file(tmp_path):
    files = {"a.png": PNG, "a.json": format_document(), "b.png": PNG, "b.json": '{"vers'}
    assert_rejected(tmp_path, files, r"b\.json is not valid JSON")
