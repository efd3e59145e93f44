import flax.linen as nn
import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.commands import create_smooth_image
from tests.support.factories import create_tiny_detector

IMAGE = np.asarray(create_smooth_image())


class CustomTrunk(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.relu(nn.BatchNorm(not train)(nn.Conv(8, (4, 4), strides=4)(x)))


def test_detector_accepts_custom_trunk():
    network = yj.Network(CustomTrunk(), yj.Head("dense_tiny", width=0.02, grid=yj.Grid(3, 2, 2)))
    variables = jax.jit(network.init)(jax.random.key(0), np.zeros((1, 32, 32, 3), np.float32))
    assert set(variables) == {"params", "batch_stats"}
    detector = yj.Detector(variables, network, 32, ["a", "b"])
    images = np.stack([IMAGE[:32, :32]] * 2)
    expected = jax.jit(network.apply)(variables, images / np.float32(127.5) - 1)
    np.testing.assert_allclose(yj.forward(yj.prepare(detector), images), expected, atol=1e-5)
    assert yj.features(detector, images).shape == (2, 8, 8, 8)


def test_default_network_is_paper_architecture():
    shapes = jax.eval_shape(yj.Network().init, jax.random.key(0), jax.ShapeDtypeStruct((1, 448, 448, 3), "float32"))
    assert set(shapes) == {"params", "batch_stats"}
    assert shapes["params"]["head"]["dense1"]["kernel"].shape == (7 * 7 * 1024, 4096)


def test_forward_supports_jvp_grad_and_hessian():
    detector = create_tiny_detector(width=0.5, size=48)
    images = IMAGE[None, :48, :48] / np.float32(255)
    direction = np.random.default_rng(1).standard_normal(images.shape, np.float32)

    def compute_squared_norm(step_size):
        return (yj.forward(detector, images + step_size[0] * direction) ** 2).sum()

    @jax.jit
    def compute_derivatives(step_size):
        derivatives = [transform(compute_squared_norm)(step_size) for transform in (jax.jacfwd, jax.grad, jax.hessian)]
        _, tangent = jax.jvp(lambda x: yj.forward(detector, x), (images + step_size[0],), (direction,))
        return *derivatives, tangent

    forward_gradient, reverse_gradient, hessian, tangent = compute_derivatives(np.zeros(1, np.float32))
    assert float(forward_gradient[0]) == pytest.approx(float(reverse_gradient[0]), rel=1e-3)
    # The network is piecewise linear, so only the square contributes to the second derivative.
    assert float(hessian[0, 0]) == pytest.approx(2 * float((tangent**2).sum()), rel=1e-3)


def test_with_input_size_keeps_box_sizes_in_pixels():
    detector = create_tiny_detector(head="conv", grid=yj.Grid(2, 1, 4))
    # Every cell then predicts a box of 8 x 8 pixels: a quarter of the original input size.
    output_layer = detector.variables["params"]["head"]["output1"]
    output_layer.update(kernel=0 * output_layer["kernel"], bias=np.full(9, 0.5, np.float32))
    resized = yj.with_input_size(detector, 64)
    boxes, _ = yj.decode(yj.forward(resized, np.zeros((8, 8, 3), np.uint8)), resized.grid)
    np.testing.assert_allclose(64 * (boxes[:, 2:] - boxes[:, :2]), np.full((16, 2), 8), rtol=1e-5)


def test_with_input_size_rejects_dense_head(detector):
    with pytest.raises(yj.UserError, match=r"input.size"):
        yj.with_input_size(detector, 64)
