import jax.numpy as jnp
import numpy as np
import pytest

import yolo_jax as yj
from yolo_jax.ops.grid import decode_bounded_scores

IMAGE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)


def test_bounded_scores_stay_below_one_and_keep_order():
    raw_scores = np.array([0.1, 0.5, 0.99, 1.0, 1.1, 1.5, 3.0], np.float32)
    output = jnp.concatenate([jnp.ones(5), raw_scores]).reshape(1, 1, -1)
    _, scores = decode_bounded_scores(output, yj.Grid(1, 1, len(raw_scores)))
    np.testing.assert_array_equal(scores[0, :3], raw_scores[:3])
    assert (np.diff([*scores[0], 1]) > 0).all()


@pytest.mark.parametrize("pixels", [IMAGE / 127.5 - 1, IMAGE * 1.0, IMAGE * np.nan])
def test_predict_rejects_pixels_out_of_range(detector, pixels):
    with pytest.raises(yj.UserError, match=r"0\.\.1"):
        yj.predict(detector, pixels)


@pytest.mark.parametrize(
    ("box", "label"), [((10, 20, 200, 300), 0), ((0, 0, np.nan, 1), 0), ((0, 0, 1, 1), 20), ((0, 0, 1, 1), -1)]
)
def test_yolo_loss_rejects_objects_out_of_range_unless_padding(box, label):
    objects = yj.Objects(jnp.array([box], float), jnp.array([label]), jnp.array([True]))
    with pytest.raises(yj.UserError, match=r"Divide pixel|from 0 to 19"):
        yj.yolo_loss(jnp.zeros((7, 7, 30)), objects, yj.Grid())
    assert yj.yolo_loss(jnp.zeros((7, 7, 30)), objects._replace(valid=jnp.array([False])), yj.Grid()).total == 0
