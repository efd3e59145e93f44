"""The residual block of ResNet."""

import flax.linen as nn
from jaxtyping import Array, Float

from yolo_jax.models.layers import LINEAR, RELU, Conv, LayerConfig, apply_activation


class Residual(nn.Module):
    """A basic or bottleneck block of He et al. 2016. As in timm, a bottleneck strides in its 3 x 3 convolution."""

    stored_name = "residual"

    filters: int
    stride: int = 1
    bottleneck: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "N H W C"], config: LayerConfig) -> Float[Array, "N h w outputs"]:
        # (kernel size, filters, stride) of each convolution.
        if self.bottleneck:
            output_filters = 4 * self.filters
            conv_specs = [(1, self.filters, 1), (3, self.filters, self.stride), (1, output_filters, 1)]
        else:
            output_filters = self.filters
            conv_specs = [(3, self.filters, self.stride), (3, output_filters, 1)]
        y = x
        for index, (size, filters, stride) in enumerate(conv_specs, 1):
            negative_slope = LINEAR if index == len(conv_specs) else RELU
            conv = Conv(size, filters, stride, negative_slope=negative_slope, batch_norm=True, name=f"conv{index}")
            y = conv(y, config)
        if self.stride > 1 or x.shape != y.shape:
            shortcut = Conv(1, output_filters, self.stride, negative_slope=LINEAR, batch_norm=True, name="shortcut")
            x = shortcut(x, config)
        return apply_activation(x + y, RELU)
