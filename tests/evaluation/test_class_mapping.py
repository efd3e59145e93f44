import logging
import shlex

import pytest

import yolo_jax as yj
from tests.support.factories import create_split
from yolo_jax.evaluation.class_mapping import align_classes, parse_class_map
from yolo_jax.ops.class_names import VOC_CLASSES


def get_aligned_names(data_names, class_map=None):
    split = create_split([((0, 0, 10, 10), label) for label in range(len(data_names))], names=data_names)
    aligned = align_classes(split, VOC_CLASSES, class_map)
    assert aligned.class_names[: len(VOC_CLASSES)] == VOC_CLASSES
    return [aligned.class_names[label] for label in aligned.samples[0].labels]


def test_align_classes_ignores_case_and_spacing():
    data_names = ("potted plant", "Dining_Table", "TV-Monitor", "forklift")
    assert get_aligned_names(data_names) == ["pottedplant", "diningtable", "tvmonitor", "forklift"]


def test_align_classes_applies_class_map():
    class_map = {"Motorcycle": "motor bike", "van": "car", "cat": "dog"}
    assert get_aligned_names(("motorcycle", "van", "car", "cat"), class_map) == ["motorbike", "car", "car", "dog"]


def test_align_classes_note_has_usable_option(caplog):
    caplog.set_level(logging.INFO, "yolo_jax")
    data_names = ("person", "motorcycle", "Air Plane", "bottles", "forklift")
    get_aligned_names(data_names)
    (value,) = shlex.split(caplog.messages[0].partition("--class-map=")[2])
    expected = ["person", "motorbike", "aeroplane", "bottle", "forklift"]
    assert get_aligned_names(data_names, parse_class_map(value)) == expected


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("", "no class in common.*--class-map=couch=sofa"),
        ("couch", "Write DATA_CLASS=MODEL_CLASS"),
        ("couch=sofa,couch=chair", "to both 'sofa' and 'chair'"),
        ("sofa=couch", "'sofa', which is not a class of the dataset. Its classes: couch"),
        ("couch=soffa", "not a class of the model. Did you mean sofa"),
    ],
)
def test_align_classes_rejects_invalid_class_map(option, message):
    with pytest.raises(yj.UserError, match=message):
        get_aligned_names(("couch",), parse_class_map(option))
