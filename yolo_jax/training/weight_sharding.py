"""How the trained weights and the optimizer's state are divided among devices. docs/scaling.md describes the result.

Each device stores and updates a shard of every large array. A step all-gathers the weights and reduce-scatters their
gradients, except for a very large dense layer: its kernel stays in place, and its much smaller input moves instead.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from yolo_jax.models.layers import Dense
from yolo_jax.ops.fast import sharded_matrices
from yolo_jax.runtime import devices

MIN_MODEL_PARALLEL_SIZE = 1 << 23  # In elements of a dense layer's kernel.
ROW_SPEC = PartitionSpec(devices.BATCH_AXIS, None)
COLUMN_SPEC = PartitionSpec(None, devices.BATCH_AXIS)


def get_weight_shardings(arrays: Any, mesh: Mesh) -> Any:
    """Returns the sharding of each leaf of `arrays`. It depends only on the shape, so it suits any optimizer."""
    return jax.tree.map(lambda array: NamedSharding(mesh, _get_weight_spec(array.shape, mesh)), arrays)


def _get_weight_spec(shape: tuple[int, ...], mesh: Mesh) -> PartitionSpec:
    if mesh.size == 1 or math.prod(shape) < sharded_matrices.MIN_SHARDED_SIZE:
        return PartitionSpec()
    # Muon flattens all but the last axis of a convolution's kernel, which preserves only a sharding of that axis.
    axis = int(np.argmax(shape)) if len(shape) == 2 else len(shape) - 1
    if shape[axis] % mesh.size:
        return PartitionSpec()
    return PartitionSpec(*(devices.BATCH_AXIS if index == axis else None for index in range(len(shape))))


def shard_gradients(gradients: dict[str, Array], mesh: Mesh) -> dict[str, Array]:
    """Inside `jit`, shards `gradients` like the weights."""
    return jax.lax.with_sharding_constraint(gradients, get_weight_shardings(gradients, mesh))


def gather_params(params: dict[str, Array], mesh: Mesh) -> dict[str, Array]:
    """Inside `jit`, replicates all of `params` except the kernels of model-parallel layers."""
    replicated = devices.get_replicated_sharding(mesh)
    return {
        path: array
        if _is_model_parallel(path, array.shape, mesh)
        else jax.lax.with_sharding_constraint(array, replicated)
        for path, array in params.items()
    }


def _is_model_parallel(path: str, shape: tuple[int, ...], mesh: Mesh) -> bool:
    is_large_dense = path.startswith(f"params/head/{Dense.stored_name}") and math.prod(shape) >= MIN_MODEL_PARALLEL_SIZE
    return is_large_dense and _get_weight_spec(shape, mesh) == ROW_SPEC


def use_model_parallel_layers(params: dict[str, Array], mesh: Mesh) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which a model-parallel layer's input is sharded by feature, as its kernel's rows are.

    Each device then multiplies the whole batch by its rows of the kernel, and computes only their gradient.
    """
    kernel_paths = [path for path, array in params.items() if _is_model_parallel(path, array.shape, mesh)]
    layer_names = {path.split("/")[-2] for path in kernel_paths}

    def intercept(call_method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name != Dense.apply_affine.__name__ or context.module.name not in layer_names:
            return call_method(*args, **kwargs)
        x, *other_args = args
        # Each pair of constraints is one collective, in the backward pass too.
        x = _constrain(x, ROW_SPEC, COLUMN_SPEC, mesh=mesh)
        return _constrain(call_method(x, *other_args, **kwargs), PartitionSpec(), ROW_SPEC, mesh=mesh)

    return nn.intercept_methods(intercept) if layer_names else contextlib.nullcontext()


def _constrain(x: Array, *specs: PartitionSpec, mesh: Mesh) -> Array:
    for spec in specs:
        x = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
    return x
