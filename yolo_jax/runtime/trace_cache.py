"""An on-disk cache of tracing results. JAX's compilation cache is keyed by the traced program, so it cannot skip that.

A key covers the arguments, the package's source files and JAX's version and settings, but no code outside the package.
The cache is therefore enabled only by the commands that run no user code.
"""

import contextlib
import contextvars
import functools
import hashlib
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from compression import zstd
from pathlib import Path
from typing import Any

import jax
import jaxlib

from yolo_jax.errors import UserError
from yolo_jax.runtime.cache import get_cache_directory
from yolo_jax.runtime.storage import atomic_write

PACKAGE_DIRECTORY = Path(__file__).parents[1]

_is_enabled = contextvars.ContextVar("is_trace_cache_enabled", default=False)


@contextlib.contextmanager
def enable_trace_cache() -> Iterator[None]:
    """Enables the cache within the block, in the calling thread."""
    with _is_enabled.set(True):
        yield


def cache_shapes[**Parameters](function: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """Decorates a function whose arguments are picklable, and which returns a pytree of `jax.ShapeDtypeStruct`."""

    @functools.wraps(function)
    def get_shapes(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        if not _is_enabled.get():
            return function(*args, **kwargs)

        def export_shapes() -> jax.export.Exported:  # The signature of a constant function stores the pytree.
            return jax.export.export(jax.jit(lambda _: None))(function(*args, **kwargs))

        exported = _load_or_export((function.__qualname__, args, kwargs), export_shapes)
        leaves = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in exported.in_avals]
        (shapes,), _ = jax.tree.unflatten(exported.in_tree, leaves)
        return shapes

    return get_shapes


def jit_with_trace_cache(static_count: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator like `jax.jit`, for a function whose first `static_count` arguments are static.

    If the cache is enabled, the static arguments must be picklable, and `jax.export` must be able to serialize the
    pytree of the result.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        jitted_function = jax.jit(function, static_argnums=range(static_count))

        @functools.cache
        def load_function(static_args: tuple[Any, ...], treedef: Any, types: tuple[Any, ...]) -> Callable[..., Any]:
            def apply_to_leaves(*leaves: jax.Array) -> Any:
                return function(*static_args, *treedef.unflatten(leaves))

            def export_function() -> jax.export.Exported:
                shapes = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype, sharding in types]
                return jax.export.export(jax.jit(apply_to_leaves))(*shapes)

            key = function.__qualname__, static_args, treedef, types
            return jax.jit(_load_or_export(key, export_function).call)

        @functools.wraps(function)
        def call_function(*args: Any) -> Any:
            if not _is_enabled.get():
                return jitted_function(*args)
            leaves, treedef = jax.tree.flatten(args[static_count:])
            types = tuple((leaf.shape, leaf.dtype, leaf.sharding) for leaf in leaves)
            return load_function(args[:static_count], treedef, types)(*leaves)

        return call_function

    return decorate


def _load_or_export(key: Any, export_function: Callable[[], jax.export.Exported]) -> jax.export.Exported:
    """Returns the entry for `key`. If it is absent or corrupt, it is computed by `export_function` and stored."""
    path = get_cache_directory() / "traces" / _hash_key(key)
    with contextlib.suppress(OSError, zstd.ZstdError):
        return jax.export.deserialize(bytearray(zstd.decompress(path.read_bytes())))
    serialized = export_function().serialize()
    # The cache may be read-only or full.
    with contextlib.suppress(OSError, UserError), atomic_write(path, durable=False) as temporary_path:
        temporary_path.write_bytes(zstd.compress(serialized, options={zstd.CompressionParameter.checksum_flag: True}))
    return jax.export.deserialize(serialized)  # As on a later run, so that the compilation cache's key is the same.


class _KeyPickler(pickle.Pickler):
    """Serializes a key for hashing. Unlike `repr`, it omits no field. Its output is never unpickled."""

    def reducer_override(self, value: Any) -> Any:
        return (str, (f"{value.device_kind} {value}",)) if isinstance(value, jax.Device) else NotImplemented


def _hash_key(key: Any) -> str:
    versions = [getattr(module, "__version__", None) for module in (jax, jaxlib, sys.modules.get("flax"))]
    source_files = sorted((str(path), path.read_bytes()) for path in PACKAGE_DIRECTORY.rglob("*.py"))
    buffer = io.BytesIO()
    pickler = _KeyPickler(buffer)
    pickler.fast = True  # No memoization, so that the bytes do not depend on object identity.
    pickler.dump((key, versions, source_files, repr(sorted(jax.config.values.items()))))
    return hashlib.sha256(buffer.getvalue()).hexdigest()
