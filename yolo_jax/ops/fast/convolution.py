"""`conv2d`, which lowers to XLA's convolution on accelerators and to matmuls on a CPU, where those are faster."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.ops.convolution import im2col, plain_conv2d
from yolo_jax.ops.fast import winograd
from yolo_jax.ops.fast.chunking import map_chunks
from yolo_jax.ops.fast.dense import (
    Matrix,
    TransposedMatrix,
    apply_dense,
    apply_dense_in_parts,
    is_large_matrix,
    transpose_if_large,
)
from yolo_jax.ops.fast.first_layer import few_channel_conv2d, space_to_depth_conv2d, supports_space_to_depth
from yolo_jax.ops.sharding import get_max_shard_count

MIN_WINOGRAD_CHANNELS = 16  # With fewer input channels, the transforms cost more than the multiplications saved.
MIN_WINOGRAD_PIXELS = 100  # With fewer pixels per batch, transforming the kernel costs more than it saves.
MIN_CHUNK_PIXELS = 1 << 17  # Of the first layer's input.
MAX_TRANSPOSED_PIXELS = 1024  # With more pixels per image, transposing the output costs more than repacking the kernel.


def conv2d(
    x: Float[Array, "N H W inputs"],
    kernel: Float[Array, "k k inputs outputs"],
    stride: int = 1,
    dilation: int = 1,
    cpu_kernel: Matrix | None = None,
) -> Float[Array, "N h w outputs"]:
    """Computes `plain_conv2d` with the fastest lowering for the platform and the shapes.

    Args:
      x: the input, NHWC.
      kernel: a square kernel, HWIO. It is cast to the dtype of `x`.
      stride: the stride along both spatial axes.
      dilation: the kernel's dilation along both spatial axes.
      cpu_kernel: the result of `precompute_cpu_kernel` for `kernel`, which saves transforming it per call.

    Returns:
      The output, NHWC, in the dtype of `x`.
    """
    return _dispatch_conv2d(x, kernel.astype(x.dtype), cpu_kernel, stride, dilation)


def precompute_cpu_kernel(
    kernel: Float[Array, "k k inputs outputs"], stride: int, pixels_per_image: int
) -> Matrix | None:
    """Returns the form of `kernel` that `conv2d` multiplies by on a CPU, or None if that is `kernel` itself."""
    if _supports_winograd(kernel, stride):
        is_large = is_large_matrix(jax.eval_shape(winograd.transform_kernel, kernel))
        if is_large and pixels_per_image <= MAX_TRANSPOSED_PIXELS:  # Transposing first needs no large temporary.
            return TransposedMatrix(winograd.transform_kernel(kernel.mT))
        return winograd.transform_kernel(kernel)
    matrix = transpose_if_large(jax.lax.collapse(kernel, 0, 3))
    return matrix if isinstance(matrix, TransposedMatrix) else None


@functools.partial(jax.jit, static_argnums=(3, 4))  # With jit, layers of equal shape are traced only once.
def _dispatch_conv2d(x: Array, kernel: Array, cpu_kernel: Matrix | None, stride: int, dilation: int) -> Array:
    return jax.lax.platform_dependent(
        cpu=lambda: _cpu_conv2d(x, kernel, cpu_kernel, stride, dilation),
        default=lambda: accelerator_conv2d(x, kernel, stride, dilation),
    )


def accelerator_conv2d(
    x: Float[Array, "N H W inputs"], kernel: Float[Array, "k k inputs outputs"], stride: int, dilation: int
) -> Float[Array, "N h w outputs"]:
    """Computes `conv2d` for a GPU or TPU."""
    if supports_space_to_depth(x, kernel, stride, dilation):
        return space_to_depth_conv2d(x, kernel, plain_conv2d)
    return plain_conv2d(x, kernel, stride, dilation)


def _supports_winograd(kernel: Array, stride: int) -> bool:
    size, _, input_channels, _ = kernel.shape
    return size == 3 and stride == 1 and input_channels >= MIN_WINOGRAD_CHANNELS


def _cpu_conv2d(x: Array, kernel: Array, cpu_kernel: Matrix | None, stride: int, dilation: int) -> Array:
    batch_size, height, width, input_channels = x.shape
    if _supports_winograd(kernel, stride) and (
        cpu_kernel is not None or batch_size * height * width >= MIN_WINOGRAD_PIXELS
    ):
        # A dilated convolution is an undilated one on each of the dilation x dilation interleaved subimages.
        x = _space_to_batch(x, dilation)
        y = winograd.convolve(x, kernel) if cpu_kernel is None else winograd.convolve_transformed(x, cpu_kernel)
        return _batch_to_space(y, dilation)[:, :height, :width]
    if len(kernel) > 1 and input_channels < MIN_WINOGRAD_CHANNELS:
        convolve = functools.partial(few_channel_conv2d, kernel=kernel, stride=stride, dilation=dilation)
        if get_max_shard_count(x) > 1:  # A loop would all-reduce the kernel's gradient in each iteration.
            return convolve(x)
        # The gradient's patches are many times as large as `x`, so they are computed per chunk, in the backward pass.
        return map_chunks(jax.checkpoint(convolve, prevent_cse=False), x, MIN_CHUNK_PIXELS / (height * width))
    patches = im2col(x, len(kernel), stride, dilation)
    patch_matrix, kernel_matrix = jax.lax.collapse(patches, 0, 3), jax.lax.collapse(kernel, 0, 3)
    if cpu_kernel is None:
        y = apply_dense_in_parts(patch_matrix, kernel_matrix, part_count=len(kernel))
    else:
        y = apply_dense(patch_matrix, cpu_kernel)
    return y.astype(x.dtype).reshape(*patches.shape[:3], kernel.shape[-1])


def _space_to_batch(x: Float[Array, "N H W C"], factor: int) -> Float[Array, "subimages h w C"]:
    """Splits each image into `factor` x `factor` interleaved subimages, after padding it to a multiple of `factor`."""
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % factor), (0, -x.shape[2] % factor), (0, 0)))
    batch_size, height, width, channels = x.shape
    x = x.reshape(batch_size, height // factor, factor, width // factor, factor, channels)
    return x.transpose(0, 2, 4, 1, 3, 5).reshape(-1, height // factor, width // factor, channels)


def _batch_to_space(x: Float[Array, "subimages h w C"], factor: int) -> Float[Array, "N H W C"]:
    """Inverts `_space_to_batch`, except for its padding."""
    _, height, width, channels = x.shape
    x = x.reshape(-1, factor, factor, height, width, channels)
    return x.transpose(0, 3, 1, 4, 2, 5).reshape(-1, height * factor, width * factor, channels)
