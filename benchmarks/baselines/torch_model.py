"""Converts a yolo_jax detector to a PyTorch model with the same layers and weights."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from yolo_jax.detector import Detector, list_layers
from yolo_jax.models import context, layers, residual, transformer
from yolo_jax.models.network import flatten_variables

HWIO_TO_OIHW = (3, 2, 0, 1)


class TorchModel(nn.Module):
    """Maps normalized NCHW images to the output grid [N, S, S, 5B + C].

    Each weight is an attribute named after its path in the model file: "params/trunk/conv1/kernel" becomes
    `trunk_conv1_kernel`. The `name` arguments below are prefixes of those attributes.

    Args:
      detector: provides the layers and the weights.
      head_only: if True, the input is the trunk's NCHW features.
    """

    def __init__(self, detector: Detector, head_only: bool = False) -> None:
        super().__init__()
        self.grid = detector.grid
        self.dropout_rate = detector.network.head.dropout
        prefixes = ("head",) if head_only else ("trunk", "head")
        self.layers = [
            (path.replace("/", "_"), layer) for path, layer in list_layers(detector) if path.startswith(prefixes)
        ]
        for path, array in flatten_variables(detector.variables).items():
            collection, *keys = path.split("/")
            name = "_".join(keys)
            if not name.startswith(prefixes):
                continue
            tensor = torch.tensor(np.asarray(array))
            if name.endswith("kernel"):
                tensor = (tensor.permute(HWIO_TO_OIHW) if tensor.ndim == 4 else tensor.T).contiguous()
            if name.endswith("positions"):
                tensor = _resize_position_embedding(tensor, detector.input_size // transformer.PATCH_SIZE)
            if collection == "params":
                self.register_parameter(name, nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        block_outputs: list[Tensor] = []
        for name, layer in self.layers:
            x = self._apply_layer(x, name, layer, block_outputs)
        return x

    def _apply_layer(self, x: Tensor, name: str, layer: Any, block_outputs: list[Tensor]) -> Tensor:
        """Applies one layer. Transformer blocks append to `block_outputs`, and the readout consumes it."""
        if isinstance(layer, layers.Conv):
            return self._apply_conv(x, name, layer.negative_slope, layer.stride)
        if isinstance(layer, layers.Pool):
            return functional.max_pool2d(x, layer.size, stride=2, padding=layer.size % 2)
        if isinstance(layer, layers.Dropout):
            dropout = functional.dropout2d if layer.channelwise else functional.dropout
            return dropout(x, self.dropout_rate, self.training)
        if isinstance(layer, layers.Dense):
            return _apply_activation(self._apply_linear(_to_nhwc(x).flatten(1), name), layer.negative_slope)
        if isinstance(layer, layers.Output):
            x = _to_nhwc(x) if layer.per_cell else _to_nhwc(x).flatten(1)
            return self._apply_linear(x, name).float().reshape(-1, *self.grid.shape)
        if isinstance(layer, residual.Residual):
            return self._apply_residual_block(x, name, layer)
        if isinstance(layer, context.Dilated):
            return x + self._apply_conv(x, f"{name}_conv", dilation=layer.dilation)
        if isinstance(layer, context.SubpixelConv):
            x = self._apply_conv(x, f"{name}_conv").unflatten(1, (2, 2, -1))
            return x.permute(0, 3, 4, 1, 5, 2).flatten(4).flatten(2, 3)  # Depth to space.
        if isinstance(layer, context.ResizeToGrid):
            return x if int(x.shape[-1]) == self.grid.size else _resize_feature_map(x, self.grid.size)
        if isinstance(layer, context.Context):
            return self._apply_context_block(x, name, layer)
        if isinstance(layer, transformer.PatchEmbedding):
            return self._embed_patches(x, name)
        if isinstance(layer, transformer.Block):
            x = self._apply_transformer_block(x, name)
            if layer.is_output:
                block_outputs.append(x)
            return x
        if isinstance(layer, transformer.Readout):
            size = math.isqrt(int(x.shape[1]) - 1)
            features = [self._apply_layer_norm(tokens[:, 1:], f"{name}_norm") for tokens in block_outputs]
            return torch.cat(features, -1).unflatten(1, (size, size)).permute(0, 3, 1, 2)
        raise NotImplementedError(f"TorchModel does not implement the layer {type(layer).__name__}.")

    def _get_weights(self, name: str, *suffixes: str) -> list[Any]:
        """Returns the layer's weight for each of `suffixes`, or None where it has none."""
        return [getattr(self, f"{name}_{suffix}", None) for suffix in suffixes]

    def _apply_linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, *self._get_weights(name, "kernel", "bias"))

    def _apply_layer_norm(self, x: Tensor, name: str) -> Tensor:
        scale, bias = self._get_weights(name, "scale", "bias")
        return functional.layer_norm(x, scale.shape, scale, bias, transformer.LAYER_NORM_EPSILON)

    def _apply_conv(
        self, x: Tensor, name: str, negative_slope: float = layers.LEAKY, stride: int = 1, dilation: int = 1
    ) -> Tensor:
        kernel, bias = self._get_weights(name, "kernel", "bias")
        padding = int(kernel.shape[-1]) // 2 * dilation
        x = functional.conv2d(x, kernel, bias, stride, padding, dilation)
        if bias is None:
            mean, variance, scale, norm_bias = self._get_weights(f"{name}_norm", "mean", "var", "scale", "bias")
            x = functional.batch_norm(x, mean, variance, scale, norm_bias, self.training, eps=layers.NORM_EPSILON)
        return _apply_activation(x, negative_slope)

    def _apply_residual_block(self, x: Tensor, name: str, layer: residual.Residual) -> Tensor:
        strides = (1, layer.stride, 1) if layer.bottleneck else (layer.stride, 1)
        y = x
        for index, stride in enumerate(strides, 1):
            negative_slope = layers.LINEAR if index == len(strides) else layers.RELU
            y = self._apply_conv(y, f"{name}_conv{index}", negative_slope, stride)
        if hasattr(self, f"{name}_shortcut_kernel"):
            x = self._apply_conv(x, f"{name}_shortcut", layers.LINEAR, layer.stride)
        return functional.relu(x + y)

    def _apply_context_block(self, x: Tensor, name: str, layer: context.Context) -> Tensor:
        half_size = math.ceil(self.grid.size / 2)
        downsampled = _resize_feature_map(x, half_size)
        y = downsampled
        for index, dilation in enumerate(layer.dilations, 1):
            if index % 2:
                y = self._apply_local_attention(y, f"{name}_extent{index}", half_size)
            y = y + self._apply_conv(y, f"{name}_dilated{index}_conv", dilation=dilation)
        return x + _resize_feature_map(y - downsampled, self.grid.size)

    def _apply_local_attention(self, x: Tensor, name: str, size: int) -> Tensor:
        coordinates = torch.arange(size, device=x.device) - (size - 1) / 2
        positions = torch.cartesian_prod(coordinates, coordinates)
        sigmas = torch.tensor(context.ATTENTION_SIGMAS, device=x.device)
        distance_bias = -((positions[:, None] - positions[None]) ** 2).sum(-1) / (2 * sigmas[:, None, None] ** 2)

        tokens = self._apply_layer_norm(_to_nhwc(x).flatten(1, 2), f"{name}_norm")
        query_key = _split_heads(self._apply_linear(tokens, f"{name}_traits"), len(sigmas))
        values = _split_heads(self._apply_linear(tokens, f"{name}_values"), len(sigmas))
        logits = query_key @ query_key.transpose(2, 3) * int(query_key.shape[-1]) ** -0.5
        weights = torch.softmax(logits + distance_bias, -1)

        mean = weights @ positions
        std = ((weights @ positions**2 - mean**2).clamp(min=0) + 0.1).sqrt()
        y = torch.cat([weights @ values, mean - positions, std - 1], -1).transpose(1, 2).flatten(2)
        return x + self._apply_linear(y, f"{name}_mix").unflatten(1, (size, size)).permute(0, 3, 1, 2)

    def _embed_patches(self, x: Tensor, name: str) -> Tensor:
        kernel, bias, class_token, positions = self._get_weights(name, "kernel", "bias", "class_token", "positions")
        kernel = kernel.reshape(-1, transformer.PATCH_SIZE, transformer.PATCH_SIZE, 3).permute(0, 3, 1, 2)
        tokens = functional.conv2d(x, kernel, bias, transformer.PATCH_SIZE).flatten(2).transpose(1, 2)
        return torch.cat([class_token.expand(tokens.shape[0], -1, -1), tokens], 1) + positions

    def _apply_transformer_block(self, x: Tensor, name: str) -> Tensor:
        attention_scale, mlp_scale = self._get_weights(name, "gain1", "gain2")
        y = self._apply_layer_norm(x, f"{name}_norm1")
        query, key, value = (
            _split_heads(self._apply_linear(y, f"{name}_{projection}"), transformer.ATTENTION_HEAD_COUNT)
            for projection in ("query", "key", "value")
        )
        y = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        x = x + attention_scale * self._apply_linear(y, f"{name}_mix")

        y = self._apply_layer_norm(x, f"{name}_norm2")
        y = functional.gelu(self._apply_linear(y, f"{name}_expand"))
        return x + mlp_scale * self._apply_linear(y, f"{name}_reduce")


def _apply_activation(x: Tensor, negative_slope: float) -> Tensor:
    if negative_slope == layers.LINEAR:
        return x
    if negative_slope == layers.RELU:
        return functional.relu(x, inplace=True)
    return functional.leaky_relu(x, negative_slope, inplace=True)


def _to_nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1) if x.ndim == 4 else x


def _split_heads(x: Tensor, head_count: int) -> Tensor:
    """Converts [N, tokens, C] to [N, heads, tokens, C / heads]."""
    return x.unflatten(-1, (head_count, int(x.shape[-1]) // head_count)).transpose(1, 2)


def _resize_feature_map(x: Tensor, size: int) -> Tensor:
    """Applies an antialiased bilinear resize as two matmuls, because the ONNX exporter has no such operation."""
    input_size = int(x.shape[-1])
    centers = (torch.arange(size, device=x.device) + 0.5) * input_size / size - 0.5
    distances = (torch.arange(input_size, device=x.device) - centers[:, None]).abs()
    weights = (1 - distances / max(1, input_size / size)).clamp(min=0)
    weights = weights / weights.sum(1, keepdim=True)
    return weights @ x @ weights.T


def _resize_position_embedding(positions: Tensor, size: int) -> Tensor:
    class_position, patch_positions = positions[:, :1], positions[:, 1:]
    patch_positions = patch_positions.unflatten(1, (transformer.POSITION_GRID_SIZE,) * 2).permute(0, 3, 1, 2)
    patch_positions = functional.interpolate(patch_positions, (size, size), mode="bicubic")
    return torch.cat([class_position, patch_positions.flatten(2).transpose(1, 2)], 1)
