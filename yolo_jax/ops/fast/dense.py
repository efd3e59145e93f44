"""Multiplication by a weight matrix that is stored plain, transposed or quantized.

On a CPU, XLA repacks the right operand of a matmul on every call, which is slow for a large matrix and few rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

from yolo_jax.ops.matmul import mixed_precision_einsum

LARGE_MATRIX_SIZE = 1 << 22  # In elements.
MMAP_THRESHOLD_BYTES = 1 << 25  # glibc maps a larger buffer anew on each allocation, so all of its pages fault.


class TransposedMatrix(NamedTuple):
    """A transposed weight matrix. As the left operand it is not repacked; the small input is repacked instead."""

    matrix: Float[Array, "*stack outputs inputs"]


class QuantizedMatrix(NamedTuple):
    """An int8 weight matrix with one scale per output channel."""

    matrix: Int8[Array, "inputs outputs"]
    scale: Float[Array, "1 outputs"]


Matrix = Float[Array, "*stack inputs outputs"] | TransposedMatrix | QuantizedMatrix


def is_large_matrix(matrix: Array | jax.ShapeDtypeStruct) -> bool:
    """Returns whether `matrix` is worth storing as a `TransposedMatrix`."""
    return bool(matrix.size > LARGE_MATRIX_SIZE)


def transpose_if_large(matrix: Float[Array, "*stack inputs outputs"]) -> Array | TransposedMatrix:
    """Returns `matrix` as a `TransposedMatrix` if it is large, and otherwise unchanged."""
    return TransposedMatrix(matrix.mT) if is_large_matrix(matrix) else matrix


def quantize_int8(x: Float[Array, "rows columns"], axis: int) -> tuple[Int8[Array, "rows columns"], Array]:
    """Returns the symmetric int8 quantization of `x` and its scales, computed from the maximum along `axis`."""
    x = x.astype(jnp.float32)
    scale = jnp.maximum(jnp.abs(x).max(axis, keepdims=True), 1e-12) / 127
    return jax.lax.round(x * (1 / scale), jax.lax.RoundingMethod.TO_NEAREST_EVEN).astype(jnp.int8), scale


def apply_dense(x: Float[Array, "*stack N inputs"], weights: Matrix) -> Float[Array, "*stack N outputs"]:
    """Returns `x @ weights` in float32. It multiplies in the dtype of `x`, or in int8 for a `QuantizedMatrix`."""
    if isinstance(weights, QuantizedMatrix):
        x, row_scale = quantize_int8(x, 1)
        return jnp.matmul(x, weights.matrix, preferred_element_type=jnp.int32) * row_scale * weights.scale
    if isinstance(weights, TransposedMatrix):
        return apply_transposed(x, weights).mT
    return mixed_precision_einsum("...pi,...io->...po", x, weights)


def apply_dense_in_parts(
    x: Float[Array, "N inputs"], matrix: Float[Array, "inputs outputs"], part_count: int
) -> Float[Array, "N outputs"]:
    """Computes `apply_dense`, as a sum of `part_count` products if repacking `matrix` would cause page faults."""
    if matrix.size * matrix.dtype.itemsize < MMAP_THRESHOLD_BYTES:
        return apply_dense(x, matrix)
    x_parts = x.reshape(x.shape[0], part_count, -1).swapaxes(0, 1)
    products = apply_dense(x_parts, matrix.reshape(part_count, -1, matrix.shape[-1]))
    return jax.lax.optimization_barrier(products).sum(0)


def apply_transposed(x: Float[Array, "*stack N inputs"], weights: TransposedMatrix) -> Float[Array, "*stack outputs N"]:
    """Returns the transpose of `apply_dense(x, weights)`."""
    row_count = x.shape[-2]
    if row_count == 1 and x.dtype == jnp.float32:
        # On a CPU both precisions are float32, but HIGHEST keeps XLA from vectorizing a matrix-vector product.
        y = jnp.matmul(weights.matrix, x.mT, precision=jax.lax.Precision.DEFAULT)
    else:
        x = jnp.concatenate([x, x], -2) if row_count == 1 else x  # In bfloat16, a matmul with two rows is faster.
        y = mixed_precision_einsum("...oi,...pi->...op", weights.matrix, x)
    # Without the barrier, XLA merges a later transpose into the matmul, and the weights are the right operand again.
    return jax.lax.optimization_barrier(y)[..., :row_count]
