"""Applies a function to a few images at a time, so that its temporaries are small.

On a CPU, XLA allocates a program's temporaries on every call. Above glibc's threshold of 32 MB that is a new mapping,
which costs a page fault for every 4 kB. Small temporaries also stay in the cache.
"""

from collections.abc import Callable
from typing import Any

import jax

from yolo_jax.ops.sharding import get_max_shard_count


def map_chunks(function: Callable[[jax.Array], Any], batch: jax.Array, min_chunk_size: float) -> Any:
    """Returns `function(batch)`, computed in a loop over equal chunks of the batch.

    Args:
      function: maps a batch to a pytree of batches, and treats each example independently.
      batch: an array whose first axis is the batch. It may be sharded.
      min_chunk_size: the minimum number of examples that a chunk takes from each shard.
    """
    shard_count = get_max_shard_count(batch)
    chunk_count = _count_chunks(batch, min_chunk_size)
    if chunk_count == 1:
        return function(batch)

    def join_chunks(x: jax.Array) -> jax.Array:
        return jax.lax.collapse(x.reshape(chunk_count, shard_count, -1, *x.shape[2:]).swapaxes(0, 1), 0, 3)

    # Each chunk takes examples from every shard, so that no example moves between devices.
    chunks = batch.reshape(shard_count, chunk_count, -1, *batch.shape[1:]).swapaxes(0, 1)
    return jax.tree.map(join_chunks, jax.lax.map(function, jax.lax.collapse(chunks, 1, 3)))


def _count_chunks(batch: jax.Array, min_chunk_size: float) -> int:
    """Returns the number of iterations of `map_chunks`. It is 1 for a symbolic batch size."""
    if jax.export.is_symbolic_dim(batch.shape[0]):
        return 1
    shard_size = len(batch) // max(get_max_shard_count(batch), 1)
    counts = range(2, shard_size + 1)
    return max(
        (count for count in counts if shard_size % count == 0 and shard_size / count >= min_chunk_size), default=1
    )
