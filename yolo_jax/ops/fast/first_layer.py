"""Convolutions with few input channels, which underuse tensor cores and have a slow kernel gradient on a CPU."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.ops.convolution import plain_conv2d
from yolo_jax.ops.fast import winograd
from yolo_jax.ops.matmul import mixed_precision_einsum

MAX_BLOCKED_OUTPUT_CHANNELS = 16


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def few_channel_conv2d(
    x: Float[Array, "N H W inputs"], kernel: Float[Array, "k k inputs outputs"], stride: int, dilation: int
) -> Float[Array, "N h w outputs"]:
    """Computes `plain_conv2d` on a CPU for an `x` with few channels, with a faster kernel gradient than XLA's."""
    batch_size, height, width, _ = x.shape
    size, _, _, output_channels = kernel.shape
    output_dtype = x.dtype
    x, kernel = x.astype(jnp.float32), kernel.astype(jnp.float32)  # XLA's CPU convolution is slower in bfloat16.
    if output_channels > MAX_BLOCKED_OUTPUT_CHANNELS or dilation > 1 or height % (2 * stride) or width % (2 * stride):
        return plain_conv2d(x, kernel, stride, dilation).astype(output_dtype)
    # Few output channels do not fill a SIMD register, so compute a 2 x 2 block of output pixels as 4 x the channels.
    block_kernel = _concatenate_shifted_kernels(kernel, [(0, stride), (stride, 0)])
    y = plain_conv2d(x, block_kernel, 2 * stride, padding=size // 2)
    y = y.reshape(*y.shape[:3], 2, 2, output_channels).swapaxes(2, 3)
    return y.reshape(batch_size, height // stride, width // stride, output_channels).astype(output_dtype)


@few_channel_conv2d.defjvp
def _few_channel_conv2d_jvp(
    stride: int, dilation: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Expresses the kernel's term with matmuls, so that its transpose in the backward pass is matmuls too."""
    x, kernel = primals
    x_tangent, kernel_tangent = tangents
    y = few_channel_conv2d(x, kernel, stride, dilation)
    if supports_space_to_depth(x, kernel, stride, dilation):
        kernel_term = space_to_depth_conv2d(x, kernel_tangent, winograd.convolve)
    else:
        patches = _transposed_im2col(x, len(kernel), stride, dilation)
        kernel_term = mixed_precision_einsum("ip,io->po", patches, kernel_tangent.reshape(-1, y.shape[-1]))
    return y, plain_conv2d(x_tangent, kernel, stride, dilation) + kernel_term.astype(y.dtype).reshape(y.shape)


def _transposed_im2col(
    x: Float[Array, "N H W C"], size: int, stride: int, dilation: int
) -> Float[Array, "patch pixels"]:
    """Returns the transposed `im2col` matrix. With channels first, XLA copies rows and not 3 values at a time."""
    _, height, width, channels = x.shape
    padding = size // 2 * dilation
    offsets = range(0, size * dilation, dilation)
    x = jnp.pad(jnp.moveaxis(x, -1, 0), ((0, 0), (0, 0), (padding, padding), (padding, padding)))
    x = jnp.stack([x[..., j : j + width : stride] for j in offsets])
    x = jnp.stack([x[..., i : i + height : stride, :] for i in offsets])
    return x.reshape(size**2 * channels, -1)


def supports_space_to_depth(
    x: Float[Array, "N H W C"], kernel: Float[Array, "k k C outputs"], stride: int, dilation: int
) -> bool:
    """Returns whether `space_to_depth_conv2d` can compute this convolution."""
    _, height, width, _ = x.shape
    return len(kernel) == 7 and stride == 2 and dilation == 1 and height % 4 == 0 and width % 4 == 0


def space_to_depth_conv2d(
    x: Float[Array, "N H W inputs"], kernel: Float[Array, "7 7 inputs outputs"], conv3x3: Callable[..., Array]
) -> Float[Array, "N h w outputs"]:
    """Computes a 7 x 7 convolution at stride 2 as a 3 x 3 one with 16 times the input channels.

    Args:
      x: the input. Each block of 4 x 4 pixels becomes one pixel, so its height and width must be multiples of 4.
      kernel: the 7 x 7 kernel.
      conv3x3: `conv3x3(x, kernel)` convolves at stride 1 with padding 1. Each of its pixels is a 2 x 2 output block.

    Returns:
      The output, with half the height and width of `x`.
    """
    batch_size, height, width, input_channels = x.shape
    output_channels = kernel.shape[-1]
    x = x.reshape(batch_size, height // 4, 4, width // 4, 4 * input_channels).swapaxes(2, 3)
    block_kernel = _concatenate_shifted_kernels(kernel, [(1, 4), (3, 2)])  # 12 x 12, which is 3 x 3 blocks.
    block_kernel = block_kernel.reshape(3, 4, 3, 4 * input_channels, -1).swapaxes(1, 2)
    block_kernel = block_kernel.reshape(3, 3, 16 * input_channels, -1)
    y = conv3x3(x.reshape(*x.shape[:3], -1), block_kernel)
    y = y.reshape(*y.shape[:3], 2, 2 * output_channels).swapaxes(2, 3)
    return y.reshape(batch_size, height // 2, width // 2, output_channels)


def _concatenate_shifted_kernels(kernel: Array, paddings: Sequence[tuple[int, int]]) -> Array:
    """Concatenates, along the output channels, `kernel` padded by each (vertical, horizontal) pair of `paddings`."""
    shifted_kernels = [
        jnp.pad(kernel, (vertical, horizontal, (0, 0), (0, 0))) for vertical in paddings for horizontal in paddings
    ]
    return jnp.concatenate(shifted_kernels, -1)
