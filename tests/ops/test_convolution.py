import functools

import jax
import numpy as np
import pytest

from yolo_jax.ops.convolution import plain_conv2d
from yolo_jax.ops.fast import convolution, dense
from yolo_jax.ops.fast.convolution import accelerator_conv2d, conv2d, precompute_cpu_kernel

CASES = [  # Height, width, input channels, kernel size, stride, dilation.
    (8, 8, 16, 3, 1, 1), (7, 13, 16, 3, 1, 1), (10, 9, 16, 3, 1, 4), (4, 4, 16, 3, 1, 2), (9, 8, 16, 3, 2, 1),
    (9, 8, 16, 1, 2, 1), (12, 11, 3, 7, 2, 1), (12, 8, 3, 7, 2, 1), (6, 8, 3, 3, 1, 1),
]  # fmt: skip


def compute_output_and_derivatives(convolve, x, kernel):
    """Returns the output of `convolve(x, kernel)`, a JVP, and a VJP for each argument."""
    y, vjp = jax.vjp(convolve, x, kernel)
    _, tangent = jax.jvp(convolve, (x, kernel), (x**2, kernel**2))
    return y, tangent, *vjp(np.random.default_rng(1).standard_normal(y.shape, np.float32))


def assert_matches_plain_conv2d(convolve, x_shape, kernel_shape, stride, dilation):
    rng = np.random.default_rng(0)

    @jax.jit
    def compute_results(x, kernel):
        return [
            compute_output_and_derivatives(functools.partial(function, stride=stride, dilation=dilation), x, kernel)
            for function in (convolve, plain_conv2d)
        ]

    results = compute_results(rng.standard_normal(x_shape, np.float32), rng.standard_normal(kernel_shape, np.float32))
    for actual, expected in zip(*jax.device_get(results), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("height", "width", "channels", "size", "stride", "dilation"), CASES)
def test_conv2d_and_derivatives_match_xla(height, width, channels, size, stride, dilation):
    assert_matches_plain_conv2d(conv2d, (2, height, width, channels), (size, size, channels, 5), stride, dilation)


@pytest.mark.parametrize(("channels", "size"), [(3, 7), (16, 3)])
def test_conv2d_in_chunks_and_parts_matches_xla(channels, size, monkeypatch):
    monkeypatch.setattr(convolution, "MIN_CHUNK_PIXELS", 2 * 8 * 8)
    monkeypatch.setattr(dense, "MMAP_THRESHOLD_BYTES", 0)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    assert_matches_plain_conv2d(conv2d, (6, 8, 8, channels), (size, size, channels, 7), stride=2, dilation=1)


@pytest.mark.parametrize("shape", [(2, 12, 8, 3), (2, 12, 10, 3)])
def test_accelerator_conv2d_and_derivatives_match_xla(shape):
    assert_matches_plain_conv2d(accelerator_conv2d, shape, (7, 7, 3, 5), stride=2, dilation=1)


@functools.partial(jax.jit, static_argnames="dilation")
def convolve_precomputed(x, kernel, dilation=1):
    cpu_kernel = precompute_cpu_kernel(kernel, 1, x.shape[1] * x.shape[2])
    return conv2d(x, kernel, 1, dilation, cpu_kernel)


@pytest.mark.parametrize(("height", "width", "dilation"), [(7, 13, 1), (10, 9, 4), (4, 4, 2)])
def test_conv2d_with_precomputed_kernel_matches_xla(height, width, dilation):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, height, width, 16), np.float32)
    kernel = rng.standard_normal((3, 3, 16, 5), np.float32)
    expected = np.asarray(plain_conv2d(x, kernel, 1, dilation))
    np.testing.assert_allclose(convolve_precomputed(x, kernel, dilation), expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.parametrize("stride", [1, 2])
def test_conv2d_with_transposed_kernel_matches_xla(stride, monkeypatch):
    monkeypatch.setattr(dense, "LARGE_MATRIX_SIZE", 0)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 7, 9, 16), np.float32)
    kernel = rng.standard_normal((3, 3, 16, 5), np.float32)
    cpu_kernel = precompute_cpu_kernel(jax.numpy.asarray(kernel), stride, 7 * 9)
    assert isinstance(cpu_kernel, dense.TransposedMatrix)
    expected = np.asarray(plain_conv2d(x, kernel, stride))
    np.testing.assert_allclose(conv2d(x, kernel, stride, 1, cpu_kernel), expected, atol=2e-5 * np.abs(expected).max())


def test_conv2d_bfloat16_error_is_small():
    rng = np.random.default_rng(0)
    x, kernel = (rng.standard_normal(shape).astype("bfloat16") for shape in ((2, 12, 12, 32), (3, 3, 32, 8)))
    expected = np.asarray(plain_conv2d(np.float32(x), np.float32(kernel)))
    assert np.std(np.float32(convolve_precomputed(x, kernel)) - expected) < 0.015 * np.std(expected)


def test_conv2d_pads_both_sides_at_stride_2():
    y = conv2d(np.ones((1, 4, 4, 1), np.float32), np.ones((3, 3, 1, 1)), 2)
    assert np.asarray(y)[0, :, :, 0].tolist() == [[4, 6], [6, 9]]


def test_conv2d_lowers_to_full_precision_convolution_on_cuda():
    traced = jax.jit(conv2d).trace(np.ones((2, 8, 8, 16), np.float32), np.ones((3, 3, 16, 4), np.float32))
    cuda_text, cpu_text = (traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cuda", "cpu"))
    assert "stablehlo.convolution" in cuda_text
    assert "HIGHEST" in cuda_text
    assert "dot_general" not in cuda_text
    assert "stablehlo.convolution" not in cpu_text
