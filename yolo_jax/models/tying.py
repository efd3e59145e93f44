"""Conversion between the paper's dense head and its weight-tied form, "dense_tied".

In the tied head, all grid cells share the same few hidden units, and each cell sees only its own features. It
therefore learns from an object in any cell, and runs on a crop of any size. It is a special case of the paper's two
dense layers, whose matrices are then block-diagonal with one copy of the tied kernel per cell.

The B predictors of a cell also share one box. The first predictor is then always the responsible one. With separate,
similar boxes, each predictor would be responsible half of the time, and so would learn half of the confidence.
"""

import math
import mmap

import jax
import numpy as np
from jaxtyping import Float

from yolo_jax import limits
from yolo_jax.models.architectures import DETECTION_CONVS, HIDDEN_UNITS
from yolo_jax.models.network import Head, Network, Variables, flatten_variables, unflatten_variables
from yolo_jax.ops.grid import get_shared_box_columns

TIED_HEAD = "dense_tied"
DENSE_HEAD = "dense"
HEAD_STRIDE = 2  # Trunk features per grid cell, along each axis.
# The dense matrix grows with the square of the grid size, and the tied blocks do not. The limit is 20 times the
# size of the paper's matrix.
MAX_DENSE_MATRIX_SIZE = 2**32
LAST_CONV_LAYER = f"params/head/conv{len(DETECTION_CONVS)}"
HIDDEN_LAYER = "params/head/dense1"
OUTPUT_LAYER = "params/head/output1"


def get_units_per_cell(head: Head) -> int:
    """Returns the number of hidden units per grid cell in the tied form of `head`. It is 0 if the grid is too fine."""
    return _get_hidden_unit_count(head) // head.grid.size**2


def untie_dense_weights(network: Network, variables: Variables) -> tuple[Network, Variables]:
    """Expands a tied head into the paper's two dense layers.

    Args:
      network: a network with a "dense_tied" head.
      variables: its variables.

    Returns:
      The network with a "dense" head, and variables with which it computes the same function. Hidden units that belong
      to no cell (4096 is not a multiple of 49) have zero weights.

    Raises:
      UserError: if the hidden matrix would have more than MAX_DENSE_MATRIX_SIZE elements.
    """
    head = network.head
    arrays = flatten_variables(variables)
    cell_count = head.grid.size**2
    unit_count = _get_hidden_unit_count(head)
    _, output_columns = get_shared_box_columns(head.output_layer_grid)

    hidden_kernel, hidden_bias = _get_layer_arrays(arrays, HIDDEN_LAYER)
    output_kernel, output_bias = _get_layer_arrays(arrays, OUTPUT_LAYER)
    hidden_shape = (cell_count * len(hidden_kernel), unit_count)
    output_shape = (unit_count, cell_count * head.output_layer_grid.depth)
    limits.validate_limit(MAX_DENSE_MATRIX_SIZE, math.prod(hidden_shape), "The size of the untied hidden matrix")
    dense_arrays = {
        f"{HIDDEN_LAYER}/kernel": _build_block_diagonal(hidden_kernel, cell_count, hidden_shape),
        f"{HIDDEN_LAYER}/bias": _tile_bias(hidden_bias, cell_count, unit_count),
        f"{OUTPUT_LAYER}/kernel": _build_block_diagonal(output_kernel[:, output_columns], cell_count, output_shape),
        f"{OUTPUT_LAYER}/bias": np.tile(output_bias[output_columns], cell_count),
    }
    # On the CPU backend the JAX array aliases the page-aligned host buffer, so the zeros still take no memory.
    arrays |= jax.device_put(dense_arrays, may_alias=True)
    return _replace_head_kind(network, DENSE_HEAD), unflatten_variables(arrays)


def tie_dense_weights(network: Network, variables: Variables) -> tuple[Network, Variables] | None:
    """Inverts `untie_dense_weights`. It runs in NumPy, and allocates nothing as large as the dense matrices.

    Args:
      network: any network.
      variables: its variables, as concrete arrays.

    Returns:
      The equivalent network with a "dense_tied" head and its variables, or None if the head is not "dense" or its
      weights are not exactly tied.
    """
    head = network.head
    units_per_cell = get_units_per_cell(head)
    if head.kind != DENSE_HEAD or units_per_cell == 0:
        return None
    arrays = flatten_variables(variables)
    cell_count = head.grid.size**2
    channel_count = arrays[f"{LAST_CONV_LAYER}/kernel"].shape[-1]
    if len(arrays[f"{HIDDEN_LAYER}/kernel"]) != cell_count * channel_count:
        return None  # The feature map is not S x S.

    # The output layer is checked first: it is 30 times smaller, and rejects any untied head.
    distinct_columns, output_columns = get_shared_box_columns(head.output_layer_grid)
    output_kernel, output_bias = _get_layer_arrays(arrays, OUTPUT_LAYER)
    tied_output_kernel = output_kernel[:units_per_cell, distinct_columns]
    tied_output_bias = output_bias[distinct_columns]
    if not np.array_equal(output_bias, np.tile(tied_output_bias[output_columns], cell_count)):
        return None
    if not _is_block_diagonal(output_kernel, tied_output_kernel[:, output_columns], cell_count):
        return None

    hidden_kernel, hidden_bias = _get_layer_arrays(arrays, HIDDEN_LAYER)
    tied_hidden_kernel = hidden_kernel[:channel_count, :units_per_cell].copy()  # A view would retain the matrix.
    tied_hidden_bias = hidden_bias[:units_per_cell]
    if not np.array_equal(hidden_bias, _tile_bias(tied_hidden_bias, cell_count, len(hidden_bias))):
        return None
    if not _is_block_diagonal(hidden_kernel, tied_hidden_kernel, cell_count):
        return None

    arrays |= {
        f"{HIDDEN_LAYER}/kernel": tied_hidden_kernel,
        f"{HIDDEN_LAYER}/bias": tied_hidden_bias,
        f"{OUTPUT_LAYER}/kernel": tied_output_kernel,
        f"{OUTPUT_LAYER}/bias": tied_output_bias,
    }
    return _replace_head_kind(network, TIED_HEAD), unflatten_variables(arrays)


def _get_hidden_unit_count(head: Head) -> int:
    return max(1, round(HIDDEN_UNITS * head.width))


def _get_layer_arrays(arrays: Variables, layer: str) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(arrays[f"{layer}/kernel"]), np.asarray(arrays[f"{layer}/bias"])


def _replace_head_kind(network: Network, kind: str) -> Network:
    return Network(network.trunk, network.head.copy(kind=kind, parent=None))


def _tile_bias(bias: Float[np.ndarray, " units"], cell_count: int, length: int) -> Float[np.ndarray, " length"]:
    return np.pad(np.tile(bias, cell_count), (0, length - cell_count * len(bias)))


def _get_diagonal_blocks(matrix: np.ndarray, block_shape: tuple[int, ...], block_count: int) -> list[np.ndarray]:
    """Returns views of the first `block_count` blocks on the diagonal of `matrix`."""
    rows, columns = block_shape
    return [matrix[i * rows : (i + 1) * rows, i * columns : (i + 1) * columns] for i in range(block_count)]


def _build_block_diagonal(
    block: Float[np.ndarray, "i o"], block_count: int, shape: tuple[int, int]
) -> Float[np.ndarray, "I O"]:
    # A private anonymous mapping reads as zeros, and only the pages that are written become resident: a quarter of the
    # paper's 822 MB. np.zeros requests huge pages, and the diagonal touches every one of those.
    buffer = mmap.mmap(-1, math.prod(shape) * np.dtype(np.float32).itemsize, access=mmap.ACCESS_COPY)
    matrix = np.frombuffer(buffer, np.float32).reshape(shape)
    for diagonal_block in _get_diagonal_blocks(matrix, block.shape, block_count):
        diagonal_block[...] = block
    return matrix


def _is_block_diagonal(matrix: Float[np.ndarray, "I O"], block: Float[np.ndarray, "i o"], block_count: int) -> bool:
    """Returns whether `matrix` has `block_count` copies of `block` on its diagonal and zeros elsewhere."""
    diagonal_blocks = _get_diagonal_blocks(matrix, block.shape, block_count)
    if not all(np.array_equal(diagonal_block, block) for diagonal_block in diagonal_blocks):
        return False
    return bool(np.count_nonzero(matrix) == block_count * np.count_nonzero(block))
