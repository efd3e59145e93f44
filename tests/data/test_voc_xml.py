"""The VOC XML reader."""

import shutil

import pytest

import yolo_jax as yj
from tests.support.factories import format_voc_xml
from tests.support.label_files import (
    DOG,
    DOG_BOX,
    PNG,
    VOC_XML,
    assert_rejected,
    create_expected_dogs,
    insert_voc_element,
    parametrize_cases,
    read_objects,
    write_files,
)
from yolo_jax.data.sources import read_dataset_index

OBJECT = VOC_XML[VOC_XML.index("<object>") : VOC_XML.index("</annotation>")]
BNDBOX = OBJECT[OBJECT.index("<bndbox>") : OBJECT.index("</object>")]
CVAT_ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
CVAT_SOURCE = "<source><annotation>Unknown</annotation><image>Unknown</image></source>"
PART = "<part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"
POLYGON = "<polygon><pt><x>61</x><y>41</y></pt><pt><x>100</x><y>120</y></pt></polygon>"


def format_recorded_box(*corners):
    """Returns a label file whose <bndbox> has exactly these values."""
    elements = (f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
    return VOC_XML.replace(BNDBOX, f"<bndbox>{''.join(elements)}</bndbox>")


DOCUMENTS = {
    "CVAT's zero-based corners": insert_voc_element(CVAT_SOURCE, format_recorded_box(*DOG_BOX)),
    "CVAT's rotation": format_recorded_box(40, 60, 120, 100).replace("<bndbox>", CVAT_ROTATION + "<bndbox>"),
    "image downscaled after labeling": format_voc_xml([("dog", (120, 120, 200, 360))], (320, 480)),
    "image upscaled after labeling": format_voc_xml([("dog", (30, 20, 50, 60))], (80, 80)),
    "declared encoding": ('<?xml version="1.0" encoding="Shift_JIS"?><!-- 犬 -->' + VOC_XML).encode("sjis"),
    "part": VOC_XML.replace("<object>", "<object>" + PART),
    "parts in a wrapper": VOC_XML.replace("<object>", f"<object><parts>{PART}</parts>"),
    "polygon": VOC_XML.replace(BNDBOX, POLYGON),
    "objects wrapper": VOC_XML.replace(OBJECT, f"<objects>{OBJECT}</objects>"),
    "two wrappers": VOC_XML.replace(OBJECT, f"<outputs><Objects>{OBJECT}</Objects></outputs>"),
    "items": VOC_XML.replace(OBJECT, f"<outputs><object>{OBJECT.replace('object>', 'item>')}</object></outputs>"),
    "namespace": VOC_XML.replace("<annotation>", '<annotation xmlns="urn:voc">'),
    "deleted object": insert_voc_element(OBJECT.replace("dog</name>", "cat</name><deleted>1</deleted>")),
    "fractions": format_recorded_box(0.375, 0.25, 0.625, 0.75),
}


@parametrize_cases("document", DOCUMENTS)
def test_voc_reader_parses_document(tmp_path, document):
    assert read_objects(write_files(tmp_path, {"a.png": PNG, "a.xml": document})) == create_expected_dogs(train="a.png")


def test_voc_reader_reads_every_bndbox_of_object(tmp_path):
    document = VOC_XML.replace(BNDBOX, BNDBOX + BNDBOX.replace("61", "11"))
    objects = read_objects(write_files(tmp_path, {"a.png": PNG, "a.xml": document}))
    assert objects == {("train", "a.png"): [*DOG, ("dog", [10, 40, 100, 120])]}


@pytest.mark.parametrize(
    ("other_corners", "expected_box"),
    [((0.375, 0.25, 0.625, 0.75), [0, 0, 160, 160]), ((61, 41, 100, 120), [0, 0, 1, 1])],
)
def test_voc_reader_interprets_unit_box_like_other_files(tmp_path, other_corners, expected_box):
    files = {"a.xml": format_recorded_box(*other_corners), "b.xml": format_recorded_box(0, 0, 1, 1)}
    objects = read_objects(write_files(tmp_path, files | {"a.png": PNG, "b.png": PNG}))
    assert objects == {("train", "a.png"): DOG, ("train", "b.png"): [("dog", expected_box)]}


def test_voc_reader_detects_fractions_per_file(tmp_path):
    files = {"a.png": PNG, "a.xml": DOCUMENTS["fractions"], "b.png": PNG, "b.xml": VOC_XML}
    assert read_objects(write_files(tmp_path, files)) == create_expected_dogs(train="a.png b.png")


def test_voc_reader_ignores_recorded_size_that_boxes_contradict(tmp_path):
    files = {"train/a.png": PNG, "train/a.xml": format_voc_xml(DOG, (110, 110))}
    files |= {"val/b.png": PNG + b"0", "val/b.xml": format_voc_xml(DOG, (130, 130))}
    assert read_objects(write_files(tmp_path, files)) == create_expected_dogs(train="train/a.png", val="val/b.png")


def test_voc_reader_uses_per_class_split_lists(tmp_path):
    lists = {"ImageSets/Main/dog_val.txt": "a.png  1", "ImageSets/Main/cat_val.txt": "a.png -1"}
    assert read_objects(write_files(tmp_path, {"a.png": PNG, "a.xml": VOC_XML} | lists)) == create_expected_dogs(
        val="a.png"
    )


def test_voc_reader_takes_devkit_classes_from_objects(tmp_path):
    files = {"VOCdevkit/VOC2007/JPEGImages/a.png": PNG, "VOCdevkit/VOC2007/Annotations/a.xml": VOC_XML}
    assert yj.open_dataset(write_files(tmp_path, files)).class_names == ("dog",)


def test_voc_reader_merges_years_but_tests_on_2007_only(voc_sample, tmp_path):
    for year in ("VOC2007", "VOC2012"):
        shutil.copytree(voc_sample / "VOCdevkit/VOC2007", tmp_path / year)
    dataset = read_dataset_index(str(tmp_path))
    assert (len(dataset.split("trainval")), len(dataset.split("test")), len(dataset.class_names)) == (192, 64, 20)
    assert all("VOC2007" in str(sample.image) for sample in dataset.splits["test"])


INVALID_FILES = {
    "not well-formed": {"a.xml": VOC_XML[:-9]},
    "DOCTYPE": {"a.xml": '<!DOCTYPE a [<!ENTITY e "e">]>' + VOC_XML},
    "object 1 has no <bndbox>": {
        "a.xml": VOC_XML.replace(OBJECT, "<objects><object><name>a</name></object></objects>")
    },
    "object 1 has no <name>": {"a.xml": VOC_XML.replace("dog", "")},
    r"b\.xml labels an image b\.\*, which is missing": {"a.xml": VOC_XML, "b.xml": VOC_XML},
    "lists b, which has no label": {"a.xml": VOC_XML, "ImageSets/Main/train.txt": "a\nb"},
    r"twice, in \S*b.xml": dict.fromkeys(("b.xml", "c.xml"), insert_voc_element("<filename>a.png</filename>")),
}


@pytest.mark.parametrize("pattern", INVALID_FILES)
def test_voc_reader_rejects_invalid_labels(tmp_path, pattern):
    assert_rejected(tmp_path, {"a.png": PNG} | INVALID_FILES[pattern], pattern)
