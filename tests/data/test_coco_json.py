"""The COCO JSON reader."""

import os
import tracemalloc

import pytest

import yolo_jax as yj
from tests.support.factories import write_file
from tests.support.label_files import (
    PNG,
    VOC_XML,
    assert_rejected,
    create_expected_dogs,
    format_coco_json,
    parametrize_cases,
    read_objects,
    write_files,
)
from yolo_jax import limits
from yolo_jax.data.sources import read_dataset_index

DOG_CATEGORY = {"id": 1, "name": "dog"}
DOCUMENTS = {
    "polygon": format_coco_json("a.png", bbox=None, image_id="0", segmentation=[[60, 40, 100, 50, 70, 120]]),
    "CVAT's rotation": format_coco_json("a.png", bbox=[40, 60, 80, 40], attributes={"rotation": 270}),
    "fractions": format_coco_json("a.png", bbox=[0.375, 0.25, 0.25, 0.5]),
    "UTF-16": format_coco_json("a.png").encode("utf-16"),
    "supercategory named like its class": format_coco_json("a.png").replace("pets", "dog"),
    "supercategory in another case": format_coco_json("a.png").replace("pets", "Pets", 1),
    "repeated category": format_coco_json("a.png", categories=[DOG_CATEGORY, DOG_CATEGORY | {"name": "Dog"}]),
    "long image list": format_coco_json("a.png").replace("]", " " * limits.MAX_HEADER_BYTES + "]", 1),
}


@parametrize_cases("document", DOCUMENTS)
def test_coco_reader_parses_document(tmp_path, document):
    assert read_objects(write_files(tmp_path, {"a.png": PNG, "a.json": document})) == create_expected_dogs(
        train="a.png"
    )
    assert yj.open_dataset(tmp_path).class_names == ("dog",)


def test_coco_reader_takes_splits_from_file_names(tmp_path):
    files = {"x_train.json": format_coco_json("a.png"), "val_y.json": format_coco_json("b.png")}
    write_files(tmp_path, files | {"train/a.png": PNG, "train/b.png": PNG})
    assert read_objects(tmp_path) == create_expected_dogs(train="train/a.png", val="train/b.png")


def test_coco_reader_keeps_ids_of_each_file(tmp_path):
    files = {"x/train.json": format_coco_json("a.png"), "x/a.png": PNG, "x/b.png": PNG, "y/c.png": PNG}
    files["x/val.json"] = format_coco_json("b.png", categories=[{"id": 18, "name": "Dog"}], category_id=18)
    document = format_coco_json("c.png", categories=[{"id": "7", "name": "DOG"}], category_id="7")
    write_files(tmp_path, files | {"y/val.json": document.replace('id": 0', 'id": 41')})
    samples = read_dataset_index(f"{tmp_path}/x+{tmp_path}/y").split("train+val").samples
    ids = [(sample.coco_id, sample.coco_category_ids) for sample in samples]
    assert ids == [(0, {"dog": 1}), (0, {"dog": 18}), (41, {"dog": "7"})]


def write_oversized_file(path, head):
    os.truncate(write_file(path, head), limits.MAX_INDEX_BYTES + 1)  # A sparse file.


@pytest.mark.parametrize("source", ["", "val.json"])
@pytest.mark.parametrize("head", ['{"images": [], "annotations": [', '{"annotations": ['])
def test_coco_reader_rejects_oversized_file_without_reading_it(tmp_path, head, source):
    write_files(tmp_path, {"a.png": PNG, "train.json": format_coco_json("a.png")})
    write_oversized_file(tmp_path / "val.json", head)
    tracemalloc.start()
    try:
        with pytest.raises(yj.UserError, match=r"val\.json: the size in bytes .* over the limit"):
            read_dataset_index(str(tmp_path / source))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < limits.MAX_INDEX_BYTES // 20


def test_unrelated_oversized_json_file_is_ignored(tmp_path):
    write_oversized_file(tmp_path / "embeddings.json", '{"info": {}, "vectors": [')
    assert read_objects(write_files(tmp_path, {"a.png": PNG, "a.xml": VOC_XML})) == create_expected_dogs(train="a.png")


INVALID_FILES = {
    "category_id 5": {"a.json": format_coco_json("a.png", category_id=5)},
    "image_id 5": {"a.json": format_coco_json("a.png", image_id=5)},
    "has no name": {"a.json": format_coco_json("a.png", categories=[{"id": 1, "name": None}])},
    "id 1 two names, 'dog' and 'cat'": {
        "a.json": format_coco_json("a.png", categories=[DOG_CATEGORY, {"id": "1", "name": "cat"}])
    },
    "every object iscrowd": {"a.json": format_coco_json("a.png", iscrowd=1)},
    "not valid JSON": {"a.json": format_coco_json("a.png")[:-3]},
    r"val/x\.json is not valid JSON": {"train/x.json": format_coco_json("a.png"), "val/x.json": ""},
    r"twice, in \S*a.json": {"a.json": format_coco_json("a.png"), "b.json": format_coco_json("a.png")},
}


@pytest.mark.parametrize("pattern", INVALID_FILES)
def test_coco_reader_rejects_invalid_labels(tmp_path, pattern):
    assert_rejected(tmp_path, {"a.png": PNG} | INVALID_FILES[pattern], pattern)
