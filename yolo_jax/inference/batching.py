"""Applies a jitted function to a stream of host inputs, in fixed-size batches sharded over the local devices."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from yolo_jax.data.batches import stack_examples
from yolo_jax.runtime import devices
from yolo_jax.runtime.trace_cache import jit_with_trace_cache

CPU_BATCH_SIZE_PER_DEVICE = 8
ACCELERATOR_BATCH_SIZE_PER_DEVICE = 64


def choose_batch_size(input_count: int | None) -> int:
    """Returns a multiple of the local device count, reduced if `input_count` (None if unknown) is below one batch."""
    device_count = jax.local_device_count()
    is_cpu = jax.default_backend() == "cpu"
    size_per_device = CPU_BATCH_SIZE_PER_DEVICE if is_cpu else ACCELERATOR_BATCH_SIZE_PER_DEVICE
    if input_count is not None:
        size_per_device = max(1, min(size_per_device, math.ceil(input_count / device_count)))
    return device_count * size_per_device


def map_batches[Key](
    function: Callable[..., Any],
    weights: Any,
    keyed_inputs: Iterable[tuple[Key, Any]],
    batch_size: int,
    *static_args: Any,
) -> Iterator[tuple[Key, Any]]:
    """Applies `function` to batches of inputs, dispatching each batch before it waits for the previous one.

    Args:
      function: called under `jit` as `function(weights, batch, *static_args)`.
      weights: a pytree, replicated on every local device.
      keyed_inputs: pairs of an arbitrary key and one unbatched input.
      batch_size: a multiple of the local device count. The last batch is padded, so `function` compiles once.
      *static_args: hashable arguments for `function`.

    Yields:
      Each key, in order, with its row of the result as NumPy arrays.
    """
    mesh = devices.create_batch_mesh(jax.local_devices())
    weights = jax.device_put(weights, devices.get_replicated_sharding(mesh))
    pending_batch = None
    for chunk in itertools.batched(keyed_inputs, batch_size, strict=False):
        keys, examples = zip(*chunk, strict=True)
        padding = examples[-1:] * (batch_size - len(examples))
        batch = jax.device_put(stack_examples(examples + padding), devices.get_batch_sharding(mesh))
        results = _apply_sharded(function, mesh, static_args, weights, batch)
        if pending_batch:
            yield from _unbatch_results(*pending_batch)
        pending_batch = keys, results
    if pending_batch:
        yield from _unbatch_results(*pending_batch)


def _unbatch_results[Key](keys: tuple[Key, ...], results: Any) -> Iterator[tuple[Key, Any]]:
    leaves, treedef = jax.tree.flatten(jax.device_get(results))
    for row, key in enumerate(keys):
        yield key, jax.tree.unflatten(treedef, [leaf[row] for leaf in leaves])


@jit_with_trace_cache(static_count=3)
def _apply_sharded(
    function: Callable[..., Any], mesh: Mesh, static_args: tuple[Any, ...], weights: Any, batch: Any
) -> Any:
    # With shard_map, the NMS loop and the per-image loop on CPUs need no communication between devices.
    batch_spec = PartitionSpec(devices.BATCH_AXIS)
    return jax.shard_map(
        lambda weights, shard: function(weights, shard, *static_args),
        mesh=mesh,
        in_specs=(PartitionSpec(), batch_spec),
        out_specs=batch_spec,
        check_vma=False,
    )(weights, batch)
