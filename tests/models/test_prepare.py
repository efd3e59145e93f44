import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.assertions import assert_trees_close
from tests.support.factories import create_tiny_detector
from yolo_jax.models import layers, prepare
from yolo_jax.models.tying import untie_dense_weights
from yolo_jax.ops.convolution import plain_conv2d
from yolo_jax.ops.fast import dense
from yolo_jax.ops.resize import resize_images

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 40, 56, 3), np.uint8)


def forward_without_fast_paths(detector, images):
    @jax.jit
    def forward(variables, images):
        pixels = resize_images(images / np.float32(255), detector.input_size, "antialiased")
        return detector.network.apply(variables, detector.preprocessing.normalize(pixels))

    with mock.patch.object(layers, "conv2d", plain_conv2d):
        return forward(detector.variables, images)


def count_parameters(detector):
    return sum(leaf.size for leaf in jax.tree.leaves(detector))


@pytest.fixture(scope="module")
def tied_detector():
    return create_tiny_detector("demo", "dense_tied", size=64, width=0.125, grid=yj.Grid(2, 2, 4))


@pytest.fixture(scope="module")
def block_diagonal_detector(tied_detector):
    """The equivalent of `tied_detector` with the paper's dense matrices, as `yj.load` returns it."""
    network, variables = untie_dense_weights(tied_detector.network, tied_detector.variables)
    return dataclasses.replace(tied_detector, network=network, variables=variables)


@pytest.mark.parametrize(
    ("trunk", "head", "size", "tolerance"),
    [("paper", "local", 64, 2e-5), ("resnet18", "conv", 64, 2e-5), ("dinov2_small", "conv_fine", 42, 2e-4)],
)
def test_prepared_forward_matches_plain_network(trunk, head, size, tolerance, monkeypatch, shallow_trunks):
    """A random transformer amplifies rounding errors: 1 ulp in its input changes its output by 3e-5."""
    monkeypatch.setattr(dense, "LARGE_MATRIX_SIZE", 2000)
    monkeypatch.setattr(prepare, "MIN_PER_IMAGE_INPUT_SIZE", 0)
    monkeypatch.setattr(prepare, "MAX_PER_IMAGE_STAGE_PARAMS", 200_000)
    monkeypatch.setattr(jax, "device_count", lambda: 1)  # The per-image loop then has an iteration for each image.
    detector = create_tiny_detector(trunk, head, size, width=0.125, grid=yj.Grid(8, 2, 4))
    expected = forward_without_fast_paths(detector, IMAGES)
    assert_trees_close(yj.forward(yj.prepare(detector), IMAGES), expected, tolerance)


def test_prepare_skips_zeros_of_block_diagonal_head(tied_detector, block_diagonal_detector):
    prepared = yj.prepare(block_diagonal_detector)
    assert count_parameters(prepared) == count_parameters(yj.prepare(tied_detector))
    assert_trees_close(yj.forward(prepared, IMAGES), forward_without_fast_paths(block_diagonal_detector, IMAGES), 2e-5)


def test_prepare_keeps_dense_head_with_one_off_diagonal_weight(block_diagonal_detector):
    detector = jax.tree.map(np.array, block_diagonal_detector)
    detector.variables["params"]["head"]["dense1"]["kernel"][-1, 0] = 0.5
    assert jax.eval_shape(lambda: yj.prepare(detector)).network.head.kind == "dense"


def test_prepare_works_under_jit(block_diagonal_detector):
    detector = jax.device_put(block_diagonal_detector)
    assert jax.jit(yj.prepare).eval_shape(detector).network.head.kind == "dense"  # Traced weights cannot be inspected.
    assert jax.jit(lambda: yj.prepare(detector)).eval_shape().network.head.kind == "dense_tied"


def test_prepare_does_not_retrace(detector):
    yj.prepare(detector)
    with jax.no_tracing():
        assert yj.prepare(detector).is_prepared


def test_prepare_does_not_copy_unchanged_kernels(detector):
    def get_output_kernel(detector):
        return detector.variables["params"]["head"]["output1"]["kernel"]

    detector = jax.device_put(detector)
    assert get_output_kernel(yj.prepare(detector)) is get_output_kernel(detector)


def test_prepare_rejects_int8_for_convolutional_trunk(detector):
    with pytest.raises(yj.UserError, match="DINOv2"):
        yj.prepare(detector, "int8")


def test_prepare_bfloat16_is_close_to_float32(detector):
    actual = np.asarray(yj.forward(yj.prepare(detector, dtype=jax.numpy.bfloat16), IMAGES))
    assert 0 < np.abs(actual - np.asarray(forward_without_fast_paths(detector, IMAGES))).max() < 0.02
