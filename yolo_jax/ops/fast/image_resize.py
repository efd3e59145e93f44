"""A sparse image resize for CPUs. `jax.image.resize` multiplies by dense matrices that are mostly zeros."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from yolo_jax.ops.resize import compute_resize_weights, resize_images, to_unit_range


def resize_batch(images: Shaped[Array, "N H W C"], size: int, method: str) -> Float[Array, "N size size C"]:
    """Computes `resize_images(to_unit_range(images), size, method)`."""
    batch_size, height, width, channels = images.shape

    def resize_dense() -> Array:
        return resize_images(to_unit_range(images), size, method)

    def resize_sparse() -> Array:
        rows = _resize_axis(images.reshape(batch_size, height, width * channels), 1, size)
        # Without the barrier, XLA recomputes the vertical pass for each horizontal filter tap.
        rows = jax.lax.optimization_barrier(rows)
        return _resize_axis(rows.reshape(batch_size, size, width, channels), 2, size)

    has_symbolic_size = jax.export.is_symbolic_dim(height) or jax.export.is_symbolic_dim(width)
    if method != "antialiased" or has_symbolic_size or (height, width) == (size, size):
        return resize_dense()
    return jax.lax.platform_dependent(cpu=resize_sparse, default=resize_dense)


def _resize_axis(x: Array, axis: int, size: int) -> Array:
    """Sums only the filter taps of each output pixel. uint8 pixels are converted after the gather, to save memory."""
    input_size = x.shape[axis]
    filter_radius = max(input_size / size, 1)
    tap_count = min(math.ceil(2 * filter_radius), input_size)
    centers = (np.arange(size) + 0.5) * input_size / size
    first_tap = np.floor(centers - filter_radius + 0.5).astype(int).clip(0, input_size - tap_count)
    taps = first_tap[:, None] + np.arange(tap_count)
    weights = compute_resize_weights(input_size, size, taps=taps).T.reshape(tap_count, *[1] * axis, size, 1)
    terms = (weights[tap] * to_unit_range(x.take(taps[:, tap], axis, mode="clip")) for tap in range(tap_count))
    return jnp.asarray(sum(terms))
