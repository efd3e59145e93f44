"""Elementwise and channelwise dropout."""

import jax
from jaxtyping import Array, Float, PRNGKeyArray


def dropout(key: PRNGKeyArray, x: Float[Array, "N *rest"], rate: float, channelwise: bool) -> Float[Array, "N *rest"]:
    """Applies inverted dropout with probability `rate` to each element or, if `channelwise`, to each NHWC channel."""
    mask_shape = (len(x), 1, 1, x.shape[-1]) if channelwise else x.shape
    keep_mask = jax.random.bernoulli(key, 1 - rate, mask_shape)
    # Without the barrier, XLA recomputes a channel's random bits at each of its pixels.
    return x * jax.lax.optimization_barrier(keep_mask / (1 - rate)).astype(x.dtype)
