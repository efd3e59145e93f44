"""The two methods of resizing an image to a network's square input."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Integer, ScalarLike, Shaped

from yolo_jax.ops.boxes import ArrayT

RESIZE_METHODS = ("antialiased", "darknet")


def resize_images(images: Float[Array, "*batch H W C"], size: int, method: str) -> Float[Array, "*batch size size C"]:
    """Resizes `images` to `size` x `size` with one of `RESIZE_METHODS`, without preserving the aspect ratio."""
    if images.shape[-3:-1] == (size, size):
        return images
    if method == "darknet":
        return darknet_resize(images, size)
    shape = (*images.shape[:-3], size, size, images.shape[-1])
    return jax.image.resize(images, shape, "linear", antialias=True)


def darknet_resize(images: Shaped[ArrayT, "*batch H W C"], size: int) -> Float[ArrayT, "*batch size size C"]:
    """Resizes JAX or NumPy `images` bilinearly, with aligned corner pixels and no antialiasing."""
    xp = images.__array_namespace__()
    for axis in (-3, -2):
        last_index = images.shape[axis] - 1
        lower_index, remainder = divmod(xp.arange(size) * last_index, size - 1)
        upper_index = xp.minimum(lower_index + 1, last_index)
        weight_shape = [1] * images.ndim
        weight_shape[axis] = size
        weight = (remainder.astype("float32") / (size - 1)).reshape(weight_shape)
        images = images.take(lower_index, axis) * (1 - weight) + images.take(upper_index, axis) * weight
    return images


def compute_resize_weights(
    input_size: int,
    output_size: int,
    start: ScalarLike = 0.0,
    end: ScalarLike = 1.0,
    taps: Integer[np.ndarray, "outputs taps"] | None = None,
) -> Float[Array, "outputs taps"]:
    """Computes the weights of an antialiased linear resize along one axis.

    Args:
      input_size: the number of input pixels.
      output_size: the number of output pixels.
      start, end: the interval to resample, as fractions of the input. It is flipped if `end` is below `start`.
      taps: for each output pixel, the input indices to compute weights for. They must cover the filter's support.
        The default is all input indices.

    Returns:
      One row of weights per output pixel. A row sums to 1, or is all 0 if that pixel lies outside the input.
    """
    input_indices = jnp.arange(input_size)[None] if taps is None else taps
    step = (jnp.asarray(end) - start) * input_size / output_size
    centers = (start * input_size + (jnp.arange(output_size) + 0.5) * step)[:, None]
    weights = jnp.maximum(1 - jnp.abs(input_indices + 0.5 - centers) / jnp.maximum(jnp.abs(step), 1), 0)
    is_inside = (centers >= 0) & (centers <= input_size)
    return jnp.where(is_inside, weights / jnp.maximum(weights.sum(1, keepdims=True), 1e-6), 0)


def to_unit_range(pixels: Shaped[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    """Returns `pixels` as float32 in 0..1: uint8 values are divided by 255, and floats are only cast."""
    images = jnp.asarray(pixels)
    return images.astype(jnp.float32) / 255 if images.dtype == jnp.uint8 else images.astype(jnp.float32)
