"""Divides a computation on a stack of matrices evenly among the devices of a one-axis mesh.

Each device gets whole matrices if their number allows it. Otherwise a group of devices shares each matrix by rows: of
4 matrices on 8 devices, each device gets half of one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array, Float

MIN_SHARDED_SIZE = 1 << 16  # In elements. For a smaller array, a collective takes longer than the work that it saves.
MAX_GROUP_SIZE = 8  # A group communicates often, so it should be within one host.
MIN_SHARED_COLUMNS = 512  # A narrower matrix goes to one device: its work is less than a group's latency.


class DeviceGroup(NamedTuple):
    """`size` consecutive devices on the mesh axis `axis_name`. For a single device, each method is the identity."""

    size: int = 1
    axis_name: str = ""

    def sum(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Returns the sum of `x` over the group."""
        return x if self.size == 1 else jax.lax.psum(x, self.axis_name, axis_index_groups=self.list_groups())

    def take_rows(self, x: Float[Array, "*stack rows columns"]) -> Float[Array, "*stack local_rows columns"]:
        """Returns this device's shard of the rows of `x`."""
        if self.size == 1:
            return x
        row_count = x.shape[-2] // self.size
        start = jax.lax.axis_index(self.axis_name) % self.size * row_count
        return jax.lax.dynamic_slice_in_dim(x, start, row_count, x.ndim - 2)

    def gather_rows(self, x: Float[Array, "*stack local_rows columns"]) -> Float[Array, "*stack rows columns"]:
        """Inverts `take_rows`."""
        if self.size == 1:
            return x
        return jax.lax.all_gather(x, self.axis_name, axis_index_groups=self.list_groups(), axis=x.ndim - 2, tiled=True)

    def list_groups(self) -> list[list[int]]:
        """Returns the device indices of each group on the axis."""
        return np.arange(jax.lax.axis_size(self.axis_name)).reshape(-1, self.size).tolist()


SINGLE_DEVICE = DeviceGroup()


def map_sharded_matrices(
    function: Callable[[Array, DeviceGroup], Array], matrices: Float[Array, "stack rows columns"], mesh: AbstractMesh
) -> Float[Array, "stack rows columns"]:
    """Returns `function(matrices, SINGLE_DEVICE)`, computed in equal parts by the devices of `mesh`.

    Args:
      function: maps this device's rows of its group's matrices, and that group, to the same rows of the result. Rows
        of zeros, and the order of the rows, must not affect the other rows.
      matrices: the stack.
      mesh: a mesh with one axis, or the empty mesh.
    """
    matrix_count, row_count, column_count = matrices.shape
    if mesh.size <= 1 or row_count * column_count < MIN_SHARDED_SIZE:
        return function(matrices, SINGLE_DEVICE)
    (axis_name,) = mesh.axis_names
    group_size = math.gcd(mesh.size // math.gcd(matrix_count, mesh.size), MAX_GROUP_SIZE, column_count)
    group = DeviceGroup(group_size if column_count >= MIN_SHARED_COLUMNS else 1, axis_name)

    def compute_shard(x: Array) -> Array:
        # A device starts with some rows of every matrix, and exchanges them with one device of each other group.
        peers = np.transpose(group.list_groups()).tolist()
        x = jax.lax.all_to_all(x, axis_name, split_axis=0, concat_axis=1, axis_index_groups=peers, tiled=True)
        x = function(x, group)
        return jax.lax.all_to_all(x, axis_name, split_axis=1, concat_axis=0, axis_index_groups=peers, tiled=True)

    group_count, spec = mesh.size // group.size, PartitionSpec(None, axis_name)
    padded_matrices = jnp.pad(matrices, ((0, -matrix_count % group_count), (0, -row_count % mesh.size), (0, 0)))
    results = jax.shard_map(compute_shard, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(padded_matrices)
    return results[:matrix_count, :row_count]
