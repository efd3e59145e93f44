"""Validation and normalization of input images."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from yolo_jax.errors import UserError, validate_choice
from yolo_jax.ops.resize import RESIZE_METHODS

# Float images are nominally in 0..1. The margins allow for the overshoot of a resize or a gradient step.
MIN_PIXEL_VALUE = -0.25
MAX_PIXEL_VALUE = 2.0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The conversion of pixels in 0..1 to a network's input: a resize to a square, then (x - mean) / std.

    The field names are stored in model files. The defaults map pixels to -1..1.

    Attributes:
      resize: "antialiased" (bilinear), or "darknet" (bilinear with aligned corners and no antialiasing).
      mean, std: one value per RGB channel.
    """

    resize: str = "antialiased"
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        validate_choice("preprocessing.resize", self.resize, RESIZE_METHODS)

    def normalize(self, images: Float[Array, "N H W 3"]) -> Float[Array, "N H W 3"]:
        """Returns (images - mean) / std, for `images` in 0..1."""
        return (images - jnp.array([[[self.mean]]], jnp.float32)) / jnp.array([[[self.std]]], jnp.float32)


def validate_images(images: Any) -> None:
    """Checks that `images` is an RGB array [..., H, W, 3], either uint8 or float in 0..1.

    Raises:
      UserError: if the type, shape or dtype is wrong, or if a concrete float array has values far outside 0..1.
    """
    if not isinstance(images, jax.Array | np.ndarray):
        raise UserError(f"images must be a NumPy or JAX array, not {type(images).__name__}; try np.asarray(image).")
    if images.ndim < 3 or images.shape[-1] != 3 or 0 in images.shape[-3:]:
        raise UserError(f"images must be RGB with channels last, [..., H, W, 3]; their shape is {images.shape}.")
    if images.dtype == jnp.uint8:
        return
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise UserError(f"images must be uint8, or float in 0..1; their dtype is {images.dtype}.")
    if isinstance(images, jax.core.Tracer) or not images.size:
        return
    with jax.ensure_compile_time_eval():  # A caller's jitted function may close over concrete images.
        minimum, maximum = float(images.min()), float(images.max())
    if not MIN_PIXEL_VALUE <= minimum <= maximum <= MAX_PIXEL_VALUE:
        remedy = "Divide by 255 or pass uint8." if minimum >= 0 else "Do not normalize them; the detector does that."
        raise UserError(f"Float images must be in 0..1, but these range from {minimum:g} to {maximum:g}. {remedy}")
