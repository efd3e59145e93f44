import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import yolo_jax as yj
from yolo_jax.detector import NmsOptions
from yolo_jax.inference.tile_fusion import should_use_tiles
from yolo_jax.inference.tiles import MergedDetections, compute_tile_windows, merge_tile_detections
from yolo_jax.ops.boxes import box_area

DEFAULT_ASPECT_RATIOS = (0.5, 2.0)
NMS_OPTIONS = NmsOptions(0.2, 0.4, None)


@pytest.mark.parametrize("size", [(500, 375), (1080, 2400), (3440, 1440), (64, 64)])
@pytest.mark.parametrize("aspect_ratios", [DEFAULT_ASPECT_RATIOS, (1.33, 1.33), (3.3, 3.3)])
def test_tile_windows_skip_common_aspect_ratios(size, aspect_ratios):
    assert compute_tile_windows(size, aspect_ratios, "auto", "").tolist() == [[0, 0, 1, 1]]


@pytest.mark.parametrize(
    ("size", "aspect_ratios", "tiles", "expected_count"),
    [((5000, 500), (8.0, 12.0), "auto", 1), ((5000, 500), (0.5, 2.0), 1, 1), ((900, 900), (0.5, 2.0), 3, 1 + 3 * 3)],
)
def test_tile_window_count(size, aspect_ratios, tiles, expected_count):
    assert len(compute_tile_windows(size, aspect_ratios, tiles, "")) == expected_count


@pytest.mark.parametrize("size", [(5000, 500), (500, 5000)])
def test_tile_windows_have_training_aspect_ratio(size):
    full_window, *tile_windows = compute_tile_windows(size, (2.0, 2.0), "auto", "")
    assert full_window.tolist() == [0, 0, 1, 1]
    for left, top, right, bottom in tile_windows:
        assert (right - left) * size[0] == pytest.approx(2 * (bottom - top) * size[1])
    np.testing.assert_allclose([tile_windows[0][:2], tile_windows[-1][2:]], [[0, 0], [1, 1]])


def test_tile_windows_enforce_limit():
    with pytest.raises(yj.UserError, match=r"strip\.tif is 65,501 x 4.*--tiles"):
        compute_tile_windows((65_501, 4), DEFAULT_ASPECT_RATIOS, "auto", "strip.tif")


@given(st.integers(0, 10**6), st.sampled_from([((4000, 400), 15), ((300, 2000), 10), ((800, 600), 4)]))
def test_merge_reconstructs_each_object_once(seed, layout):
    rng = np.random.default_rng(seed)
    size, tile_count = layout
    windows = compute_tile_windows(size, DEFAULT_ASPECT_RATIOS, tile_count, "")
    corners = rng.uniform(0, 0.7, (6, 2))
    expected_boxes = np.hstack([corners, corners + rng.uniform(0.02, 0.3, (6, 2))])
    tile_detections = []
    for window in windows:
        boxes = ((expected_boxes - np.tile(window[:2], 2)) / np.tile(window[2:] - window[:2], 2)).clip(0, 1)
        labels = np.flatnonzero(box_area(boxes) > 0)
        tile_detections.append(
            yj.Detections(boxes[labels], rng.random(len(labels)), labels, np.ones(len(labels), bool))
        )
    merged = merge_tile_detections(tile_detections, windows, NMS_OPTIONS)
    assert sorted(merged.labels) == list(range(6))
    np.testing.assert_allclose(merged.boxes, expected_boxes[merged.labels], atol=1e-9)


@pytest.mark.parametrize("score_scale", [1, 0.3])
@pytest.mark.parametrize(
    ("full_scores", "unclipped_scores", "clipped_scores", "expected"),
    [
        pytest.param([0.9], [0.95, 0.9, 0.9], [], False, id="long_object_with_misclassified_parts"),
        pytest.param([0.9], [0.9] * 4, [], True, id="three_extra_objects"),
        pytest.param([0.9], [0.9] * 4, [0.9] * 2, False, id="clipped_fragments"),
        pytest.param([0.9], [0.9] + [0.3] * 10, [], False, id="low_scores"),
        pytest.param([0.9] * 5, [0.9] * 6, [], False, id="crowd_in_both_passes"),
        pytest.param([0.3], [0.9] * 3, [], True, id="panorama"),
        pytest.param([], [0.9], [], True, id="only_tiles"),
        pytest.param([], [0.5], [0.9], False, id="only_fragments"),
        pytest.param([0.9], [], [], False, id="only_full_image"),
        pytest.param([], [], [], False, id="background"),
    ],
)
def test_should_use_tiles(full_scores, unclipped_scores, clipped_scores, expected, score_scale):
    scores = score_scale * np.array(unclipped_scores + clipped_scores)
    is_clipped = np.arange(len(scores)) >= len(unclipped_scores)
    tiled = MergedDetections(np.zeros((len(scores), 4)), scores, np.zeros(len(scores), int), is_clipped)
    full = yj.Detections(np.zeros((len(full_scores), 4)), score_scale * np.array(full_scores), None, None)
    assert should_use_tiles(full, tiled, long_axis=0) is expected


@pytest.mark.parametrize(("long_axis", "expected"), [(0, False), (1, True)])
def test_should_use_tiles_preserves_long_object(long_axis, expected):
    full = yj.Detections(np.array([[0.1, 0.3, 0.9, 0.6]]), np.array([0.9]), None, None)
    tiled = MergedDetections(np.zeros((7, 4)), np.full(7, 0.9), np.zeros(7, int), np.zeros(7, bool))
    assert should_use_tiles(full, tiled, long_axis) is expected


def test_detect_maps_tile_boxes_to_image_coordinates(detector):
    image = np.random.default_rng(0).integers(0, 256, (32, 160, 3), np.uint8)
    (strip,) = yj.detect(detector, image, iou_threshold=1.0, tiles=7)
    (last_tile,) = yj.detect(detector, image[:, -32:], iou_threshold=1.0)
    assert len(strip.scores) > 5 * len(last_tile.scores) > 0
    unclipped_boxes = last_tile.boxes[last_tile.boxes[:, 0] > 1]
    assert len(unclipped_boxes) > 3
    for box in unclipped_boxes + np.array([[128, 0, 128, 0]]):
        assert np.abs(strip.boxes - box[None]).max(axis=1).min() < 1e-3

    wide_detector = dataclasses.replace(detector, aspect_ratios=(5.0, 5.0))
    (untiled,) = yj.detect(wide_detector, image, iou_threshold=1.0)
    assert len(untiled.scores) <= 18 * 4


def test_max_detections_applies_after_tile_selection(detector):
    image = np.random.default_rng(0).integers(0, 256, (32, 160, 3), np.uint8)
    (unlimited,) = yj.detect(detector, image, iou_threshold=1.0)
    (limited,) = yj.detect(detector, image, iou_threshold=1.0, max_detections=2)
    np.testing.assert_allclose(limited.boxes, unlimited.boxes[:2], atol=1e-3)


@pytest.fixture(scope="module")
def realtime_detector():
    return yj.load("voc_realtime")


def test_auto_tiles_match_separate_images_on_strip(realtime_detector, voc_sample):
    all_images = map(yj.read_image, sorted(voc_sample.rglob("*.jpg")))
    images = list(itertools.islice((image for image in all_images if image.shape == (375, 500, 3)), 4))
    *separate_results, strip = yj.detect(realtime_detector, [*images, np.hstack(images)], score_threshold=0.4)
    offset_boxes = [result.boxes + np.array([[500 * index, 0] * 2]) for index, result in enumerate(separate_results)]
    expected_boxes = np.vstack(offset_boxes)
    (untiled,) = yj.detect(realtime_detector, np.hstack(images), score_threshold=0.4, tiles=1)
    tiled_recall, untiled_recall = (
        (yj.box_iou(expected_boxes[:, None], result.boxes[None]).max(axis=1) > 0.5).mean()
        for result in (strip, untiled)
    )
    assert tiled_recall >= 0.5 > untiled_recall
    assert len(strip.boxes) <= 1.5 * len(expected_boxes)

    # The tiles are selected even if the caller's threshold leaves a single detection.
    (filtered,) = yj.detect(realtime_detector, np.hstack(images), score_threshold=strip.scores[:2].mean())
    np.testing.assert_allclose(filtered.scores, strip.scores[:1], atol=1e-4)


@pytest.mark.parametrize("score_threshold", [None, 0.001])
def test_auto_tiles_do_not_split_long_objects(realtime_detector, voc_sample, score_threshold):
    boat_image = yj.read_image(next(voc_sample.rglob("001247.jpg")))[105:171]
    person_image = yj.read_image(next(voc_sample.rglob("004662.jpg")))[:, 185:290]
    images = [boat_image, person_image]
    untiled_results = yj.detect(realtime_detector, images, score_threshold, tiles=1)
    default_results = yj.detect(realtime_detector, images, score_threshold)
    for untiled, default in zip(untiled_results, default_results, strict=True):
        assert list(default.names) == list(untiled.names)
        np.testing.assert_allclose(default.boxes, untiled.boxes, atol=0.1)
