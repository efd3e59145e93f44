import jax
import numpy as np
from hypothesis import given

import yolo_jax as yj
from tests.support import reference_ops, strategies

jit_box_iou = jax.jit(yj.box_iou)


@given(strategies.BOXES)
def test_box_iou_matches_reference_for_numpy_and_jax(boxes):
    expected = [[reference_ops.compute_iou(a, b) for b in boxes] for a in boxes]
    for box_iou in (yj.box_iou, jit_box_iou):
        np.testing.assert_allclose(box_iou(boxes[:, None], boxes[None]), expected, atol=1e-6)
