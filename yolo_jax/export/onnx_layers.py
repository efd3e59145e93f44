"""The forward pass in a form whose translation ONNX runtimes optimize well.

They have their own fast kernels for a convolution with a bias and for pooling, and do not recognize those of ops/fast.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.detector import Detector
from yolo_jax.models.layers import Conv, Pool, apply_activation
from yolo_jax.models.prepare import fold_batch_norm
from yolo_jax.ops.convolution import plain_conv2d


def apply_network(detector: Detector, images: Float[Array, "N size size 3"]) -> Float[Array, "N S S depth"]:
    """Computes `forward` for `images` in 0..1 that have the input size."""
    with nn.intercept_methods(_apply_layer):
        return jnp.asarray(detector.network.apply(detector.variables, detector.preprocessing.normalize(images)))


def _apply_layer(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """A Flax interceptor that replaces the calls of `Conv` and `Pool`."""
    layer = context.module
    if context.method_name != "__call__" or not isinstance(layer, Conv | Pool):
        return method(*args, **kwargs)
    x = args[0]
    if isinstance(layer, Pool):
        padding = (layer.size - 1) // 2
        return nn.max_pool(x, (layer.size, layer.size), (2, 2), [(padding, padding)] * 2)
    kernel, bias = fold_batch_norm(dict(layer.variables))
    y = plain_conv2d(x, kernel, layer.stride, layer.dilation) + bias[None, None, None]
    return apply_activation(y, layer.negative_slope)
