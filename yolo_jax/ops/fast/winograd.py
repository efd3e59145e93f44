"""Winograd convolution F(4 x 4, 3 x 3) (Lavin and Gray 2016), which needs a quarter of the multiplications.

Each 6 x 6 input tile and the kernel are transformed to 36 points. The points are multiplied by one batched matmul over
the channels, and the result is transformed to a 4 x 4 output tile.
"""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from yolo_jax.ops.fast.dense import Matrix, TransposedMatrix, apply_dense, apply_transposed
from yolo_jax.ops.matmul import mixed_precision_einsum

OUTPUT_TILE = 4  # Side lengths, in pixels.
INPUT_TILE = OUTPUT_TILE + 2
# These amplify rounding errors half as much as the usual 0, +-1 and +-2.
INTERPOLATION_POINTS = (0.0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)


def _build_vandermonde(coefficient_count: int) -> Float[np.ndarray, "points coefficients"]:
    """Returns the matrix that evaluates a polynomial at `INTERPOLATION_POINTS` and at infinity."""
    finite_rows = np.vander(INTERPOLATION_POINTS, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


# B^T, G and A^T in the paper's notation.
INPUT_TRANSFORM = np.linalg.inv(_build_vandermonde(INPUT_TILE)).T.round(12)
KERNEL_TRANSFORM = _build_vandermonde(3)
OUTPUT_TRANSFORM = _build_vandermonde(OUTPUT_TILE).T


def transform_kernel(kernel: Float[Array, "3 3 inputs outputs"]) -> Float[Array, "36 inputs outputs"]:
    """Returns `kernel` in the Winograd domain, computed in float32 and cast back to its dtype."""
    flat_kernel = kernel.reshape(9, *kernel.shape[2:]).astype(jnp.float32)
    return _transform_2d(KERNEL_TRANSFORM, flat_kernel).astype(kernel.dtype)


def convolve(
    x: Float[Array, "N H W inputs"], kernel: Float[Array, "3 3 inputs outputs"]
) -> Float[Array, "N H W outputs"]:
    """Convolves `x` with `kernel` at stride 1 with padding 1."""
    return convolve_transformed(x, transform_kernel(kernel))


def convolve_transformed(x: Float[Array, "N H W inputs"], kernel: Matrix) -> Float[Array, "N H W outputs"]:
    """Computes `convolve` from the result of `transform_kernel`. The transforms run in float32 for any `x.dtype`."""
    points = _transform_input(x.astype(jnp.float32)).astype(x.dtype)
    if isinstance(kernel, TransposedMatrix):
        # Transpose after the output transform, which leaves 16 of 36 values. `_transform_2d` would merge the tile axis,
        # which may be sharded, into the channel axis.
        products = apply_transposed(points, kernel)
        matrix = jnp.asarray(np.kron(OUTPUT_TRANSFORM, OUTPUT_TRANSFORM), products.dtype)
        tiles = mixed_precision_einsum("oi,ict->oct", matrix, products).mT
    else:
        tiles = _transform_2d(OUTPUT_TRANSFORM, apply_dense(points, kernel))
    return _join_tiles(tiles, x.shape[:3]).astype(x.dtype)


def _count_tiles(length: int) -> int:
    return -(-length // OUTPUT_TILE)


@jax.custom_jvp
def _transform_input(x: Float[Array, "N H W C"]) -> Float[Array, "36 tiles C"]:
    _, height, width, channels = x.shape
    tiled_height = _count_tiles(height) * OUTPUT_TILE
    tiled_width = _count_tiles(width) * OUTPUT_TILE
    x = jnp.pad(x, ((0, 0), (1, tiled_height + 1 - height), (1, tiled_width + 1 - width), (0, 0)))
    rows = [x[:, i : i + tiled_height - OUTPUT_TILE + 1 : OUTPUT_TILE] for i in range(INPUT_TILE)]
    x = jnp.stack(_apply_sparse_matrix(INPUT_TRANSFORM, rows))
    columns = [x[:, :, :, i : i + tiled_width - OUTPUT_TILE + 1 : OUTPUT_TILE] for i in range(INPUT_TILE)]
    x = jnp.stack(_apply_sparse_matrix(INPUT_TRANSFORM, columns), 1)
    return x.reshape(INPUT_TILE**2, -1, channels)


@_transform_input.defjvp
def _transform_input_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Computes the same linear map without strided slices, whose transposes are slow on a CPU."""
    batch_size, height, width, channels = primals[0].shape
    row_count, column_count = _count_tiles(height) + 1, _count_tiles(width) + 1
    bottom_padding = row_count * OUTPUT_TILE - height - 1
    right_padding = column_count * OUTPUT_TILE - width - 1
    x = jnp.pad(tangents[0], ((0, 0), (1, bottom_padding), (1, right_padding), (0, 0)))
    x = x.reshape(batch_size, row_count, OUTPUT_TILE, column_count, OUTPUT_TILE, channels)
    # Along each axis, an input tile is a block of 4 pixels followed by the first 2 pixels of the next block.
    current_block = slice(-1), slice(OUTPUT_TILE)
    next_block = slice(1, None), slice(INPUT_TILE - OUTPUT_TILE)
    bands = [
        jnp.concatenate([x[:, *rows, *current_block], x[:, *rows, *next_block]], 4)
        for rows in (current_block, next_block)
    ]
    tiles = jnp.concatenate(bands, 2).transpose(2, 4, 0, 1, 3, 5)
    return _transform_input(*primals), _transform_2d(INPUT_TRANSFORM, tiles.reshape(INPUT_TILE**2, -1, channels))


def _join_tiles(tiles: Float[Array, "16 tiles C"], shape: tuple[int, ...]) -> Float[Array, "N H W C"]:
    batch_size, height, width = shape
    row_count, column_count = _count_tiles(height), _count_tiles(width)
    channels = tiles.shape[-1]
    y = tiles.reshape(OUTPUT_TILE, OUTPUT_TILE, batch_size, row_count, column_count, channels)
    y = y.transpose(2, 3, 0, 4, 1, 5)
    return y.reshape(batch_size, row_count * OUTPUT_TILE, column_count * OUTPUT_TILE, channels)[:, :height, :width]


def _apply_sparse_matrix(matrix: Float[np.ndarray, "outputs inputs"], arrays: Sequence[Array]) -> list[Array]:
    """Multiplies a small sparse `matrix` by a list of `arrays`, as weighted sums that XLA fuses."""
    results = []
    for row in matrix:
        terms = (float(weight) * array for weight, array in zip(row, arrays, strict=True) if weight)
        results.append(functools.reduce(operator.add, terms))
    return results


def _transform_2d(
    matrix: Float[np.ndarray, "outputs inputs"], x: Float[Array, "inputs_squared a b"]
) -> Float[Array, "outputs_squared a b"]:
    """Applies the 1-D transform `matrix` along both tile axes, which are flattened into the first axis of `x`."""
    matrix_2d = jnp.asarray(np.kron(matrix, matrix), x.dtype)
    return mixed_precision_einsum("oi,ip->op", matrix_2d, x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])
