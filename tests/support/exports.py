"""Provides inputs and assertions for the tests of exported models."""

import numpy as np
from PIL import Image

import yolo_jax as yj

NOISE_IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8))
IMAGES = [np.asarray(NOISE_IMAGE.resize(size)) for size in ((150, 97), (23, 31))]  # One is shrunk, and one enlarged.


def assert_detections_close(actual, expected):
    """Compares an export's outputs, as a dict or in order, with nonempty and untruncated `Detections`."""
    if not isinstance(actual, dict):
        actual = dict(zip(yj.Detections._fields, actual, strict=True))
    assert 0 < expected.valid.sum() < len(expected.valid)
    for name, field in expected._asdict().items():
        np.testing.assert_allclose(np.float32(actual[name]), np.float32(field), atol=5e-3 if name == "boxes" else 1e-4)
