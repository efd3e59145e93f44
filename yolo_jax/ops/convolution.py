"""The reference convolution. `fast.convolution.conv2d` computes the same result faster."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.ops.matmul import get_matmul_precision


def plain_conv2d(
    x: Float[Array, "N H W inputs"],
    kernel: Float[Array, "k k inputs outputs"],
    stride: int = 1,
    dilation: int = 1,
    padding: int | None = None,
) -> Float[Array, "N h w outputs"]:
    """Applies XLA's 2-D convolution in the dtype of `x`.

    Args:
      x: the input, NHWC.
      kernel: a square kernel, HWIO.
      stride: the stride along both spatial axes.
      dilation: the kernel's dilation along both spatial axes.
      padding: the zero padding on each of the four sides. The default is `k // 2 * dilation`, as in Darknet and
        PyTorch. XLA's "SAME" differs from it at stride 2.

    Returns:
      The output, NHWC.
    """
    if padding is None:
        padding = len(kernel) // 2 * dilation
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        [(padding, padding)] * 2,
        rhs_dilation=(dilation, dilation),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=get_matmul_precision(x),
    )


def im2col(x: Float[Array, "N H W C"], size: int, stride: int = 1, dilation: int = 1) -> Float[Array, "N h w patch"]:
    """Returns the `size` x `size` input patch of each output pixel, flattened as (row, column, channel)."""
    _, height, width, _ = x.shape
    padding = size // 2 * dilation
    x = jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    offsets = range(0, size * dilation, dilation)
    shifted = [x[:, i : i + height : stride, j : j + width : stride] for i in offsets for j in offsets]
    return jnp.concatenate(shifted, -1)
