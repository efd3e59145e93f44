"""The basic layers of the architectures. Each computes in the dtype of its input.

A layer's `stored_name`, and the names of its submodules and parameters, form the array paths in model files and
checkpoints. Flax also derives each parameter's initialization key from its path. Those strings must not change.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.ops.convolution import im2col
from yolo_jax.ops.fast.convolution import conv2d
from yolo_jax.ops.fast.dropout import dropout
from yolo_jax.ops.fast.pooling import max_pool
from yolo_jax.ops.grid import Grid, get_output_bias_prior, get_shared_box_columns
from yolo_jax.ops.matmul import mixed_precision_einsum

# Activations, as values of `negative_slope`.
LEAKY = 0.1
RELU = 0.0
LINEAR = 1.0

NORM_EPSILON = 1e-5

CONV_KERNEL_INIT = nn.initializers.he_uniform()
DENSE_KERNEL_INIT = nn.initializers.variance_scaling(2 / 3, "fan_in", "uniform")  # Darknet's.
OUTPUT_KERNEL_INIT = nn.initializers.variance_scaling(1e-3, "fan_in", "uniform")


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """The options that a trunk or head passes to each of its layers.

    Attributes:
      batch_norm: whether a `Conv` with `batch_norm=None` has batch normalization.
      width: the multiplier on each layer's channel count.
      dropout: the dropout rate.
      train: whether to apply dropout and to update batch statistics.
      grid: the layout of the network's output.
    """

    batch_norm: bool = False
    width: float = 1.0
    dropout: float = 0.0
    train: bool = False
    grid: Grid = dataclasses.field(default_factory=Grid)

    def scale_channels(self, channels: int) -> int:
        """Returns `channels` times `width`, rounded, and at least 1."""
        return max(1, round(channels * self.width))


def assign_layer_names(layers: Iterable[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Yields (name, layer) pairs. Layers are numbered per `stored_name`: conv1, pool1, conv2 and so on."""
    counts: collections.Counter[str] = collections.Counter()
    for layer in layers:
        counts[layer.stored_name] += 1
        yield f"{layer.stored_name}{counts[layer.stored_name]}", layer


def apply_activation(x: Float[Array, "*shape"], negative_slope: float) -> Float[Array, "*shape"]:
    """Applies a leaky ReLU (equation 2 of the paper)."""
    return x if negative_slope == LINEAR else jnp.where(x > 0, x, negative_slope * x)


def add_bias(x: Float[Array, "*batch C"], bias: Float[Array, "*trailing"]) -> Float[Array, "*batch C"]:
    """Adds `bias` along the trailing axes of `x`, in the dtype of `x`."""
    return x + jnp.broadcast_to(bias.astype(x.dtype), x.shape)


class Conv(nn.Module):
    """A `size` x `size` convolution, batch norm or a bias, and an activation.

    With `batch_norm=None`, `LayerConfig.batch_norm` decides.
    """

    stored_name = "conv"

    size: int
    filters: int
    stride: int = 1
    dilation: int = 1
    negative_slope: float = LEAKY
    batch_norm: bool | None = None

    @nn.compact
    def __call__(self, x: Float[Array, "N H W C"], config: LayerConfig) -> Float[Array, "N h w filters"]:
        filters = config.scale_channels(self.filters)
        kernel = self.param("kernel", CONV_KERNEL_INIT, (self.size, self.size, x.shape[-1], filters))
        y = conv2d(x, kernel, self.stride, self.dilation)
        use_batch_norm = config.batch_norm if self.batch_norm is None else self.batch_norm
        if use_batch_norm:
            y = nn.BatchNorm(
                use_running_average=not config.train, momentum=0.9, epsilon=NORM_EPSILON, dtype=y.dtype, name="norm"
            )(y)
        else:
            y = add_bias(y, self.param("bias", nn.initializers.zeros, (filters,)))
        return apply_activation(y, self.negative_slope)


class Pool(nn.Module):
    """Max pooling at stride 2: 2 x 2, or ResNet's padded 3 x 3."""

    stored_name = "pool"

    size: int = 2

    def __call__(self, x: Float[Array, "N H W C"], config: LayerConfig) -> Float[Array, "N h w C"]:
        return max_pool(x, self.size)


class Affine(nn.Module):
    """The base class of the layers that have one weight matrix and one bias."""

    def apply_affine(
        self,
        x: Float[Array, "*batch inputs"],
        features: int,
        kernel_init: nn.initializers.Initializer = DENSE_KERNEL_INIT,
        bias_init: nn.initializers.Initializer = nn.initializers.zeros,
    ) -> Float[Array, "*batch features"]:
        """Returns `x @ kernel + bias`, with `features` outputs."""
        kernel = self.param("kernel", kernel_init, (x.shape[-1], features))
        y = mixed_precision_einsum("pi,io->po", x.reshape(-1, x.shape[-1]), kernel)
        y = add_bias(y, self.param("bias", bias_init, (features,)))
        return y.astype(x.dtype).reshape(*x.shape[:-1], features)


class Linear(Affine):
    """An affine map of the last axis."""

    features: int

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch features"]:
        return self.apply_affine(x, self.features)


class Dense(Affine):
    """A fully connected layer and an activation. The input is flattened as (row, column, channel).

    With `per_cell`, each of the S x S cells instead applies one shared layer of `features` / S^2 units to its own
    channels.
    """

    stored_name = "dense"

    features: int
    negative_slope: float = LEAKY
    per_cell: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "N *inputs"], config: LayerConfig) -> Float[Array, "N *outputs"]:
        features = config.scale_channels(self.features)
        if self.per_cell:
            y = self.apply_affine(x, features // config.grid.size**2)
        else:
            y = self.apply_affine(jax.lax.collapse(x, 1), features)
        return apply_activation(y, self.negative_slope)


class LocallyConnected(nn.Module):
    """A convolution with a separate kernel and bias at each position, and a leaky ReLU."""

    stored_name = "local"

    size: int
    filters: int

    @nn.compact
    def __call__(self, x: Float[Array, "N H W C"], config: LayerConfig) -> Float[Array, "N H W filters"]:
        patches = im2col(x, self.size)
        _, height, width, patch_size = patches.shape
        filters = config.scale_channels(self.filters)
        kernel_init = nn.initializers.he_uniform(batch_axis=(0, 1))
        kernel = self.param("kernel", kernel_init, (height, width, patch_size, filters))
        bias = self.param("bias", nn.initializers.zeros, (height, width, filters))
        y = add_bias(mixed_precision_einsum("nhwi,hwio->nhwo", patches, kernel), bias)
        return apply_activation(y, LEAKY).astype(x.dtype)


class Dropout(nn.Module):
    """Dropout of single elements or, if `channelwise`, of whole channels."""

    stored_name = "dropout"

    channelwise: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "N *rest"], config: LayerConfig) -> Float[Array, "N *rest"]:
        if not config.train or not config.dropout:
            return x
        return dropout(self.make_rng("dropout"), x, config.dropout, self.channelwise)


class Output(Affine):
    """The linear output layer, in float32. By default it is fully connected, with a zero initial bias as in Darknet.

    Attributes:
      per_cell: each cell applies one shared layer to its own channels.
      shared_box: as `per_cell`, and a cell's B predictors share one box, with separate confidences.
    """

    stored_name = "output"

    per_cell: bool = False
    shared_box: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "N *rest"], config: LayerConfig) -> Float[Array, "N S S depth"]:
        x = x.astype(jnp.float32)
        grid = config.grid
        bias_prior = get_output_bias_prior(grid)
        if self.shared_box:
            unique_columns, inverse_indices = get_shared_box_columns(grid)
            bias_init = nn.initializers.constant(bias_prior[unique_columns])
            return self.apply_affine(x, len(unique_columns), OUTPUT_KERNEL_INIT, bias_init)[..., inverse_indices]
        if self.per_cell:
            return self.apply_affine(x, grid.depth, OUTPUT_KERNEL_INIT, nn.initializers.constant(bias_prior))
        y = self.apply_affine(jax.lax.collapse(x, 1), math.prod(grid.shape), OUTPUT_KERNEL_INIT)
        return y.reshape(-1, *grid.shape)
