import jax
import numpy as np
import pytest
from PIL import Image

import yolo_jax as yj
from tests.support.assertions import assert_trees_close
from tests.support.factories import create_tiny_detector

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 2, 40, 56, 3), np.uint8)


def create_constant_detector(cell):
    """Returns a detector whose output is `cell`, with one box and two classes, in each of its 11 x 11 cells."""
    detector = create_tiny_detector(size=16, width=0.05, grid=yj.Grid(11, 1, 2), names=("cat", "dog"))
    output_layer = detector.variables["params"]["head"]["output1"]
    output_layer["kernel"][:] = 0
    output_layer["bias"][:] = np.tile(cell, 121)
    return detector


def test_predict_equals_forward_decode_nms_and_scaling(detector):
    detections = yj.predict(detector, IMAGES)
    expected = jax.device_get(yj.nms(*yj.decode(yj.forward(detector, IMAGES), detector.grid), 0.2, 0.4))
    assert expected.valid.any()
    assert_trees_close(detections, expected._replace(boxes=expected.boxes.clip(0, 1) * [56, 40, 56, 40]))


def test_predict_works_under_jit_vmap_and_scan(detector):
    expected = yj.predict(detector, IMAGES)
    assert_trees_close(jax.jit(yj.predict)(detector, IMAGES / np.float32(255)), expected)
    assert_trees_close(jax.vmap(yj.predict, (None, 0))(detector, IMAGES), expected)
    assert_trees_close(jax.lax.scan(lambda _, images: (None, yj.predict(detector, images)), None, IMAGES)[1], expected)


@pytest.mark.parametrize("is_prepared", [False, True])
def test_predict_has_gradient_only_through_detections(detector, is_prepared):
    model = yj.prepare(detector) if is_prepared else detector

    @jax.jit
    @jax.grad
    def compute_gradient(pixels, score_threshold):
        detections = yj.predict(model, pixels, score_threshold)
        return detections.scores.sum() + detections.boxes.sum()

    pixels = IMAGES[0] / np.float32(255)
    gradient = np.asarray(compute_gradient(pixels, 0.2))
    assert np.isfinite(gradient).all()
    assert gradient.any()
    assert not np.asarray(compute_gradient(pixels, 99.0)).any()


def test_predict_does_not_retrace_for_new_thresholds(detector):
    yj.predict(detector, IMAGES, 0.2, 0.4)
    with jax.no_tracing():
        detections = yj.predict(detector, IMAGES, 5.0, 0.9)
    assert not np.asarray(detections.valid).any()


def test_predict_ignores_negative_confidence_times_negative_class():
    detector = create_constant_detector([0.5, 0.5, 0.2, 0.2, -0.5, 1.0, -0.5])
    detections = jax.device_get(yj.predict(detector, IMAGES[0, 0]))
    assert not detections.valid.any()
    assert not detections.truncated


def test_predict_reports_truncation_at_max_detections():
    detector = create_constant_detector([0.5, 0.5, 0.2, 0.2, 0.9, 1.0, 0.0])  # 121 disjoint boxes.
    detections = jax.device_get(yj.predict(detector, IMAGES[0, 0]))
    assert detections.valid.sum() == 100
    assert detections.truncated


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((3, 32, 32), np.uint8), "channels last"),
        (np.zeros((32, 32, 3), np.int32), "uint8"),
        (np.full((32, 32, 3), 200.0), "Divide by 255"),
        (Image.new("RGB", (8, 8)), "np.asarray"),
    ],
)
def test_predict_rejects_invalid_images(detector, images, message, unchecked_shapes):
    with pytest.raises(yj.UserError, match=message):
        yj.predict(detector, images)


def test_predict_accepts_empty_batch(detector):
    assert yj.predict(detector, np.zeros((0, 8, 8, 3), np.uint8)).boxes.shape == (0, 100, 4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_predict_lowers_for_accelerators(detector, platform):
    text = jax.jit(yj.predict).trace(detector, IMAGES).lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.convolution" in text
    assert "callback" not in text
    assert "f64" not in text
