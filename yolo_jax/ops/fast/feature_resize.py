"""`jax.image.resize` for feature maps, as two batched matmuls that need no transposes."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.ops.matmul import mixed_precision_einsum
from yolo_jax.ops.resize import compute_resize_weights


def resize_feature_map(x: Float[Array, "N H W C"], size: int) -> Float[Array, "N size size C"]:
    """Resizes `x` to `size` x `size`, bilinearly with antialiasing."""
    for axis, subscripts in ((1, "nyxc,nYy->nYxc"), (2, "nYxc,nYXx->nYXc")):
        input_size = x.shape[axis]
        if input_size != size:
            weights = jnp.broadcast_to(compute_resize_weights(input_size, size), (*x.shape[:axis], size, input_size))
            x = mixed_precision_einsum(subscripts, x, weights).astype(x.dtype)
    return x
