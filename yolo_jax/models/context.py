"""The layers of the convolutional heads, which give each cell a receptive field of the whole image."""

import dataclasses
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from yolo_jax.models.layers import Conv, LayerConfig, Linear
from yolo_jax.ops.fast.feature_resize import resize_feature_map
from yolo_jax.ops.matmul import mixed_precision_einsum

ATTENTION_SIGMAS = (1.5, 3.0, 6.0, 12.0)  # Of each attention head's Gaussian distance bias, in positions.


def depth_to_space(x: Float[Array, "N h w block_channels"], factor: int) -> Float[Array, "N H W C"]:
    """Rearranges the channels at each position of a square map into a block of `factor` x `factor` positions."""
    batch_size, size, _, _ = x.shape
    x = x.reshape(batch_size, size, size, factor, -1).swapaxes(2, 3)
    return x.reshape(batch_size, size * factor, size * factor, -1)


class Dilated(nn.Module):
    """A residual block of one dilated 3 x 3 convolution."""

    stored_name = "dilated"

    filters: int
    dilation: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "N H W C"], config: LayerConfig) -> Float[Array, "N H W C"]:
        return x + Conv(3, self.filters, dilation=self.dilation, batch_norm=True, name="conv")(x, config)


class LocalAttention(nn.Module):
    """A residual block of self-attention with a shared query and key projection and a Gaussian distance bias.

    Each head also outputs the mean and standard deviation of the positions that it attends to. If those positions
    cover one object, the two statistics approximate its box.
    """

    @nn.compact
    def __call__(self, x: Float[Array, "N S S C"]) -> Float[Array, "N S S C"]:
        batch_size, size, _, channels = x.shape
        head_count = len(ATTENTION_SIGMAS)
        head_size = math.ceil(channels / 6)
        sigmas = np.array(ATTENTION_SIGMAS, np.float32)[None, :, None, None]
        # (row, column) relative to the center of the map, [1, 1, S*S, 2].
        positions = np.stack(np.divmod(np.arange(size**2), size), -1).astype(np.float32)[None, None] - (size - 1) / 2

        tokens = nn.LayerNorm(name="norm")(x.reshape(batch_size, size**2, channels).astype(jnp.float32))

        def project_heads(stored_name: str) -> Float[Array, "N heads tokens D"]:
            y = Linear(head_count * head_size, name=stored_name)(tokens)
            return y.reshape(batch_size, size**2, head_count, head_size).swapaxes(1, 2)

        query_key = project_heads("traits")
        values = project_heads("values")
        squared_distances = sum(
            (jnp.asarray(coordinate)[..., None] - coordinate[:, :, None]) ** 2
            for coordinate in np.moveaxis(positions, -1, 0)
        )
        logits = mixed_precision_einsum("nhqd,nhkd->nhqk", query_key, query_key) * head_size**-0.5
        weights = jax.nn.softmax(logits - squared_distances / (2 * sigmas**2))

        # Append each position and its square to the values, so that one matmul also gives their weighted means.
        moments = jnp.broadcast_to(np.concatenate([positions, positions**2], -1), (*values.shape[:-1], 4))
        attended = mixed_precision_einsum("nhqk,nhkd->nhqd", weights, jnp.concatenate([values, moments], -1))
        mean = attended[..., -4:-2]
        variance = jnp.maximum(attended[..., -2:] - attended[..., -4:-2] ** 2, 0)
        std = jnp.sqrt(variance + 0.1)
        y = jnp.concatenate([attended[..., :-4], mean - positions, std - 1], -1).swapaxes(1, 2)
        output_projection = Linear(channels, name="mix")
        return x + output_projection(y.reshape(batch_size, size, size, -1)).astype(x.dtype)


class Context(nn.Module):
    """A residual block of attention and dilated convolutions at half resolution. It replaces a dense layer."""

    stored_name = "context"

    filters: int
    dilations: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Float[Array, "N S S C"], config: LayerConfig) -> Float[Array, "N S S C"]:
        size = x.shape[1]
        downsampled = resize_feature_map(x, math.ceil(size / 2))
        y = downsampled
        for index, dilation in enumerate(self.dilations, 1):
            if index % 2:
                y = LocalAttention(name=f"extent{index}")(y)
            y = Dilated(self.filters, dilation, name=f"dilated{index}")(y, config)
        return x + resize_feature_map(y - downsampled, size)


class SubpixelConv(nn.Module):
    """Doubles the resolution, by a 1 x 1 convolution to 4 x `filters` channels and `depth_to_space`."""

    stored_name = "quarters"

    filters: int

    @nn.compact
    def __call__(self, x: Float[Array, "N h w C"], config: LayerConfig) -> Float[Array, "N H W filters"]:
        # Apply the width multiplier before the factor 4, so that the channel count is divisible by 4.
        conv = Conv(1, 4 * config.scale_channels(self.filters), batch_norm=True, name="conv")
        return depth_to_space(conv(x, dataclasses.replace(config, width=1.0)), 2)


class ResizeToGrid(nn.Module):
    """Resizes features to S x S, so that any trunk and input size can be combined with any grid."""

    stored_name = "togrid"

    def __call__(self, x: Float[Array, "N H W C"], config: LayerConfig) -> Float[Array, "N S S C"]:
        return resize_feature_map(x, config.grid.size)
