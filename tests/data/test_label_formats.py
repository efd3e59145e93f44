"""Behavior that all label formats share."""

import re

import numpy as np
import pytest

import yolo_jax as yj
from tests.support import factories
from tests.support.factories import create_detection_table, create_synthetic_splits, format_voc_xml, write_file
from tests.support.label_files import (
    CLASS_LIST,
    DOG,
    DOG_BOX,
    PNG,
    VOC_XML,
    YAML_NAMES,
    YOLO_ROW,
    assert_rejected,
    create_expected_dogs,
    create_yolo_pairs,
    format_coco_json,
    parametrize_cases,
    read_objects,
    write_files,
)
from yolo_jax.data.audit import audit_split
from yolo_jax.data.sources import read_dataset_index
from yolo_jax.evaluation.report import evaluate_detections

WRITERS = {
    "labelme": factories.write_labelme,
    "cvat": factories.write_cvat,
    "voc": factories.write_voc,
    "yolo": factories.write_yolo,
    "coco": factories.write_coco,
}
SPLITS = create_synthetic_splits(train=3, val=2)
TEXT_VARIANTS = {
    "BOM": lambda text: "\ufeff" + text,
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "tabs": lambda text: re.sub(r"(?<=\d) (?=\d)", "\t", text),
    "commas": lambda text: re.sub(r"(?<=\d) (?=\d)", ",", text),
    "decimal pixels": lambda text: re.sub(r"(?<=>)(\d+)(?=<)|^(\d)(?= )", r"\g<0>.0", text, flags=re.M),
    "uppercase class name": lambda text: text.replace("disc", "DISC", 1),
    "space in class name": lambda text: text.replace("disc", "di sc", 1),
}


def read_splits(path):
    dataset = yj.open_dataset(path)
    return [dataset.split(name) for name in dataset.split_names]


def get_objects_by_name(splits):
    objects = {}
    for split in splits:
        for sample in split.samples:
            class_names = [split.class_names[label].lower().replace(" ", "") for label in sample.labels]
            boxes = sample.boxes.round(3).tolist()
            objects[split.name, sample.name.lower()] = list(zip(class_names, boxes, strict=True))
    return objects


def test_all_formats_give_same_boxes_and_map_on_bccd(shared, tmp_path):
    original = yj.open_dataset(shared / "data/bccd").split("test")
    generator = np.random.default_rng(0)
    rows = []
    for index, sample in enumerate(original.samples):
        for label, box in zip(sample.labels, sample.boxes, strict=True):
            rows.append((index, label, generator.random(), box + generator.normal(0, 12, 4)))
    detections = create_detection_table(*rows)
    expected_map = evaluate_detections(detections, original).map
    assert 0.2 < expected_map < 0.9
    for name, write_dataset in WRITERS.items():
        (converted,) = read_splits(write_dataset(tmp_path / name, [original]))
        assert get_objects_by_name([converted]) == get_objects_by_name([original])
        assert evaluate_detections(detections, converted).map == pytest.approx(expected_map)


@parametrize_cases("transform_text", TEXT_VARIANTS)
@parametrize_cases("write_dataset", WRITERS)
def test_readers_accept_text_variants(tmp_path, write_dataset, transform_text):
    for path in list(write_dataset(tmp_path, SPLITS).rglob("*.*")):
        if path.suffix != ".png":
            write_file(path, transform_text(path.read_text()))
    splits = read_splits(tmp_path)
    assert get_objects_by_name(splits) == get_objects_by_name(SPLITS)
    assert len(splits[0].class_names) <= len(SPLITS[0].class_names)


@parametrize_cases("write_dataset", WRITERS)
def test_readers_accept_uppercase_file_names(tmp_path, write_dataset):
    for path in list(write_dataset(tmp_path, SPLITS).rglob("*.*")):
        path.rename(path.with_name(path.name.upper()))
    assert get_objects_by_name(read_splits(tmp_path)) == get_objects_by_name(SPLITS)


TOOL_EXPORTS = {
    "LabelImg XML": ("train", {"a.png": PNG, "a.xml": VOC_XML}),
    "LabelImg YOLO": ("train", create_yolo_pairs("a") | CLASS_LIST),
    "CVAT YOLO": (
        "train",
        create_yolo_pairs("obj_train_data/a") | {"obj.names": "cat\ndog", "train.txt": "data/obj_train_data/a.png"},
    ),
    "CVAT VOC": (
        "train",
        {"JPEGImages/a.png": PNG, "Annotations/a.xml": VOC_XML, "ImageSets/Main/default.txt": "a", "labelmap.txt": "#"},
    ),
    "Label Studio YOLO": ("train", create_yolo_pairs("images/a") | CLASS_LIST | {"notes.json": '{"categories": []}'}),
    "Label Studio COCO": ("train", {"images/a.png": PNG, "result.json": format_coco_json("images\\a.png")}),
    "Roboflow YOLO polygons": (
        "val",
        {
            "valid/images/a.png": PNG,
            "valid/labels/a.txt": "1 0.375 0.25 0.625 0.3 0.4 0.75",
            "data.yaml": "train: ../train/images\nval: ../valid/images\nnames:\n  0: no\n  1: dog\n",
            "README.roboflow.txt": "Exported",
        },
    ),
    "Roboflow COCO": ("val", {"valid/a.png": PNG, "valid/_annotations.coco.json": format_coco_json("a.png")}),
    "macOS metadata": ("train", {"a.png": PNG, "a.xml": VOC_XML, "._a.xml": b"\0\xff", "__MACOSX/a.xml": b"\xff"}),
}


@parametrize_cases("split_name, files", TOOL_EXPORTS)
def test_open_dataset_reads_tool_export(tmp_path, split_name, files):
    splits = read_splits(write_files(tmp_path, files))
    assert get_objects_by_name(splits) == {(split_name, "a"): DOG}
    assert "pets" not in splits[0].class_names  # "pets" is the supercategory in `format_coco_json`.


CREATE_ML_JSON = '[{"image": "a.png", "annotations": [{"label": "dog", "coordinates": {}}]}]'
INVALID_DATASETS = {
    "more than one format": create_yolo_pairs("a") | CLASS_LIST | {"a.xml": VOC_XML},
    r"It contains: 1 \.png": {"a.png": PNG},
    "CreateML": {"a.png": PNG, "a.json": CREATE_ML_JSON},
    "corrupt image": {"a.png": PNG[:200], "a.xml": VOC_XML},
}


@pytest.mark.parametrize("pattern", INVALID_DATASETS)
def test_open_dataset_rejects_invalid_dataset(tmp_path, pattern):
    assert_rejected(tmp_path, INVALID_DATASETS[pattern], pattern)


def test_label_file_as_source_selects_format(tmp_path):
    write_files(tmp_path, CLASS_LIST | {"a.png": PNG, "a.txt": "0 .5 .5 .5 .5", "a.xml": VOC_XML})
    assert read_objects(tmp_path, "a.xml") == create_expected_dogs(train="a.png")
    assert read_objects(tmp_path, "classes.txt") == {("train", "a.png"): [("cat", [40, 40, 120, 120])]}


def test_data_yaml_selects_yolo_format_when_voc_xml_is_also_present(tmp_path):
    write_files(tmp_path, create_yolo_pairs("a") | {"a.xml": format_voc_xml([]), "d.yaml": YAML_NAMES + "train: ."})
    assert read_objects(tmp_path) == create_expected_dogs(train="a.png")


def test_empty_label_file_is_background_and_unlabeled_image_is_reported(tmp_path):
    write_files(tmp_path, create_yolo_pairs("a") | CLASS_LIST | {"b.png": PNG, "b.txt": "", "c.png": PNG})
    dataset = read_dataset_index(str(tmp_path))
    assert [len(sample.labels) for sample in dataset.splits["train"]] == [1, 0]
    assert [(problem.file, problem.fatal) for problem in dataset.problems] == [(f"{tmp_path}/c.png", False)]


def test_audit_reports_each_box_repair_when_recorded_image_size_is_zero(tmp_path):
    boxes = [(100, 10, 300, 50), (200, 200, 220, 220), (10, 10, 20, 20), (10, 10, 20, 20)]
    write_files(tmp_path, {"a.png": PNG, "a.xml": format_voc_xml([("dog", box) for box in boxes], size=(0, 0))})
    split, problems = audit_split(read_dataset_index(str(tmp_path)).split("train"))
    assert split.samples[0].boxes.tolist() == [[100, 10, 160, 50], [10, 10, 20, 20]]
    actions = [problem.kind.split(": ")[1] for problem in problems]
    assert sorted(actions) == ["clipped", "dropped", "merged into one object"]


def test_class_name_whitespace_is_collapsed(tmp_path):
    write_files(tmp_path, {"a.png": PNG, "a.xml": format_voc_xml([("a\xa0big\n dog", DOG_BOX)])})
    assert yj.open_dataset(tmp_path).class_names == ("a big dog",)


def test_class_names_differing_in_spacing_are_one_class_in_alphabetical_order(tmp_path, caplog):
    names = ["potted plant", "PottedPlant", "potted_plant", "ab", "a z"]
    objects = [(name, (index, 0, 50, 50)) for index, name in enumerate(names)]
    dataset = yj.open_dataset(write_files(tmp_path, {"a.png": PNG, "a.xml": format_voc_xml(objects)}))
    assert dataset.class_names == ("a z", "ab", "potted plant")
    assert "2 x class name with two spellings" in caplog.text


def test_merged_datasets_match_classes_by_name(tmp_path):
    for directory, class_list in {"x": "cat\ndog", "y": "bird\nDog", "z": "DOG\ndog"}.items():
        write_files(tmp_path / directory, create_yolo_pairs(directory) | {"classes.txt": class_list})
    dataset = read_dataset_index("+".join(str(tmp_path / directory) for directory in "xyz"))
    assert dataset.class_names == ("cat", "dog", "bird", "DOG")
    assert [sample.labels.tolist() for sample in dataset.splits["train"]] == [[1], [1], [1]]


def test_merged_train_split_includes_dataset_with_only_trainval(tmp_path):
    files = create_yolo_pairs("x/train/a", "y/trainval/b") | {"x/d.yaml": YAML_NAMES, "y/d.yaml": YAML_NAMES}
    write_files(tmp_path, files)
    assert len(yj.open_dataset(f"{tmp_path}/x+{tmp_path}/y").split("train")) == 2


def test_class_lists_of_splits_are_matched_by_name(tmp_path):
    files = {"train/a.png": PNG, "train/a.txt": YOLO_ROW, "train/classes.txt": "cat\ndog"}
    files |= {"val/a.png": PNG, "val/a.txt": "0" + YOLO_ROW[1:], "val/classes.txt": "Dog\ncat"}
    assert read_objects(write_files(tmp_path, files)) == create_expected_dogs(train="train/a.png", val="val/a.png")
