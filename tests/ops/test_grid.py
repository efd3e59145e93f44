import numpy as np
import pytest

import yolo_jax as yj
from yolo_jax.ops.grid import decode_bounded_scores

GRID = yj.Grid(1, 2, 2)
OUTPUT = np.float32([[[0.5, 0.5, 0.6, 0.6, -0.5, 0.5, 0.5, 0.6, 0.6, 0.5, 0.8, -0.5]]])  # Confidences -0.5 and 0.5.


def test_decode_keeps_darknet_scores_for_negative_confidence():
    _, scores = yj.decode(OUTPUT, GRID)
    np.testing.assert_allclose(scores, [[-0.4, 0.25], [0.4, -0.25]])


def test_decode_bounded_scores_gives_no_positive_score_for_negative_confidence():
    _, scores = decode_bounded_scores(OUTPUT, GRID)
    np.testing.assert_allclose(scores, [[0, 0], [0.4, -0.25]])


def test_decode_bounded_scores_does_not_clamp_logits():
    grid = yj.Grid(1, 2, 2, activation="logistic")
    np.testing.assert_array_equal(decode_bounded_scores(OUTPUT, grid)[1], yj.decode(OUTPUT, grid)[1])


@pytest.mark.parametrize("size", [0, 2.5, 10**6])
def test_grid_rejects_invalid_size(size):
    with pytest.raises(yj.UserError, match=r"grid\.size .* must be an integer from 1"):
        yj.Grid(size)
