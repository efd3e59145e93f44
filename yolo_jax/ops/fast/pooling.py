"""Max pooling at stride 2, with a faster gradient than that of XLA's `reduce_window`, especially on a CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

WINDOW_INDICES = np.arange(4, dtype=np.int8).reshape(1, 1, 2, 1, 2, 1)  # Row-major, within a 2 x 2 window.


def max_pool(x: Float[Array, "N H W C"], size: int) -> Float[Array, "N h w C"]:
    """Applies max pooling at stride 2: unpadded if `size` is 2, or with padding 1 if `size` is 3."""
    if size == 3:
        return _max_pool_size_3(_max_pool_size_3(x, axis=1), axis=2)
    batch_size, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2]
    return _compute_window_max(x.reshape(batch_size, height // 2, 2, width // 2, 2, channels))


@jax.custom_jvp
def _compute_window_max(windows: Float[Array, "N h 2 w 2 C"]) -> Float[Array, "N h w C"]:
    """Uses elementwise maxima, which XLA fuses with the preceding activation. It does not fuse a reduction."""
    return functools.reduce(jnp.maximum, _unstack_windows(windows))


@_compute_window_max.defjvp
def _compute_window_max_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Masks the tangent by an int8 argmax per window, because the transposes of slices are slow."""
    (windows,), (window_tangents,) = primals, tangents
    top_left, top_right, bottom_left, bottom_right = _unstack_windows(jax.lax.stop_gradient(windows))
    is_bottom = jnp.maximum(bottom_left, bottom_right) > jnp.maximum(top_left, top_right)
    argmax = (2 * is_bottom + jnp.where(is_bottom, bottom_right > bottom_left, top_right > top_left)).astype(jnp.int8)
    # Without the barrier, XLA recomputes `argmax` from the four inputs in each consumer of the gradient.
    argmax = jax.lax.optimization_barrier(argmax)
    masked_tangents = jnp.where(argmax[:, :, None, :, None] == WINDOW_INDICES, window_tangents, 0)
    return _compute_window_max(windows), masked_tangents.sum((2, 4))


def _unstack_windows(windows: Float[Array, "N h 2 w 2 C"]) -> list[Float[Array, "N h w C"]]:
    return [windows[:, :, row, :, column] for row in (0, 1) for column in (0, 1)]


def _max_pool_size_3(x: Array, axis: int) -> Array:
    """Pools along `axis`: output i is the maximum of inputs 2i - 1, 2i and 2i + 1."""

    def pad_axis(x: Array, padding: tuple[int, int]) -> Array:
        paddings = [padding if index == axis else (0, 0) for index in range(x.ndim)]
        return jnp.pad(x, paddings, constant_values=-jnp.inf)

    pairs = pad_axis(x, (0, x.shape[axis] % 2)).reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
    even, odd = (jax.lax.index_in_dim(pairs, index, axis + 1, keepdims=False) for index in (0, 1))
    pair_max = jnp.maximum(even, odd)
    previous_odd = jax.lax.slice_in_dim(pad_axis(odd, (1, 0)), 0, -1, axis=axis)
    return jnp.maximum(pair_max, previous_odd)
