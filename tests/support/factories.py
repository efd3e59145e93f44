"""Factories for the small detectors, splits and dataset directories that the tests use."""

import dataclasses
import functools
import json
import time
import zlib

import numpy as np

from yolo_jax.data import synthetic
from yolo_jax.data.labels import Annotation, make_sample
from yolo_jax.data.samples import Split
from yolo_jax.detector import Detector
from yolo_jax.evaluation.matching import DetectionTable
from yolo_jax.models.network import Head, Network, Trunk, flatten_variables, unflatten_variables
from yolo_jax.ops.grid import Grid
from yolo_jax.ops.preprocessing import Preprocessing
from yolo_jax.weights.model_file import get_model_shapes

TINY_CONFIG_OVERRIDES = {
    "input_size": 32, "network.trunk": "demo", "network.trunk_width": 0.1, "network.head": "dense_tiny",
    "network.head_width": 0.01, "grid.size": 3, "batch_size": 4, "steps": 4, "log_every": 2, "report": False,
}  # fmt: skip

_get_synthetic_dataset = functools.cache(synthetic.create_synthetic_dataset)


def create_tiny_detector(
    trunk="demo", head="dense_tiny", size=32, width=0.25, grid=None, rule="antialiased", names=None
):
    """Returns a detector whose arrays are all random, since a zero bias or a unit variance could mask a bug."""
    names = names or synthetic.CLASS_NAMES
    grid = grid or Grid(3, 2, len(names))
    network = Network(Trunk(trunk, True, width), Head(head, True, 0.1 if head == "conv" else 0.02, 0.5, grid))
    template = Detector({}, network, size, tuple(names), Preprocessing(rule))
    shapes = flatten_variables(get_model_shapes(template))
    arrays = {path: _create_random_array(path, leaf.shape).astype(np.float32) for path, leaf in shapes.items()}
    return dataclasses.replace(template, variables=unflatten_variables(arrays))


def _create_random_array(path, shape):
    rng = np.random.default_rng(zlib.crc32(path.encode()))
    if path.endswith("kernel"):
        fan_in = shape[-2] if "local" in path else np.prod(shape[:-1])
        return rng.normal(0, (0.2 if "output" in path else 1) / fan_in**0.5, shape)
    if path.endswith(("var", "scale")):
        return rng.uniform(0.7, 1.3, shape)
    return rng.uniform(0.3, 0.7, shape) if "output" in path else rng.normal(0, 0.1, shape)


def create_split(*images, names=("a", "b")):
    """Returns a split of 100 x 100 samples without image data. Each image is a list of `Annotation` field tuples."""
    samples = [
        make_sample(str(index), None, "", (100, 100), [Annotation(*fields) for fields in objects])
        for index, objects in enumerate(images)
    ]
    return Split("test", names, samples)


def create_detection_table(*rows):
    """Returns a detection table from rows of (image index, label, score, xyxy box)."""
    images, labels, scores, boxes = zip(*rows, strict=True)
    return DetectionTable(np.array(images), np.array(labels), np.array(scores, float), np.array(boxes, float))


def create_perfect_detections(split):
    """Returns one detection for each object of `split`."""
    rows = []
    for index, sample in enumerate(split.samples):
        rows += [(index, label, 0.9, box) for label, box in zip(sample.labels, sample.boxes, strict=True)]
    return create_detection_table(*rows)


def create_synthetic_splits(**image_counts):
    """Returns the first images of the demo dataset's splits, as in `create_synthetic_splits(train=8, val=2)`."""
    splits = _get_synthetic_dataset().splits
    return [Split(name, synthetic.CLASS_NAMES, splits[name][:count]) for name, count in image_counts.items()]


def create_fixed_camera_split(corners, name_format=None, drift=0.0):
    """Returns audited frames of one scene, each with a 4 x 4 object at its entry of `corners`.

    Names are random letters, or `name_format` filled with the frame's index. The brightness rises by `drift` per frame.
    """
    rng = np.random.default_rng(0)
    background = rng.uniform(40, 200, 192)
    split = create_split(*[[((x, y, x + 4, y + 4), 0)] for x, y in corners])
    samples = [
        dataclasses.replace(
            sample,
            name=name_format.format(index) if name_format else "".join(rng.choice(list("abcdefgh"), 12)),
            checksum=int(rng.integers(2**32)),
            thumbnail=np.uint8(background + drift * index + rng.normal(0, 0.7, 192)).tobytes(),
        )
        for index, sample in enumerate(split.samples)
    ]
    return dataclasses.replace(split, samples=samples)


def write_file(path, content):
    """Writes bytes or text to `path`, creating its parent directories, and returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def wait_until(condition, seconds=60):
    """Polls `condition` until it is true, and fails after a timeout of `seconds`."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def format_voc_xml(objects, size=(160, 160)):
    """Returns a VOC annotation file. Each object is (class name, zero-based xyxy box)."""
    rows = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{left + 1:g}</xmin><ymin>{top + 1:g}</ymin>"
        f"<xmax>{right:g}</xmax><ymax>{bottom:g}</ymax></bndbox></object>\n"
        for name, (left, top, right, bottom) in objects
    )
    return f"<annotation>\n<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{rows}</annotation>\n"


def _write_images(directory, split):
    """Writes the images of `split` to `directory`, and returns each sample with its file name."""
    entries = []
    for sample in split.samples:
        data = sample.image.read()
        file_name = sample.name + (".png" if data.startswith(b"\x89PNG") else ".jpg")
        write_file(directory / file_name, data)
        entries.append((sample, file_name))
    return entries


def _get_named_boxes(sample, split):
    return [(split.class_names[label], box) for label, box in zip(sample.labels, sample.boxes.tolist(), strict=True)]


def write_voc(root, splits):
    """Writes `splits` as VOC XML under nonstandard directory names, so that the reader must infer the layout."""
    for split in splits:
        for sample, _ in _write_images(root / split.name / "pictures", split):
            xml = format_voc_xml(_get_named_boxes(sample, split), sample.size)
            write_file(root / split.name / "marks" / f"{sample.name}.xml", xml)
    return root


def write_yolo(root, splits):
    for split in splits:
        for sample, _ in _write_images(root / "images" / split.name, split):
            rows = [
                f"{label} {(left + right) / 2:.8f} {(top + bottom) / 2:.8f} {right - left:.8f} {bottom - top:.8f}\n"
                for label, (left, top, right, bottom) in zip(sample.labels, sample.get_normalized_boxes(), strict=True)
            ]
            write_file(root / "labels" / split.name / f"{sample.name}.txt", "".join(rows))
    split_entries = "".join(f"{split.name}: images/{split.name}\n" for split in splits)
    write_file(root / "data.yaml", f"path: /elsewhere\n{split_entries}names: {json.dumps(splits[0].class_names)}\n")
    return root


def write_coco(root, splits, image_id_stride=0):
    """Writes `splits` as COCO JSON.

    The ids do not start at 1 and are descending. Category ids differ between splits.
    Image ids start at 500 in the first split, and `image_id_stride` higher in each later one.
    """
    for split_index, split in enumerate(splits):
        category_ids = {name: 90 - 7 * label + split_index for label, name in enumerate(split.class_names)}
        images, annotations = [], []
        for index, (sample, file_name) in enumerate(_write_images(root / split.name, split)):
            image_id = 500 + image_id_stride * split_index - index
            images.append({"id": image_id, "file_name": file_name, "width": sample.size[0], "height": sample.size[1]})
            for name, (left, top, right, bottom) in _get_named_boxes(sample, split):
                width, height = right - left, bottom - top
                record = {"image_id": image_id, "category_id": category_ids[name], "bbox": [left, top, width, height]}
                annotations.append(record | {"iscrowd": 0, "id": len(annotations) + 1, "area": width * height})
        categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
        document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
        write_file(root / "annotations" / f"instances_{split.name}.json", json.dumps(document, indent=1))
    return root


def write_labelme(root, splits):
    for split in splits:
        for sample, file_name in _write_images(root / split.name, split):
            shapes = [
                {"label": name, "points": [box[:2], box[2:]], "shape_type": "rectangle"}
                for name, box in _get_named_boxes(sample, split)
            ]
            width, height = sample.size
            document = {"shapes": shapes, "imagePath": file_name, "imageWidth": width, "imageHeight": height}
            write_file(root / split.name / f"{sample.name}.json", json.dumps(document, indent=2))
    return root


def write_cvat(root, splits):
    lines = ["<annotations>", "<meta><project><labels>"]
    lines += [f"<label><name>{name}</name></label>" for name in splits[0].class_names]
    lines.append("</labels></project></meta>")
    for split in splits:
        for sample, file_name in _write_images(root / "images" / split.name, split):
            width, height = sample.size
            lines.append(f'<image name="{file_name}" subset="{split.name}" width="{width}" height="{height}">')
            for name, (left, top, right, bottom) in _get_named_boxes(sample, split):
                lines.append(f'<box label="{name}" xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}"/>')
            lines.append("</image>")
    write_file(root / "annotations.xml", "\n".join([*lines, "</annotations>"]))
    return root
