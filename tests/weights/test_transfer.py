import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.factories import create_tiny_detector
from tests.support.models import create_tied_detector
from yolo_jax.detector import PretrainedTrunk
from yolo_jax.models.network import get_submodule_variables
from yolo_jax.weights.tied_heads import untie_head
from yolo_jax.weights.transfer import transfer_weights

IMAGE = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
NEW_CLASS_NAMES = ("SQUARE", "star", "cross")


def zero_weights(detector):
    return jax.tree.map(np.zeros_like, detector)


def assert_classes_transferred(source, target):
    transferred, summary = transfer_weights(source, zero_weights(target))
    source_output = np.asarray(yj.forward(source, IMAGE))
    output = np.asarray(yj.forward(transferred, IMAGE))
    np.testing.assert_allclose(output[..., [*range(10), 10, 12]], source_output[..., [*range(10), 12, 10]], atol=1e-6)
    assert not output[..., 11].any()
    assert transferred.network == target.network
    assert summary.endswith("for star")


def test_transfer_weights_matches_classes_by_name(detector):
    assert_classes_transferred(detector, create_tiny_detector(names=NEW_CLASS_NAMES))


@pytest.mark.parametrize(("is_source_tied", "is_target_tied"), [(True, True), (False, True), (True, False)])
def test_transfer_weights_keeps_tied_head_for_other_classes(is_source_tied, is_target_tied):
    source = create_tied_detector()
    target = create_tied_detector(names=NEW_CLASS_NAMES)
    assert_classes_transferred(
        source if is_source_tied else untie_head(source), target if is_target_tied else untie_head(target)
    )


def test_transfer_weights_reinitializes_tied_output_for_other_box_count():
    _, summary = transfer_weights(create_tied_detector(), create_tied_detector(grid=yj.Grid(3, 3, 4)))
    assert summary.endswith("; new: head/output1")


def test_transfer_weights_reinitializes_dense_output_for_other_grid(detector):
    _, summary = transfer_weights(detector, create_tiny_detector(grid=yj.Grid(5, 2, 4)))
    assert summary == "kept 6 of 7 layers; new: head/output1"


def test_transfer_weights_keeps_convolutional_head_for_any_grid():
    target = create_tiny_detector(head="conv", size=64, grid=yj.Grid(9, 2, 4))
    _, summary = transfer_weights(create_tiny_detector(head="conv"), target)
    assert "new" not in summary


def test_transfer_weights_copies_trunk_batch_stats(detector):
    trunk_variables = get_submodule_variables(detector.variables, "trunk")
    trunk = PretrainedTrunk(trunk_variables, detector.network.trunk, detector.preprocessing)
    transferred, summary = transfer_weights(trunk, zero_weights(detector))
    jax.tree.map(
        np.testing.assert_array_equal, get_submodule_variables(transferred.variables, "trunk"), trunk_variables
    )
    assert summary.endswith("new: head/conv1, head/conv2, head/output1")
