"""Inference with the tiling that a model stores."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import yolo_jax as yj
from yolo_jax.detector import NmsOptions
from yolo_jax.inference import pipeline
from yolo_jax.inference.model_tiles import merge_model_tiles
from yolo_jax.ops.boxes import box_area
from yolo_jax.ops.tiling import TileLevel, compute_tile_boxes

IMAGE = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)


@pytest.fixture
def tiled_detector(detector):
    return dataclasses.replace(detector, tiling=(TileLevel(32, 0),))


@given(st.integers(0, 10**6), st.sampled_from([(900, 500), (128, 700), (2000, 110)]), st.sampled_from([1, 2]))
def test_merge_model_tiles_reconstructs_each_object_once(seed, image_size, level_count):
    rng = np.random.default_rng(seed)
    tiling = (TileLevel(128, 20), TileLevel(384, 96))[:level_count]
    sizes = rng.uniform(4, [[12, 12]] * 4 + [[70, 70]] * 2)
    corners = rng.uniform(0, np.array([image_size]) - sizes)
    expected_boxes = np.hstack([corners, corners + sizes])
    tile_boxes = compute_tile_boxes(image_size, tiling)
    tile_detections = []
    for left, top, right, _ in tile_boxes:
        boxes = ((expected_boxes - np.array([[left, top] * 2])) / (right - left)).clip(0, 1)
        labels = np.flatnonzero(box_area(boxes) > 0)
        tile_detections.append(
            yj.Detections(boxes[labels], rng.random(len(labels)), labels, np.ones(len(labels), bool))
        )
    scale = np.array([image_size * 2])
    merged = merge_model_tiles(tile_detections, image_size, tiling, NmsOptions(0.2, 0.4, None))
    assert sorted(merged.labels) == list(range(6))
    np.testing.assert_allclose(merged.boxes * scale, expected_boxes[merged.labels], atol=1e-6)


def test_detect_uses_stored_tiling_by_default(detector, tiled_detector):
    corners = [(left, top) for top in (0, 32) for left in (0, 32, 64)]
    crop_results = yj.detect(detector, [IMAGE[top : top + 32, left : left + 32] for left, top in corners])
    expected_boxes = np.vstack([
        result.boxes + np.array([corner * 2]) for result, corner in zip(crop_results, corners, strict=True)
    ])  # fmt: skip
    (result,) = yj.detect(tiled_detector, IMAGE)
    assert len(result.boxes) == len(expected_boxes) > 6
    assert np.abs(result.boxes[:, None] - expected_boxes[None]).max(axis=2).min(axis=0).max() < 1e-3

    (untiled,), (expected,) = yj.detect(tiled_detector, IMAGE, tiles=1), yj.detect(detector, IMAGE)
    np.testing.assert_allclose(untiled.boxes, expected.boxes, atol=1e-3)


def test_detect_pads_image_smaller_than_tile(detector, tiled_detector):
    padded_image = np.pad(IMAGE[:20, :24], [(0, 12), (0, 8), (0, 0)], constant_values=128)
    (result,), (padded,) = yj.detect(tiled_detector, IMAGE[:20, :24]), yj.detect(detector, padded_image)
    expected_boxes = np.minimum(padded.boxes, [[24, 20, 24, 20]])
    assert len(result.boxes)
    np.testing.assert_allclose(result.boxes, expected_boxes[box_area(expected_boxes) > 0], atol=1e-3)


def test_predict_and_export_warn_that_they_do_not_tile(tiled_detector, tmp_path, caplog):
    yj.predict(tiled_detector, IMAGE[:32, :32])
    assert "does not tile" not in caplog.text
    yj.predict(tiled_detector, IMAGE)
    assert "yj.predict does not tile images of 96 x 64" in caplog.text
    yj.export_model(tiled_detector, tmp_path / "detector.jax")
    assert "detector.jax does not tile" in caplog.text


def test_auto_tiles_run_nms_once_at_default_thresholds(detector, monkeypatch):
    strip = np.hstack([IMAGE] * 4)
    (expected,) = yj.detect(detector, strip, score_threshold=detector.score_threshold + 1e-7)
    monkeypatch.delattr(pipeline, "_detect_for_selection")
    (result,) = yj.detect(detector, strip)
    np.testing.assert_allclose(result.boxes, expected.boxes)
