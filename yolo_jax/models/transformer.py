"""The layers of DINOv2's vision transformer (Oquab et al. 2023)."""

from typing import Any

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from yolo_jax.models.layers import Affine, LayerConfig, Linear
from yolo_jax.ops.fast.attention import attention
from yolo_jax.ops.matmul import mixed_precision_einsum

PATCH_SIZE = 14
POSITION_GRID_SIZE = 37  # The position embedding was trained on 518 pixels, which is 37 patches per side.
ATTENTION_HEAD_COUNT = 6
LAYER_NORM_EPSILON = 1e-6


@flax.struct.dataclass
class TransformerState:
    """The input and output of each block.

    Attributes:
      hidden_states: the residual stream, always in float32.
      outputs: the hidden states after each earlier block with `is_output`.
      grid_shape: the number of patch rows and columns.
      dtype: the dtype of the matmuls.
    """

    hidden_states: Float[Array, "*batch tokens C"]
    outputs: tuple[Float[Array, "*batch tokens C"], ...]
    grid_shape: tuple[int, int] = flax.struct.field(pytree_node=False)
    dtype: Any = flax.struct.field(pytree_node=False)


class PatchEmbedding(Affine):
    """Embeds each 14 x 14 patch, prepends the class token, and adds the resized position embedding."""

    stored_name = "patches"

    channels: int

    @nn.compact
    def __call__(self, x: Float[Array, "N H W 3"], config: LayerConfig) -> TransformerState:
        batch_size, height, width, _ = x.shape
        row_count, column_count = height // PATCH_SIZE, width // PATCH_SIZE
        channels = config.scale_channels(self.channels)
        x = x[:, : row_count * PATCH_SIZE, : column_count * PATCH_SIZE]
        patches = x.reshape(batch_size, row_count, PATCH_SIZE, column_count, PATCH_SIZE, 3).swapaxes(2, 3)
        tokens = self.apply_affine(patches.reshape(batch_size, row_count * column_count, PATCH_SIZE**2 * 3), channels)

        embedding_init = nn.initializers.normal(0.02)
        class_token = self.param("class_token", embedding_init, (1, 1, channels))
        positions = self.param("positions", embedding_init, (1, 1 + POSITION_GRID_SIZE**2, channels))
        patch_positions = positions[0, 1:].reshape(POSITION_GRID_SIZE, POSITION_GRID_SIZE, channels)
        patch_positions = mixed_precision_einsum("yxc,Yy->Yxc", patch_positions, _build_bicubic_matrix(row_count))
        patch_positions = mixed_precision_einsum("yxc,Xx->yXc", patch_positions, _build_bicubic_matrix(column_count))
        class_tokens = jnp.broadcast_to(class_token + positions[:, :1], (batch_size, 1, channels))
        hidden_states = jnp.concatenate([class_tokens, tokens + patch_positions.reshape(1, -1, channels)], axis=1)
        return TransformerState(hidden_states, (), (row_count, column_count), x.dtype)


def _build_bicubic_matrix(size: int) -> Float[Array, "size 37"]:
    """Returns the matrix of PyTorch's bicubic resize to `size`. Its kernel has a = -0.75; `jax.image` has -0.5."""
    a = -0.75
    centers = (np.arange(size) + 0.5) * POSITION_GRID_SIZE / size - 0.5
    taps = np.floor(centers).astype(int)[:, None] + np.arange(-1, 3)
    distance = np.abs(taps - centers[:, None])
    inner_weights = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    outer_weights = a * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.where(distance <= 1, inner_weights, outer_weights)
    matrix = np.zeros((size, POSITION_GRID_SIZE), np.float32)
    np.add.at(matrix, (np.arange(size)[:, None], taps.clip(0, POSITION_GRID_SIZE - 1)), weights)
    return jnp.asarray(matrix)


class Block(nn.Module):
    """A pre-norm transformer block with LayerScale. With `is_output`, its result is part of the trunk's features."""

    stored_name = "block"

    is_output: bool = False

    @nn.compact
    def __call__(self, state: TransformerState, config: LayerConfig) -> TransformerState:
        x = state.hidden_states
        batch_size, token_count, channels = x.shape
        heads_shape = (batch_size, token_count, ATTENTION_HEAD_COUNT, channels // ATTENTION_HEAD_COUNT)

        y = nn.LayerNorm(LAYER_NORM_EPSILON, dtype=state.dtype, name="norm1")(x)
        query, key, value = (Linear(channels, name=name)(y).reshape(heads_shape) for name in ("query", "key", "value"))
        y = attention(query, key, value).reshape(x.shape)
        output_projection = Linear(channels, name="mix")
        x += self._get_layer_scale("gain1", channels) * output_projection(y)

        fc1, fc2 = Linear(4 * channels, name="expand"), Linear(channels, name="reduce")
        y = nn.LayerNorm(LAYER_NORM_EPSILON, dtype=state.dtype, name="norm2")(x)
        y = fc1(y).astype(jnp.float32)
        y = (y * 0.5 * (1 + jax.lax.erf(y * 0.5**0.5))).astype(state.dtype)  # Exact GELU.
        x += self._get_layer_scale("gain2", channels) * fc2(y)

        outputs = (*state.outputs, x) if self.is_output else state.outputs
        return TransformerState(x, outputs, state.grid_shape, state.dtype)

    def _get_layer_scale(self, stored_name: str, channels: int) -> Float[Array, "1 1 C"]:
        return self.param(stored_name, nn.initializers.ones, (channels,))[None, None]


class Readout(nn.Module):
    """Applies the final layer norm to the patch tokens of each output block, and concatenates them as a feature map."""

    stored_name = "readout"

    @nn.compact
    def __call__(self, state: TransformerState, config: LayerConfig) -> Float[Array, "N H W features"]:
        norm = nn.LayerNorm(LAYER_NORM_EPSILON, dtype=state.dtype, name="norm")
        features = jnp.concatenate([norm(output[:, 1:]) for output in state.outputs], axis=-1)
        return features.reshape(-1, *state.grid_shape, features.shape[-1])
