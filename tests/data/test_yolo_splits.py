"""The splits that data.yaml, Darknet's .data file or image lists declare."""

from pathlib import PurePosixPath, PureWindowsPath

import pytest

from tests.support.label_files import (
    CLASS_LIST,
    PNG,
    YAML_NAMES,
    YOLO_ROW,
    assert_rejected,
    create_expected_dogs,
    create_yolo_pairs,
    parametrize_cases,
    read_objects,
    write_files,
)
from yolo_jax.data.formats.yolo_external import get_label_directory
from yolo_jax.data.formats.yolo_splits import get_relative_name
from yolo_jax.data.sources import read_dataset_index


def create_config(entries):
    return {"d.yaml": YAML_NAMES + entries}


DARKNET_FILES = create_yolo_pairs("obj/a", "obj/b") | {
    "t.txt": "data/obj/a.png",
    "v.txt": "data/obj/b.png",
    "o.names": "cat\ndog",
}
DARKNET_CONFIG = "train = data/t.txt\nvalid = data/v.txt\nnames = data/o.names"
DARKNET_OBJECTS = create_expected_dogs(train="obj/a.png", val="obj/b.png")
SPLIT_LISTS = create_yolo_pairs("obj/a", "obj/b") | CLASS_LIST | {"train.txt": "obj/a.png", "test.txt": "obj/b.png"}
DATASETS = {
    "path": (
        create_yolo_pairs("p/images/a", "q/images/a") | create_config("path: p\ntrain: images"),
        create_expected_dogs(train="p/images/a.png"),
    ),
    "path of another machine": (
        create_yolo_pairs("p/images/a") | create_config("path: C:\\x\\p\ntrain: images"),
        create_expected_dogs(train="p/images/a.png"),
    ),
    "list of directories": (
        create_yolo_pairs("x/images/a", "y/images/b", "z/images/c")
        | create_config("train: [x/images, y/images]\nval: z"),
        create_expected_dogs(train="x/images/a.png y/images/b.png", val="z/images/c.png"),
    ),
    "copy of the labels": (
        create_yolo_pairs("images/a") | {"old/a.txt": "0" + YOLO_ROW[1:]} | create_config("train: images"),
        create_expected_dogs(train="images/a.png"),
    ),
    "background image": (
        create_yolo_pairs("images/a") | {"images/b.png": PNG} | create_config("train: images"),
        create_expected_dogs(train="images/a.png") | {("train", "images/b.png"): []},
    ),
    "capitalized key, class named with_mask": (
        create_yolo_pairs("x/with_mask/a") | create_config("Train: x"),
        create_expected_dogs(train="x/with_mask/a.png"),
    ),
    "nc without names": (
        create_yolo_pairs("x/a", "y/b") | CLASS_LIST | {"d.yaml": "nc: 2\nval: x"},
        create_expected_dogs(val="x/a.png"),
    ),
    "CR line ends": (
        create_yolo_pairs("x/a", "y/b") | {"d.yaml": "train: x\rval: y\rnames:\r  0: cat\r  1: dog\r"},
        create_expected_dogs(train="x/a.png", val="y/b.png"),
    ),
    "ImageSets": (
        create_yolo_pairs("a") | {"ImageSets/Main/val.txt": "a"} | create_config(""),
        create_expected_dogs(val="a.png"),
    ),
    "Darknet": (DARKNET_FILES | {"o.data": DARKNET_CONFIG}, DARKNET_OBJECTS),
    "Darknet, CR line ends": (DARKNET_FILES | {"o.data": DARKNET_CONFIG.replace("\n", "\r")}, DARKNET_OBJECTS),
    "Darknet, image named like a list": (DARKNET_FILES | {"o.data": DARKNET_CONFIG, "v.png": PNG}, DARKNET_OBJECTS),
    "test.jpg in another directory": (
        SPLIT_LISTS | {"demo/test.jpg": PNG},
        create_expected_dogs(train="obj/a.png", test="obj/b.png"),
    ),
    "unlabeled images named like lists": (
        SPLIT_LISTS
        | {"README.txt": "Dogs"}
        | dict.fromkeys(["demo/test.png", "train.png", "classes.png", "README.png"], PNG),
        create_expected_dogs(train="obj/a.png", test="obj/b.png"),
    ),
    "labeled image named like a list": (
        SPLIT_LISTS | create_yolo_pairs("obj/test") | {"train.txt": "obj/test.png"},
        create_expected_dogs(train="obj/test.png", test="obj/b.png"),
    ),
    "background image named like a list": (
        create_yolo_pairs("a") | CLASS_LIST | {"test.png": PNG, "test.txt": ""},
        create_expected_dogs(train="a.png") | {("train", "test.png"): []},
    ),
}


@parametrize_cases("files, expected", DATASETS)
def test_yolo_reader_resolves_declared_splits(tmp_path, files, expected):
    assert read_objects(write_files(tmp_path, files)) == expected


INVALID_DATASETS = {
    "lists val/x/a.png, which": create_yolo_pairs("train/x/a") | {"val.txt": "val/x/a.png"} | create_config(""),
    "lists y/a.png, which is missing": create_yolo_pairs("x/a", "y/b") | CLASS_LIST | {"train.txt": "y/a.png"},
    "lists y for train, which is missing": create_yolo_pairs("x/a") | create_config("train: [x, y]"),
    "No image of val has a label": create_yolo_pairs("x/a") | {"y/b.png": PNG} | create_config("train: x\nval: y"),
    "each describe a dataset": create_yolo_pairs("x/a", "y/b")
    | dict.fromkeys(["x/data.yaml", "y/data.yaml"], YAML_NAMES + "train: ."),
}


@pytest.mark.parametrize("pattern", INVALID_DATASETS)
def test_yolo_reader_rejects_invalid_splits(tmp_path, pattern):
    assert_rejected(tmp_path, INVALID_DATASETS[pattern], pattern)


@pytest.mark.parametrize("path", ["../data/p", "..\\data\\p", "{root}/data/p", "~/data/p"])
def test_yolo_config_can_be_outside_dataset(tmp_path, monkeypatch, path):
    monkeypatch.setenv("HOME", str(tmp_path))
    config = f"{YAML_NAMES}path: {path.format(root=tmp_path)}\ntrain: images/train\nval: val.txt"
    files = create_yolo_pairs("data/p/images/train/a", "data/p/images/val/b", "data/q/images/train/c")
    write_files(tmp_path, files | {"data/p/val.txt": "./images/val/b.png", "configs/p.yaml": config})
    expected = create_expected_dogs(train="data/p/images/train/a.png", val="data/p/images/val/b.png")
    assert read_objects(tmp_path, "configs/p.yaml") == expected


def test_yolo_config_can_declare_external_directories_and_images(tmp_path):
    files = create_yolo_pairs("main/images/a", "extra/images/b", "pool/images/c")
    files["main/val.txt"] = f"{tmp_path}/pool/images/c.png"
    files["main/data.yaml"] = f"{YAML_NAMES}train: [images, ../extra/images]\nval: val.txt"
    expected = create_expected_dogs(train="main/images/a.png extra/images/b.png", val="pool/images/c.png")
    assert read_objects(write_files(tmp_path, files), "main") == expected


def test_yolo_reader_prefers_local_copy_to_declared_path(tmp_path):
    config = f"{YAML_NAMES}path: {tmp_path}/original\ntrain: images"
    write_files(tmp_path, create_yolo_pairs("original/images/a", "copy/images/b") | {"copy/data.yaml": config})
    assert read_objects(tmp_path, "copy") == create_expected_dogs(train="copy/images/b.png")


def test_yolo_reader_reports_every_unused_file(tmp_path):
    files = create_yolo_pairs("x/images/a", "y/images/b") | {"masks/a.png": PNG, "classes.txt": "c"}
    problems = read_dataset_index(str(write_files(tmp_path, files | create_config("train: x")))).problems
    reported_paths = {problem.file.removeprefix(f"{tmp_path}/") for problem in problems}
    assert reported_paths == {"y/images/b.png", "y/labels/b.txt", "masks/a.png", "classes.txt"}


@pytest.mark.parametrize(
    ("path_class", "image_directory", "expected"),
    [
        (PureWindowsPath, r"C:\p\images\train", r"C:\p\labels\train"),
        (PureWindowsPath, r"C:\images\p\Images\train", r"C:\images\p\labels\train"),
        (PurePosixPath, "/p/images/images_2024", "/p/labels/images_2024"),
        (PurePosixPath, "/p/train", "/p/train"),
    ],
)
def test_get_label_directory_replaces_last_images_component(path_class, image_directory, expected):
    assert get_label_directory(path_class(image_directory)) == path_class(expected)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (r"c:\work\data\images", "../data/images"),
        (r"C:\work\configs\a", "a"),
        (r"D:\data\images", "../../../D:/data/images"),
    ],
)
def test_get_relative_name_converts_windows_paths(path, expected):
    assert get_relative_name(PureWindowsPath(path), PureWindowsPath(r"C:\work\configs")) == PurePosixPath(expected)
