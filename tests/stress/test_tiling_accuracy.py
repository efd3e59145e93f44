"""Compares tiles="auto" with tiles=1 on wide and tall crops and on strips of VOC 2007 train images.

The selection rule was tuned on images from val.

VOC2007_DIRECTORY=VOCdevkit/VOC2007 pytest -m stress -n0 -s tests/stress/test_tiling_accuracy.py
"""

import dataclasses
import itertools
import os
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import yolo_jax as yj
from yolo_jax.detector import NmsOptions, forward
from yolo_jax.evaluation.matching import DetectionTable
from yolo_jax.evaluation.report import evaluate_detections
from yolo_jax.evaluation.split_detection import EVAL_THRESHOLDS
from yolo_jax.inference.batching import choose_batch_size, map_batches
from yolo_jax.inference.pipeline import TiledInput, detect_tiled_inputs, load_tiled_input
from yolo_jax.inference.tiles import MAX_UNTILED_ASPECT_RATIO
from yolo_jax.ops.boxes import box_area

pytestmark = pytest.mark.stress

X_AXIS, Y_AXIS = 0, 1
STRIP_THICKNESS = 375  # The shorter side of a strip, in pixels.
MIN_STRIP_MAP = 0.7  # Far above the mAP of tiles=1, so a rule that never selects the tiles fails.
MIN_VISIBLE_FRACTION = 0.4  # A crop's object with less of its area visible counts as difficult.


class Example(NamedTuple):
    image: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    is_difficult: np.ndarray


def crop_band(sample, long_axis, start, stop):
    """Returns the crop that spans the image along `long_axis`, and `start` to `stop` along the other axis."""
    window = np.array([[0, 0, *sample.size]])
    window[0, 1 - long_axis :: 2] = round(start), round(stop)
    left, top, right, bottom = window[0]
    boxes = np.clip(sample.boxes, window[:, [0, 1, 0, 1]], window[:, [2, 3, 2, 3]])
    is_difficult = sample.difficult | (box_area(boxes) < MIN_VISIBLE_FRACTION * box_area(sample.boxes))
    image = yj.read_image(sample.image)[top:bottom, left:right]
    return Example(image, boxes - window[:, [0, 1, 0, 1]], sample.labels, is_difficult)


def generate_long_objects(samples, long_axis):
    for sample in samples:
        box = sample.boxes[0]
        length = box[2 + long_axis] - box[long_axis]
        start, stop = box[1 - long_axis :: 2]
        if length > max(220, 2.6 * (stop - start)) and sample.size[long_axis] > 3.1 * (stop - start):
            yield crop_band(sample, long_axis, start, stop)


def generate_bands(samples, long_axis):
    for sample, aspect_ratio in zip(samples, itertools.cycle((3.5, 4, 5, 6))):
        length, thickness = sample.size[long_axis], sample.size[1 - long_axis]
        band_thickness = length / aspect_ratio
        if length >= thickness > band_thickness:
            center = sample.boxes[0, 1 - long_axis :: 2].mean()
            start = np.clip(center - band_thickness / 2, 0, thickness - band_thickness)
            yield crop_band(sample, long_axis, start, start + band_thickness)


def generate_strips(samples, long_axis, image_counts):
    remaining_samples = iter(samples)
    for image_count in itertools.cycle(image_counts):
        parts = []
        offset = np.zeros((1, 4))
        for sample in itertools.islice(remaining_samples, image_count):
            scale = STRIP_THICKNESS / sample.size[1 - long_axis]
            size = [round(scale * side) for side in sample.size]
            image = np.asarray(Image.fromarray(yj.read_image(sample.image)).resize(size))
            parts.append((image, scale * sample.boxes + offset, sample.labels, sample.difficult))
            offset[0, long_axis::2] += size[long_axis]
        if offset.max() > MAX_UNTILED_ASPECT_RATIO * STRIP_THICKNESS:
            images, *annotations = zip(*parts, strict=True)
            yield Example(np.concatenate(images, axis=1 - long_axis), *map(np.concatenate, annotations))


# Each value is a generator, its arguments after `samples`, and the maximum number of examples.
EXAMPLE_SETS = {
    "wide_objects": (generate_long_objects, [X_AXIS], 25),
    "tall_objects": (generate_long_objects, [Y_AXIS], 12),
    "horizontal_bands": (generate_bands, [X_AXIS], 40),
    "vertical_bands": (generate_bands, [Y_AXIS], 16),
    "short_strips": (generate_strips, [X_AXIS, (2, 3, 4)], 14),
    "long_strips": (generate_strips, [X_AXIS, (5, 6, 8, 10)], 5),
    "vertical_strips": (generate_strips, [Y_AXIS, (3, 4, 6)], 6),
}


def create_examples(samples, set_name):
    generate_examples, arguments, max_count = EXAMPLE_SETS[set_name]
    return list(itertools.islice(generate_examples(samples, *arguments), max_count))


def compute_network_outputs(detector, examples):
    """Returns each example's `TiledInput` for tiles="auto", with the network's outputs in place of its inputs."""
    images = [load_tiled_input(Image.fromarray(example.image), detector) for example in examples]
    keyed_inputs = ((index, window_input) for index, image in enumerate(images) for window_input in image.inputs)
    outputs = [[] for _ in images]
    for index, output in map_batches(forward, detector, keyed_inputs, choose_batch_size(None)):
        outputs[index].append(output)
    return [image._replace(inputs=image_outputs) for image, image_outputs in zip(images, outputs, strict=True)]


def forward_identity(_, outputs):
    return outputs


def evaluate_outputs(detector, images, split, nms_options):
    results = detect_tiled_inputs(
        forward_identity, None, enumerate(images), choose_batch_size(None), detector.grid, nms_options
    )
    tables = [
        (np.full(len(detections.scores), index), detections.labels, detections.scores, detections.boxes)
        for index, detections in results
    ]
    return evaluate_detections(DetectionTable(*map(np.concatenate, zip(*tables, strict=True))), split, "area")


def compute_metrics(detector, images, split):
    """Returns the counts and F1 at the model's thresholds, and the mAP at `EVAL_THRESHOLDS`."""
    default_options = NmsOptions(detector.score_threshold, detector.iou_threshold, None)
    matches = evaluate_outputs(detector, images, split, default_options).matches
    true_count, false_count = int(matches.is_true_positive.sum()), int(matches.is_false_positive.sum())
    object_count = sum(int((~sample.difficult).sum()) for sample in split.samples)
    return {
        "objects": object_count,
        "true_positives": true_count,
        "false_positives": false_count,
        "f1": 2 * true_count / (true_count + false_count + object_count),
        "map": float(evaluate_outputs(detector, images, split, EVAL_THRESHOLDS).map),
    }


def create_split(template_split, examples):
    """Returns a split with the annotations of `examples`, for matching only: its samples' images are not theirs."""
    samples = [
        dataclasses.replace(
            template_split.samples[0], boxes=boxes, labels=labels, difficult=difficult, crowd=np.zeros_like(difficult)
        )
        for _, boxes, labels, difficult in examples
    ]
    return dataclasses.replace(template_split, samples=samples)


@pytest.fixture(scope="module")
def voc_dataset():
    if "VOC2007_DIRECTORY" not in os.environ:
        pytest.skip("VOC2007_DIRECTORY is not set")
    return yj.open_dataset(os.environ["VOC2007_DIRECTORY"])


@pytest.fixture(scope="module")
def realtime_detector():
    return yj.prepare(yj.load("voc_realtime"))


@pytest.mark.parametrize("set_name", EXAMPLE_SETS)
def test_auto_tiles_are_at_least_as_accurate_as_untiled(voc_dataset, realtime_detector, set_name):
    train_split = voc_dataset.split("train")
    assert tuple(train_split.class_names) == realtime_detector.class_names
    examples = create_examples(train_split.samples, set_name)
    split = create_split(train_split, examples)
    tiled_images = compute_network_outputs(realtime_detector, examples)
    untiled_images = [TiledInput(image.size, image.inputs[:1]) for image in tiled_images]
    untiled = compute_metrics(realtime_detector, untiled_images, split)
    auto = compute_metrics(realtime_detector, tiled_images, split)
    print(f"\n{set_name}, {len(examples)} images\n  tiles=1: {untiled}\n  auto:    {auto}")
    assert auto["true_positives"] >= untiled["true_positives"]
    assert auto["map"] >= untiled["map"]
    if not set_name.endswith("bands"):  # In a band across a crowd, the tiles add false positives as well as objects.
        assert auto["f1"] >= untiled["f1"]
    if set_name.endswith("strips"):
        assert auto["map"] >= MIN_STRIP_MAP
