import jax
import pytest

import yolo_jax as yj
from tests.support.exports import IMAGES, assert_detections_close
from tests.support.factories import create_tiny_detector
from tests.support.models import create_tied_detector
from yolo_jax.weights.tied_heads import untie_head


@pytest.mark.parametrize(
    "create_detector",
    [lambda: create_tiny_detector(rule="darknet"), lambda: untie_head(create_tied_detector(rule="antialiased"))],
    ids=["darknet", "antialiased-tied"],
)
def test_jax_export_matches_predict(tmp_path, create_detector):
    detector = create_detector()
    yj.export_model(detector, tmp_path / "model.jax", score_threshold=0.1)
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    for image in IMAGES:
        assert_detections_close(exported.call(image), yj.predict(detector, image, 0.1))
