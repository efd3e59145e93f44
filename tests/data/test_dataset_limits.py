"""Limits on the size of a dataset's files, and robustness to corrupt ones."""

import json
import struct
import zlib

from tests.support import fuzzing
from tests.support.factories import format_voc_xml
from tests.support.label_files import CLASS_LIST, DOG, PNG, VOC_XML, YOLO_ROW, assert_rejected, parametrize_cases
from yolo_jax import limits


def create_png_header(side):
    """Returns `PNG` with a header that declares `side` x `side` pixels."""
    header = b"IHDR" + struct.pack(">2I", side, side) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def format_coco_document(object_count=1, class_count=1):
    return json.dumps({
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": index, "name": str(index)} for index in range(class_count)],
        "annotations": [{"image_id": 1, "category_id": 0, "bbox": [1, 1, 5, 5]}] * object_count,
    })  # fmt: skip


OVERSIZED_DATASETS = {
    "pixels": lambda: {"a.xml": VOC_XML, "a.png": create_png_header(16_000)},
    "far more pixels": lambda: {"a.xml": VOC_XML, "a.png": create_png_header(1 << 30)},
    "bytes of XML": lambda: {"a.xml": VOC_XML + " " * limits.MAX_LABEL_BYTES},
    "bytes of text": lambda: {"a.txt": " " * (limits.MAX_LABEL_BYTES + 1)} | CLASS_LIST,
    "nested XML": lambda: {"a.xml": "<annotation>" + "<a>" * 99_999 + "</a>" * 99_999 + "</annotation>"},
    "nested YAML": lambda: {"a.txt": YOLO_ROW, "data.yaml": "names: " + "[" * 99 + "]" * 99},
    "nested JSON": lambda: {"a.json": '{"images": [], "annotations": ' + "[" * 99_999},
    "nested directories": lambda: {"a/" * 40 + "a.xml": VOC_XML},
    "objects in XML": lambda: {"a.xml": format_voc_xml(DOG * (limits.MAX_OBJECTS_PER_IMAGE + 1))},
    "objects in text": lambda: {"a.txt": YOLO_ROW * 100_000} | CLASS_LIST,
    "objects in JSON": lambda: {"a.json": format_coco_document(object_count=limits.MAX_OBJECTS_PER_IMAGE + 1)},
    "classes in text": lambda: {"a.txt": YOLO_ROW, "classes.txt": "\n".join(map(str, range(200_000)))},
    "classes in YAML": lambda: {"a.txt": YOLO_ROW, "data.yaml": f"names: {list(range(200_000))}"},
    "classes in JSON": lambda: {"a.json": format_coco_document(class_count=limits.MAX_CLASSES + 1)},
}


@parametrize_cases("create_files", OVERSIZED_DATASETS)
def test_open_dataset_rejects_input_over_limit(tmp_path, create_files):
    assert_rejected(tmp_path, {"a.png": PNG} | create_files(), "the limit")


def test_corrupt_datasets_are_read_or_raise_user_error():
    corpus = fuzzing.create_dataset_corpus()
    assert {fuzzing.run_case(fuzzing.read_mutated_dataset, corpus, seed) for seed in range(300)} == {"read", "rejected"}
