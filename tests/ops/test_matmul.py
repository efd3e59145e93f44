import jax
import numpy as np
import pytest

from yolo_jax.ops.fast.dense import QuantizedMatrix, TransposedMatrix, apply_dense, quantize_int8
from yolo_jax.ops.matmul import mixed_precision_einsum


def create_operands(row_count):
    rng = np.random.default_rng(0)
    return rng.standard_normal((row_count, 64), np.float32), rng.standard_normal((64, 9), np.float32)


@pytest.mark.parametrize("row_count", [1, 5, 40])
def test_apply_dense_with_transposed_matrix(row_count):
    x, matrix = create_operands(row_count)
    np.testing.assert_allclose(jax.jit(apply_dense)(x, TransposedMatrix(matrix.T)), x @ matrix, atol=1e-5)


@pytest.mark.parametrize("row_count", [1, 5, 40])
def test_apply_dense_int8_error_is_relative_to_row_and_column_norms(row_count):
    x, matrix = create_operands(row_count)
    x *= np.logspace(-3, 3, row_count)[:, None]
    matrix *= np.logspace(3, -3, 9)[None]
    actual = jax.jit(lambda x, matrix: apply_dense(x, QuantizedMatrix(*quantize_int8(matrix, 0))))(x, matrix)
    norms = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(matrix, axis=0))
    assert 0 < np.abs((np.asarray(actual) - x @ matrix) / norms).max() < 0.005


def test_mixed_precision_einsum_gradient_multiplies_in_bfloat16():
    x, matrix = (np.random.default_rng(0).standard_normal(shape).astype("bfloat16") for shape in ((8, 16), (16, 4)))
    grad_fn = jax.jit(jax.grad(lambda x, matrix: (mixed_precision_einsum("pi,io->po", x, matrix) ** 2).sum(), (0, 1)))
    matmul_lines = [line for line in grad_fn.lower(x, matrix).as_text().splitlines() if "dot_general" in line]
    assert len(matmul_lines) == 3
    assert not any("f32" in line.split("->")[0] for line in matmul_lines)
    for actual, expected in zip(grad_fn(x, matrix), grad_fn(np.float32(x), np.float32(matrix)), strict=True):
        np.testing.assert_allclose(np.float32(actual), expected, atol=0.01 * np.abs(np.asarray(expected)).max())
