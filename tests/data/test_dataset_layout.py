"""Pairing labels with images, and inferring splits from directory names."""

import unicodedata

import pytest

from tests.support.label_files import (
    PNG,
    VOC_XML,
    YAML_NAMES,
    YOLO_ROW,
    assert_rejected,
    create_expected_dogs,
    create_yolo_pairs,
    format_coco_json,
    insert_voc_element,
    parametrize_cases,
    read_objects,
    write_files,
)

CONFIG = {"d.yaml": YAML_NAMES}
DECOMPOSED_NAME = unicodedata.normalize("NFD", "é.png")
DATASETS = {
    "mask with the image's stem": (
        {"images/a.jpg": PNG, "ann/trimaps/a.png": PNG, "ann/a.xml": VOC_XML},
        create_expected_dogs(train="images/a.jpg"),
    ),
    "mask in labels, image in images": (
        create_yolo_pairs("images/a") | {"labels/a.png": PNG} | CONFIG,
        create_expected_dogs(train="images/a.png"),
    ),
    "mask in labels, image elsewhere": (
        {"data/a.jpg": PNG, "labels/a.png": PNG, "labels/a.txt": YOLO_ROW} | CONFIG,
        create_expected_dogs(train="data/a.jpg"),
    ),
    "class named mask": (create_yolo_pairs("images/mask/a") | CONFIG, create_expected_dogs(train="images/mask/a.png")),
    "recorded extension": (
        {"a.png": PNG, "a.jpg": PNG, "a.xml": insert_voc_element("<filename>a.png</filename>")},
        create_expected_dogs(train="a.png"),
    ),
    "recorded file name": (
        {"b.png": PNG, "a.xml": insert_voc_element("<filename>b.png</filename>").encode("utf-16")},
        create_expected_dogs(train="b.png"),
    ),
    "recorded directory": (
        {"raw/a.png": PNG, "marked/a.png": PNG, "xml/a.xml": insert_voc_element("<folder>raw</folder>")},
        create_expected_dogs(train="raw/a.png"),
    ),
    "same stem in several directories": (
        create_yolo_pairs("x/images/a", "y/images/a") | CONFIG,
        create_expected_dogs(train="x/images/a.png y/images/a.png"),
    ),
    "Unicode forms": ({DECOMPOSED_NAME: PNG, "é.xml": VOC_XML}, create_expected_dogs(train=DECOMPOSED_NAME)),
    "name that mentions a split": (
        create_yolo_pairs("crash_test/a") | CONFIG,
        create_expected_dogs(train="crash_test/a.png"),
    ),
    "qualified split names": (
        create_yolo_pairs("bees-train/a", "bees-val/b") | CONFIG,
        create_expected_dogs(train="bees-train/a.png", val="bees-val/b.png"),
    ),
    "numbered directories": (
        create_yolo_pairs("test_01/a", "day_02/b") | CONFIG,
        create_expected_dogs(train="test_01/a.png day_02/b.png"),
    ),
    "prediction runs": (create_yolo_pairs("a", "runs/detect/val/b") | CONFIG, create_expected_dogs(train="a.png")),
}


@parametrize_cases("files, expected", DATASETS)
def test_open_dataset_infers_layout(tmp_path, files, expected):
    assert read_objects(write_files(tmp_path, files)) == expected


# In each, an image with the right stem exists, but is a mask or belongs to other labels.
DATASETS_WITH_MISSING_IMAGE = {
    "a.xml": {"masks/a.png": PNG, "images/b.png": PNG, "ann/a.xml": insert_voc_element("<filename>a.jpg</filename>")},
    "val/a.txt": create_yolo_pairs("images/train/a", "images/val/b") | {"labels/val/a.txt": YOLO_ROW} | CONFIG,
    "val.json": {"train/a.png": PNG, "val/b.png": PNG, "val.json": format_coco_json("a.png", "b.png")},
    "test.json": {"train/a.png": PNG} | dict.fromkeys(["train.json", "test.json"], format_coco_json("a.png")),
    "s1/labels/a.txt": {"s1/labels/a.txt": YOLO_ROW, "s2/labels/a.txt": YOLO_ROW, "s2/rgb/a.png": PNG} | CONFIG,
}


@pytest.mark.parametrize("label_file", DATASETS_WITH_MISSING_IMAGE)
def test_open_dataset_does_not_substitute_missing_image(tmp_path, label_file):
    assert_rejected(tmp_path, DATASETS_WITH_MISSING_IMAGE[label_file], f"{label_file} labels an image a.")
