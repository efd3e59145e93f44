"""Writes tiny datasets from {path: content} mappings, and reads them back through the public interface.

Unless a test says otherwise, each image is `PNG` (160 x 160 pixels) and has the one object `DOG`.
"""

import json

import pytest

import yolo_jax as yj
from tests.support.factories import create_synthetic_splits, format_voc_xml, write_file

PNG = create_synthetic_splits(train=1)[0].samples[0].image.read()
DOG_BOX = [60, 40, 100, 120]
DOG = [("dog", DOG_BOX)]
VOC_XML = format_voc_xml(DOG)
YOLO_ROW = "1 0.5 0.5 0.25 0.5\n"
YAML_NAMES = "names: [cat, dog]\n"
CLASS_LIST = {"classes.txt": "cat\ndog\n"}
# As Roboflow writes them, with a category that only groups the others.
COCO_CATEGORIES = [
    {"id": 0, "name": "pets", "supercategory": "none"},
    {"id": 1, "name": "dog", "supercategory": "pets"},
]


def format_coco_json(*file_names, categories=COCO_CATEGORIES, **annotation_fields):
    images = [{"id": index, "file_name": name} for index, name in enumerate(file_names)]
    annotations = [
        {"image_id": image["id"], "category_id": 1, "bbox": [60, 40, 40, 80]} | annotation_fields for image in images
    ]
    return json.dumps({"images": images, "categories": categories, "annotations": annotations})


def insert_voc_element(element, xml=VOC_XML):
    """Returns `xml` with `element` as a child of <annotation>."""
    return xml.replace("<size>", f"{element}<size>")


def create_yolo_pairs(*stems):
    """Returns an image and a label file for each stem. The label is in labels/ if the image is in images/."""
    files = {}
    for stem in stems:
        files[f"{stem}.png"] = PNG
        files[f"{stem.replace('images', 'labels')}.txt"] = YOLO_ROW
    return files


def write_files(root, files):
    for name, content in files.items():
        write_file(root / name, content)
    return root


def read_objects(root, source=""):
    """Returns the (class name, box) pairs of the dataset at `root / source`, by split and image path under `root`."""
    dataset = yj.open_dataset(root / source)
    objects = {}
    for split in dataset.split_names:
        for sample in dataset.split(split).samples:
            class_names = [dataset.class_names[label] for label in sample.labels]
            key = (split, str(sample.image).removeprefix(f"{root}/"))
            objects[key] = list(zip(class_names, sample.boxes.round(2).tolist(), strict=True))
    return objects


def create_expected_dogs(**paths_by_split):
    """Returns the result of `read_objects` for images with `DOG`. Each value is a space-separated list of paths."""
    return {(split, path): DOG for split, paths in paths_by_split.items() for path in paths.split()}


def parametrize_cases(argument_names, cases):
    """Returns a `pytest.mark.parametrize` decorator, with the keys of `cases` as the test ids."""
    return pytest.mark.parametrize(argument_names, list(cases.values()), ids=list(cases))


def assert_rejected(root, files, pattern):
    write_files(root, files)
    with pytest.raises(yj.UserError, match=pattern):
        read_objects(root)
