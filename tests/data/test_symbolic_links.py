"""Symbolic links in a dataset, including the broken ones that DVC and git-annex leave for unfetched files."""

import pytest

import yolo_jax as yj
from tests.support.label_files import (
    PNG,
    VOC_XML,
    YAML_NAMES,
    assert_rejected,
    create_expected_dogs,
    create_yolo_pairs,
    format_coco_json,
    parametrize_cases,
    read_objects,
    write_files,
)
from yolo_jax.data.sources import read_classification_index, read_image_index

YOLO_DATASET = create_yolo_pairs("images/a") | {"d.yaml": YAML_NAMES + "train: images"}
VOC_DATASET = {"a.png": PNG, "a.xml": VOC_XML}


def write_broken_link(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to("absent")


FATAL_LINKS = {
    "VOC label": (VOC_DATASET | {"b.png": PNG}, "b.xml"),
    "labeled image": (VOC_DATASET | {"b.xml": VOC_XML}, "b.png"),
    "YOLO label": (YOLO_DATASET | {"images/b.png": PNG}, "labels/b.txt"),
    "YOLO label directory": (YOLO_DATASET | {"images/day2/b.png": PNG}, "labels/day2"),
    "background image": (YOLO_DATASET, "images/b.png"),
    "class list": (create_yolo_pairs("a"), "classes.txt"),
    "COCO split": ({"a.png": PNG, "train.json": format_coco_json("a.png")}, "val.json"),
    "only label file": ({"a.png": PNG}, "annotations.json"),
    "only entry": ({}, "data"),
}


@parametrize_cases("files, link_name", FATAL_LINKS)
def test_open_dataset_rejects_broken_link_to_needed_file(tmp_path, files, link_name):
    write_broken_link(tmp_path / link_name)
    assert_rejected(tmp_path, files, f"{link_name} is a link to absent, which does not exist")


@pytest.mark.parametrize("link_name", ["b.png", "test", "model.pt"])
def test_open_dataset_reports_other_broken_links(tmp_path, caplog, link_name):
    write_broken_link(tmp_path / link_name)
    assert read_objects(write_files(tmp_path, VOC_DATASET)) == create_expected_dogs(train="a.png")
    assert f"1 x link whose target does not exist (first: {tmp_path / link_name}" in caplog.text


def test_open_dataset_rejects_broken_link_in_external_directory(tmp_path):
    files = create_yolo_pairs("data/images/a") | {"data/images/b.png": PNG}
    write_files(tmp_path, files | {"config/d.yaml": YAML_NAMES + "train: ../data/images"})
    write_broken_link(tmp_path / "data/labels/b.txt")
    with pytest.raises(yj.UserError, match=r"b\.txt is a link"):
        yj.open_dataset(tmp_path / "config")


@pytest.mark.parametrize("read_index", [read_classification_index, read_image_index])
def test_image_datasets_report_broken_links(tmp_path, read_index):
    write_files(tmp_path, {"cat/a.png": PNG, "dog/b.png": PNG})
    write_broken_link(tmp_path / "bird")
    assert [problem.file for problem in read_index(str(tmp_path)).problems] == [str(tmp_path / "bird")]


def test_open_dataset_follows_links_but_not_cycles(tmp_path):
    write_files(tmp_path / "store", VOC_DATASET)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/val").symlink_to("../store")
    (tmp_path / "store/parent").symlink_to("../data")
    (tmp_path / "store/loop").symlink_to("loop")
    assert read_objects(tmp_path, "data") == create_expected_dogs(val="data/val/a.png")
