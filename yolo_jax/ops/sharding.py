"""Support for sharded inputs. The other modules are written for one device, and have no sharding annotations.

- Auto mesh axes: XLA partitions the computation along the batch.
- Explicit mesh axes: each entry point turns them into Auto axes, with `call_with_auto_axes`, and shards its results
  like its input batch.
- Manual mesh axes (`shard_map`): each device runs the one-device code. A loop carry needs `match_varying_axes`.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def with_auto_axes[**P, R](*batch_names: str, example_rank: int) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Returns a decorator that applies `call_with_auto_axes`. Use it inside `jax.jit`.

    Args:
      batch_names: the names of the arguments whose arrays have the leading batch dimensions that every result has. The
        results are sharded like the first of these arrays.
      example_rank: the number of dimensions of that first array after its batch dimensions.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
            options = signature.bind(*args, **kwargs).arguments
            batches = [options.pop(name) for name in batch_names]
            batch_spec = get_batch_spec(batches, example_rank)

            def call(batches: list[Any], options: dict[str, Any]) -> R:
                return function(**dict(zip(batch_names, batches, strict=True)), **options)  # type: ignore[call-arg]

            if any(axes is not None for axes in tuple(batch_spec)[1:]):
                call = _with_flat_batch(call, jax.tree.leaves(batches)[0], len(batch_spec))
            return call_with_auto_axes(call, (batches, options), {}, batch_spec)

        return wrapper

    return decorate


def _with_flat_batch(function: Callable[..., Any], array: jax.Array, batch_rank: int) -> Any:
    """Wraps `function(batches, options)` so that it gets one batch dimension, in which each shard is contiguous.

    A row-major flattening of a batch that is sharded on an inner dimension would make XLA gather it.
    """
    batch_shape = array.shape[:batch_rank]
    shard_shape = jax.typeof(array).sharding.shard_shape(array.shape)[:batch_rank]
    # Each batch dimension is split into (shard index, index within the shard), and the shard indices move to the front.
    shard_counts = [size // shard_size for size, shard_size in zip(batch_shape, shard_shape, strict=True)]
    split_shape = [size for pair in zip(shard_counts, shard_shape, strict=True) for size in pair]
    split_axes, front_axes = range(0, 2 * batch_rank, 2), range(batch_rank)

    def flatten_batch(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x.reshape(*split_shape, *x.shape[batch_rank:]), split_axes, front_axes)
        return jax.lax.collapse(x, 0, 2 * batch_rank)

    def unflatten_batch(x: jax.Array) -> jax.Array:
        example_shape = x.shape[1:]
        x = jnp.moveaxis(x.reshape(*shard_counts, *shard_shape, *example_shape), front_axes, split_axes)
        return x.reshape(*batch_shape, *example_shape)

    def wrapper(batches: Any, options: Any) -> Any:
        return jax.tree.map(unflatten_batch, function(jax.tree.map(flatten_batch, batches), options))

    return wrapper


def get_batch_spec(batch: Any, example_rank: int) -> PartitionSpec:
    """Returns the Explicit sharding of the first array in `batch`, without its last `example_rank` dimensions."""
    array = next(iter(jax.tree.leaves(batch)), None)
    if not isinstance(array, jax.Array):
        return PartitionSpec()
    return PartitionSpec(*tuple(jax.typeof(array).sharding.spec)[:-example_rank])


def call_with_auto_axes[R](function: Callable[..., R], args: Any, kwargs: Any, out_specs: Any) -> R:
    """Calls `function(*args, **kwargs)` with the Explicit axes of the arguments' mesh, if any, changed to Auto.

    With Explicit axes, JAX rejects each reshape, gather and scan whose output sharding is ambiguous. With Auto axes,
    XLA infers those shardings.

    Args:
      function: any function. It must not close over arrays that are on the mesh.
      args, kwargs: its arguments. Leaves that are not JAX arrays are passed unchanged.
      out_specs: a pytree prefix of the result, with a `PartitionSpec` at each leaf.

    Returns:
      The result, sharded by `out_specs` over the Explicit axes.
    """
    leaves, treedef = jax.tree.flatten((args, kwargs))
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    mesh = _get_mesh(arrays)
    if not mesh.explicit_axes:
        return function(*args, **kwargs)

    def call_with_arrays(arrays: dict[int, jax.Array]) -> R:
        args, kwargs = jax.tree.unflatten(treedef, [arrays.get(index, leaf) for index, leaf in enumerate(leaves)])
        return function(*args, **kwargs)

    out_sharding = jax.tree.map(lambda spec: NamedSharding(mesh, spec), out_specs)
    # Outside jit, `auto_axes` would require the caller to be in `jax.set_mesh`.
    return jax.jit(jax.sharding.auto_axes(call_with_arrays, axes=mesh.explicit_axes, out_sharding=out_sharding))(arrays)


def get_max_shard_count(batch: jax.Array) -> int:
    """Returns a multiple of the number of shards that XLA may split the first dimension of `batch` into.

    The actual number is unknown during tracing. It is 1 on a single device, and inside a `shard_map` over all axes.
    """
    if jax.export.is_symbolic_dim(batch.shape[0]):
        return 1
    mesh = _get_mesh(batch)
    # With `jax.jit(in_shardings=...)`, an array is sharded although its type has no mesh.
    device_count = jax.device_count() if mesh.empty else math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
    return math.gcd(batch.shape[0], device_count)


def match_varying_axes[T](tree: T, inputs: Any) -> T:
    """Inside `shard_map`, marks each array of `tree` as varying over the mesh axes that any of `inputs` varies over.

    A loop's initial carry must have the type of its final carry, which depends on `inputs`.
    """
    input_axes = frozenset[Any]().union(*map(_get_varying_axes, jax.tree.leaves(inputs)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(input_axes - _get_varying_axes(x)), to="varying"), tree)


def is_readable_on_host(x: Any) -> bool:
    """Returns whether `np.asarray(x)` works: `x` is not a tracer, and this process has all of its values."""
    if not isinstance(x, jax.Array):
        return True
    return not isinstance(x, jax.core.Tracer) and (x.is_fully_addressable or x.is_fully_replicated)


def _get_varying_axes(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def _get_mesh(arrays: Any) -> AbstractMesh:
    """Returns the context's mesh, or else that of the first of `arrays` that has one, or else the empty mesh."""
    context_mesh = jax.sharding.get_abstract_mesh()
    meshes = [context_mesh, *(jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))]
    return next((mesh for mesh in meshes if not mesh.empty), context_mesh)
