"""Mutation fuzzing of the dataset readers and the model loader, which must succeed or raise `UserError`."""

import io
import json
import random
import re
import struct
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
from PIL import ExifTags, Image

import yolo_jax as yj
from tests.support.factories import create_tiny_detector, write_file
from yolo_jax.data.audit import audit_split, compute_fingerprint, report_problems
from yolo_jax.data.sources import read_dataset_index
from yolo_jax.evaluation.coco import build_coco_results
from yolo_jax.evaluation.matching import DetectionTable
from yolo_jax.weights.darknet import LAYOUTS

EDGE_CASE_VALUES = [
    None, True, -1, 0, 1, 7, 0.5, 4096, 10**9, 10**30, 1e308, float("nan"), float("inf"), "", ".", "..", "/", "a", "7",
    "\0", "\ud800", "²", "BF16", "F8_E4M3", "I64", "C64", "BOOL", "conv", "local", "resnet18", "dinov2_small", "trunk",
    [], [[]], [1], [0, 0], ["a"], {}, {"a": 1},
]  # fmt: skip
EDGE_CASE_TOKENS = [
    *(json.dumps(value).encode() for value in EDGE_CASE_VALUES), b"9" * 5000, b"[" * 5000, b"<a>" * 5000, b"*a",
    b"&a ", b"!!python/object/apply:os.abort []", b"&e;", b"&#0;", b"\xff\xfe", b"\0", b"\n", b",", b";", b"/", b".",
    b"\\", b"", "²".encode(), "٣".encode(),
]  # fmt: skip


def run_case(read_mutated_input, corpus, seed):
    """Runs one case, and returns "read" or "rejected". Any exception but `UserError` propagates."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            read_mutated_input(Path(directory), corpus, random.Random(seed))
        except yj.UserError:
            return "rejected"
    return "read"


def mutate_bytes(data, generator):
    """Replaces one token of `data`, or truncates it, or deletes, repeats or overwrites a few bytes."""
    start = generator.randrange(len(data) + 1)
    end = start + generator.randrange(40)
    tokens = list(re.finditer(rb"[\w.-]+", data))
    if tokens and generator.random() < 0.6:
        start, end = generator.choice(tokens).span()
        return data[:start] + generator.choice([*EDGE_CASE_TOKENS, generator.choice(tokens)[0]]) + data[end:]
    return generator.choice([
        data[:start],
        data[:start] + data[end:],
        data[:end] + data[start:],
        data[:start] + generator.randbytes(2) + data[start + 2 :],
    ])  # fmt: skip


def mutate_json(value, generator):
    """Replaces or deletes one value, at any depth."""
    if not isinstance(value, dict | list) or not value or generator.random() < 0.1:
        return generator.choice(EDGE_CASE_VALUES)
    mutated = value.copy()
    key = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
    mutated[key] = mutate_json(mutated[key], generator)
    if generator.random() < 0.1:
        del mutated[key]
    return mutated


def _encode_rotated_image(image_format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    buffer = io.BytesIO()
    Image.radial_gradient("L").resize((40, 30)).convert("RGB").save(buffer, image_format, exif=exif)
    return buffer.getvalue()


def create_dataset_corpus():
    """Returns one valid dataset, as {path: content}, for each format and layout."""
    jpeg, png = _encode_rotated_image("JPEG"), _encode_rotated_image("PNG")
    xml = (
        b'<?xml version="1.0" encoding="utf-8"?><annotation><filename>a.jpg</filename><size><width>40</width>'
        b"<height>30</height></size><object><name>dog</name><difficult>0</difficult><bndbox><xmin>2</xmin>"
        b"<ymin>3</ymin><xmax>20</xmax><ymax>25</ymax></bndbox></object><object><name>cat</name><polygon><x1>1</x1>"
        b"<y1>2</y1><x2>9</x2><y2>8</y2></polygon></object></annotation>"
    )
    voc = {"JPEGImages/a.jpg": jpeg, "Annotations/a.xml": xml, "ImageSets/Main/train.txt": b"a\n"}
    yolo = {"images/train/a.jpg": jpeg, "labels/train/a.txt": b"0 0.5 0.5 0.2 0.3\n1 0.1 0.1 0.4 0.1 0.3 0.6\n"}
    yolo |= {"images/val/a.png": png, "labels/val/a.txt": b"1 0.5 0.5 0.2 0.3 0.9\n", "val.txt": b"images/val/a.png\n"}
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 30, "height": 40}, {"id": 2, "file_name": "x/b.png"}],
        "categories": [{"id": 3, "name": "dog", "supercategory": "pets"}, {"id": 0, "name": "pets"}],
        "annotations": [
            {"image_id": 1, "category_id": 3, "bbox": [1, 2, 10, 12], "iscrowd": 0},
            {"image_id": 2, "category_id": 3, "segmentation": [[1, 1, 9, 2, 5, 8]]},
        ],
    }
    shapes = [
        {"label": "dog", "points": [[1, 2], [9, 8]], "shape_type": shape_type, "group_id": 1}
        for shape_type in ("circle", "polygon")
    ]
    labelme = {"shapes": shapes, "imagePath": "a.jpg", "imageData": "AAAA", "imageWidth": 30, "imageHeight": 40}
    cvat = (
        b'<annotations><meta><task><labels><label><name>dog</name></label></labels></task></meta><image name="a.jpg" '
        b'width="30" height="40" subset="train"><box label="dog" xtl="1" ytl="2" xbr="9" ybr="8" rotation="20"/>'
        b'<polygon label="dog" points="1,2;9,8;3,3"/></image></annotations>'
    )
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, data in voc.items():
            member = tarfile.TarInfo(name)
            member.size, member.pax_headers = len(data), {"size": str(len(data)), "path": name}
            tar.addfile(member, io.BytesIO(data))
    return [
        voc,
        yolo | {"data.yaml": b"path: /x\ntrain: [images/train]\nval: val.txt\nnames:\n  0: dog\n  1: cat\n"},
        {"a.jpg": jpeg, "a.json": json.dumps(labelme).encode()},
        {"images/a.jpg": jpeg, "annotations.xml": cvat},
        yolo | {"obj.data": b"train = val.txt\nnames = obj.names\n", "obj.names": b"dog\ncat\n"},
        yolo | {"classes.txt": b"dog\ncat\n"},
        {"a.jpg": jpeg, "x/b.png": png, "train.json": json.dumps(coco).encode()},
        {"voc.tar": archive.getvalue()},
    ]


def read_mutated_dataset(directory, corpus, generator):
    """Mutates one file of a dataset from `corpus`, then reads and audits the dataset."""
    files = dict(generator.choice(corpus))
    weights = [1 if name.endswith((".jpg", ".png")) else 4 for name in files]
    (mutated_name,) = generator.choices(list(files), weights)
    if mutated_name.endswith(".json") and generator.random() < 0.7:
        files[mutated_name] = json.dumps(mutate_json(json.loads(files[mutated_name]), generator)).encode()
    else:
        for _ in range(generator.randint(1, 3)):
            files[mutated_name] = mutate_bytes(files[mutated_name], generator)
    for name, content in files.items():
        write_file(directory / name, content)

    dataset = read_dataset_index(str(directory))
    report_problems([problem for problem in dataset.problems if problem.fatal])
    no_detections = DetectionTable(np.zeros(0, int), np.zeros(0, int), np.zeros(0), np.zeros((0, 4)))
    for split_name in dataset.splits:
        split, problems = audit_split(dataset.split(split_name))
        report_problems([problem for problem in problems if problem.fatal])
        compute_fingerprint([split])
        json.dumps(build_coco_results(no_detections, split))
        for sample in split.samples:
            boxes = sample.get_normalized_boxes()
            assert ((boxes >= 0) & (boxes <= 1)).all()
            assert set(sample.labels) <= set(range(len(split.class_names)))


def create_model_corpus():
    """Returns the bytes of a valid model file."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.safetensors")
        yj.save(create_tiny_detector(width=0.1), path)
        return path.read_bytes()


def load_mutated_model(directory, model_bytes, generator):
    """Mutates a model file, or writes a random Darknet file, then loads it and traces `predict`."""
    path = directory / generator.choice(["a.safetensors", "a.weights"])
    header_end = 8 + struct.unpack("<Q", model_bytes[:8])[0]
    array_bytes = model_bytes[header_end:]
    mutation = generator.choices(["darknet", "bytes", "header", "description"], [1, 2, 2, 5])[0]
    if mutation == "darknet":
        _write_random_darknet_file(path, generator)
    elif mutation == "bytes":
        path.write_bytes(mutate_bytes(model_bytes[:header_end], generator) + array_bytes)
    else:
        header = json.loads(model_bytes[8:header_end])
        if mutation == "header":
            header = mutate_json(header, generator)
        else:
            # Format 1 has no checksum, so the mutated description reaches the network's constructor.
            description = json.loads(header["__metadata__"]["yolo_jax"]) | {"format_version": 1}
            del description["checksum"]
            header["__metadata__"]["yolo_jax"] = json.dumps(mutate_json(description, generator))
        header_bytes = json.dumps(header).encode()
        path.write_bytes(struct.pack("<Q", len(header_bytes)) + header_bytes + array_bytes)
    jax.eval_shape(yj.predict, yj.load(path), np.zeros((8, 8, 3), np.uint8))


def _write_random_darknet_file(path, generator):
    """Writes a sparse file with a random header, whose size may be within a few bytes of a known network's."""
    version = [generator.choice([0, 1, 2, -1, 1001, 2**31 - 1]) for _ in range(3)]
    with path.open("wb") as file:
        file.write(struct.pack("<3i", *version) + generator.randbytes(4000))
        file.truncate(generator.choice([0, 11, 4 * LAYOUTS["tiny_v1_1"].float_count + generator.randrange(12, 24)]))
