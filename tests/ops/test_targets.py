import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import yolo_jax as yj
from tests.support import reference_ops, strategies


@given(strategies.BOXES, strategies.VALID_MASKS, st.sampled_from([0.0, 1.5]))
def test_grid_targets_matches_reference(boxes, valid, radius):
    targets = yj.grid_targets(yj.Objects(boxes, np.arange(6), valid), yj.Grid(4, 2, 6), radius, core=1.0)
    actual = np.where(targets.occupied, targets.labels, -1)
    assert actual.tolist() == reference_ops.assign_cells(boxes, valid, 4, radius)


def test_grid_targets_prefers_first_valid_object():
    objects = yj.Objects(np.float32([[0.1, 0.1, 0.2, 0.2]] * 6), np.arange(6), np.arange(6) > 0)
    targets = jax.device_get(yj.grid_targets(objects, yj.Grid(4, 2, 6), 0.0, core=1.0))
    assert targets.occupied.sum() == 1
    assert targets.labels[0, 0] == 1


def test_grid_targets_radius_prefers_smaller_object_except_in_center_cells():
    boxes = np.float32([[0.05, 0.05, 0.95, 0.95], [0.3, 0.3, 0.5, 0.7]])  # Centered in cells (5, 5) and (5, 4).
    objects = yj.Objects(boxes, np.arange(2), np.ones(2, bool))
    targets = jax.device_get(yj.grid_targets(objects, yj.Grid(10, 2, 2), radius=2.0))
    object_indices = np.where(targets.occupied, targets.labels, -1)
    assert object_indices[4, 2:8].tolist() == [-1, 1, 1, 0, 0, -1]
    assert object_indices[5, 5] == 0
    assert targets.cells[5, 4] == (object_indices == 1).sum()
