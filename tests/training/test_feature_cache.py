"""The disk cache of a frozen trunk's features."""

import dataclasses
import shutil
import types

import numpy as np
import pytest

import yolo_jax as yj
from tests.support.factories import create_synthetic_splits, create_tiny_detector
from tests.support.training_setup import extract_trunk
from yolo_jax.data.audit import audit_and_report
from yolo_jax.data.sources import read_dataset_index
from yolo_jax.evaluation.split_detection import detect_inputs, detect_split
from yolo_jax.inference.pipeline import TiledInput
from yolo_jax.models.network import get_submodule_variables
from yolo_jax.ops.augment import Augmentation
from yolo_jax.training.tasks import feature_cache
from yolo_jax.training.tasks.cached_detection import apply_head
from yolo_jax.training.tasks.feature_cache import FeatureCache, QuantizedFeatures, View

IMAGE_COUNT = 19
SPLIT = audit_and_report(create_synthetic_splits(train=IMAGE_COUNT)[0])


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_JAX_CACHE", str(tmp_path))
    return tmp_path / "features"


def create_cache(detector, mosaic=0.5):
    return FeatureCache(extract_trunk(detector), detector.input_size, "float32", Augmentation(mosaic=mosaic), False, 0)


def fill_and_open(cache, views):
    cache.fill(views)
    return cache.open(views)


def read_entries(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_cached_features_give_same_detections_as_full_network(dinov2_file, voc_sample):
    detector = yj.with_input_size(yj.load(), 224)
    split = audit_and_report(read_dataset_index(str(voc_sample)).split("test").take(8))
    dataset = fill_and_open(create_cache(detector), [View(split, 0)])

    def load_input(index):
        return TiledInput(split.samples[index].size, [dataset[index][0]])

    head_variables = get_submodule_variables(detector.variables, "head")
    actual = detect_inputs(apply_head, head_variables, load_input, split, detector.grid, detector.network.head)
    expected = detect_split(detector, split)
    expected = expected.take(expected.scores > 0.3)
    assert len(expected.scores) >= 8
    for image_index, label, score, box in zip(*expected, strict=True):
        candidates = actual.take((actual.images == image_index) & (actual.labels == label))
        iou = yj.box_iou(candidates.boxes, box[None])
        assert iou.max() > 0.95
        assert candidates.scores[iou.argmax()] == pytest.approx(score, abs=0.01)


@pytest.mark.parametrize("mosaic", [0, 0.5])
def test_missing_or_corrupt_entry_is_recomputed_identically(cache_directory, detector, mosaic):
    views = [View(SPLIT, 1)]
    create_cache(detector, mosaic).fill(views)
    expected_entries = read_entries(cache_directory)
    missing_path, corrupt_path, *_ = expected_entries
    missing_path.unlink()
    corrupt_path.write_bytes(bytes(9) + expected_entries[corrupt_path][9:])
    dataset = create_cache(detector, mosaic).open(views)
    assert len([dataset[index] for index in range(len(dataset))]) == IMAGE_COUNT
    assert read_entries(cache_directory) == expected_entries


def test_fill_computes_only_new_images_and_trunks(cache_directory, detector):
    def count_entries_after_fill(model, samples):
        split = dataclasses.replace(SPLIT, samples=samples)
        create_cache(model, mosaic=0).fill([View(split, 0), View(split, 1)])
        return len(read_entries(cache_directory))

    first_sample, *other_samples, new_sample = SPLIT.samples
    relabeled_sample = dataclasses.replace(first_sample, boxes=first_sample.boxes + 1)
    assert count_entries_after_fill(detector, [first_sample, *other_samples]) == 36
    assert count_entries_after_fill(detector, [new_sample, relabeled_sample, *other_samples]) == 38
    assert count_entries_after_fill(create_tiny_detector(width=0.2), [new_sample]) == 40


@pytest.mark.parametrize("mosaic", [0, 0.5])
def test_view_objects_align_with_pixels(detector, mosaic, monkeypatch):
    """The trunk is replaced by the identity, so the cached features are the augmented pixels."""
    image = np.zeros((32, 32, 3), np.uint8)
    image[8:20, 6:18, 0] = 255
    monkeypatch.setattr(feature_cache, "_compute_features", lambda _, pixels, dtype: QuantizedFeatures.quantize(pixels))
    monkeypatch.setattr(feature_cache, "load_resized_image", lambda *args: image)
    monkeypatch.setattr(yj.Trunk, "get_feature_shape", lambda *args: (32, 32, 3))
    labels = {"boxes": np.array([[30.0, 40, 90, 100]]), "labels": np.array([0]), "difficult": np.array([False])}
    split = dataclasses.replace(SPLIT, samples=[dataclasses.replace(sample, **labels) for sample in SPLIT.samples])
    dataset = fill_and_open(create_cache(detector, mosaic), [View(split, 1)])
    for index in range(IMAGE_COUNT):
        features, objects = dataset[index]
        pixels, boxes = np.asarray(features.dequantize("float32")), objects.boxes[objects.valid] * 32
        assert len(boxes) in (1, 4)
        assert all(np.ptp(pixels[int((y0 + y1) / 2), int((x0 + x1) / 2)]) > 0.3 for x0, y0, x1, y1 in boxes)


def test_fill_checks_disk_space_before_writing(cache_directory, detector, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=100))
    with pytest.raises(yj.UserError, match="YOLO_JAX_CACHE"):
        create_cache(detector).fill([View(SPLIT, 0)])
    assert not list(cache_directory.iterdir())


def test_view_zero_is_unaugmented_and_other_views_differ(detector):
    dataset = fill_and_open(create_cache(detector), [View(SPLIT, 0), View(SPLIT, 1)])
    assert len(dataset) == 2 * IMAGE_COUNT
    features, objects = dataset[IMAGE_COUNT - 1]
    np.testing.assert_allclose(objects.boxes[objects.valid], SPLIT.samples[-1].get_normalized_boxes(), atol=1e-6)
    for index in range(IMAGE_COUNT, 2 * IMAGE_COUNT):
        assert not np.array_equal(features.values, dataset[index][0].values)
