"""Reads Darknet's weights files: a header, then unnamed float32 arrays. The file size identifies the network."""

import dataclasses
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import jax
import numpy as np

from yolo_jax.detector import Detector, PretrainedTrunk, list_layers
from yolo_jax.errors import UserError
from yolo_jax.models.layers import NORM_EPSILON, Conv, Dense, LocallyConnected, Output
from yolo_jax.models.network import Head, Network, Trunk, flatten_variables, unflatten_variables
from yolo_jax.ops.class_names import VOC_CLASSES
from yolo_jax.ops.grid import Grid
from yolo_jax.ops.preprocessing import Preprocessing
from yolo_jax.runtime.devices import copy_to_device
from yolo_jax.weights.array_checks import validate_finite
from yolo_jax.weights.model_file import Model, get_model_shapes

INPUT_SIZE = 448
GRID_SIZE = 7
DARKNET_NORM_EPSILON = 1e-6
LayerArrays = dict[str, np.ndarray]  # Keyed by variable path, with {} in place of the layer's name.


class DarknetLayout(NamedTuple):
    """One of Darknet's YOLOv1 networks.

    Attributes:
      trunk, head, batch_norm: the equivalent `Trunk` and `Head` settings. An ImageNet network has no head.
      float_count: the number of floats in its file, with VOC's 20 classes.
      boxes: the number of predictors per cell, B.
      output_fan_in: the number of inputs of its output layer.
    """

    trunk: str
    head: str | None
    batch_norm: bool
    float_count: int
    boxes: int = 0
    output_fan_in: int = 0

    def count_floats(self, class_count: int) -> int:
        """Returns the number of floats in the file of this network with `class_count` classes."""
        if self.head is None:
            return self.float_count
        floats_per_class = GRID_SIZE**2 * (self.output_fan_in + 1)
        return self.float_count + (class_count - len(VOC_CLASSES)) * floats_per_class


LAYOUTS = {
    "paper": DarknetLayout("paper", "dense", False, 271_703_550, 2, 4096),
    "small": DarknetLayout("paper", "dense_small", False, 93_970_430, 2, 4096),
    "fast": DarknetLayout("fast", "dense_fast", False, 45_089_374, 2, 4096),
    "v1_1": DarknetLayout("paper", "local", True, 197_328_243, 3, GRID_SIZE**2 * 256),
    "tiny_v1_1": DarknetLayout("fast", "dense_tiny", True, 27_099_950, 2, GRID_SIZE**2 * 256),
    "ImageNet trunk": DarknetLayout("paper", None, False, 22_403_136),
    "ImageNet trunk with batch norm": DarknetLayout("paper", None, True, 22_430_400),
    "ImageNet classifier": DarknetLayout("paper", None, False, 23_428_136),
    "ImageNet classifier with batch norm": DarknetLayout("paper", None, True, 23_455_400),
}


def read_darknet(path: Path, class_names: Sequence[str] | None = None) -> Model:
    """Reads a Darknet weights file.

    Args:
      path: the file.
      class_names: the classes that it was trained on. The default is VOC's.

    Returns:
      A detector, or the trunk of an ImageNet network.

    Raises:
      UserError: if the file size matches no network in `LAYOUTS`, or a weight is not finite.
    """
    class_names = tuple(class_names or VOC_CLASSES)
    with path.open("rb") as file:
        is_input_major = _read_header(file)
        layout = _identify_layout(path, path.stat().st_size - file.tell(), len(class_names))
        model = create_darknet_template(layout, class_names)
        shapes = {name: leaf.shape for name, leaf in flatten_variables(get_model_shapes(model)).items()}

        arrays: dict[str, jax.Array] = {}
        input_channels = 3
        for layer_name, layer in list_layers(model):
            kernel_shape = shapes.get(f"params/{layer_name}/kernel", ())
            if isinstance(layer, Conv):
                layer_arrays = _read_convolution(file, kernel_shape, layout.batch_norm)
            elif isinstance(layer, LocallyConnected):
                layer_arrays = _read_locally_connected(file, kernel_shape, layer.size)
            elif isinstance(layer, Dense | Output):
                layer_arrays = _read_dense(file, kernel_shape, input_channels, is_input_major)
            else:
                continue
            if isinstance(layer, Output):
                permutation = get_output_permutation(Grid(GRID_SIZE, layout.boxes, len(class_names)))
                layer_arrays = {name: array[..., permutation] for name, array in layer_arrays.items()}
            validate_finite(path, layer_name, *layer_arrays.values())
            arrays |= {name.format(layer_name): copy_to_device(array) for name, array in layer_arrays.items()}
            input_channels = kernel_shape[-1]
    return dataclasses.replace(model, variables=unflatten_variables(arrays))


def create_darknet_template(layout: DarknetLayout, class_names: tuple[str, ...] = VOC_CLASSES) -> Model:
    """Returns the model of `layout`, with Darknet's preprocessing and empty variables."""
    trunk = Trunk(layout.trunk, layout.batch_norm)
    if layout.batch_norm:  # These later networks take pixels in 0..1, and the earlier ones in -1..1.
        preprocessing = Preprocessing("darknet", mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))
    else:
        preprocessing = Preprocessing("darknet")
    if layout.head is None:
        return PretrainedTrunk({}, trunk, preprocessing)
    head = Head(layout.head, layout.batch_norm, grid=Grid(GRID_SIZE, layout.boxes, len(class_names)))
    return Detector({}, Network(trunk, head), INPUT_SIZE, class_names, preprocessing)


def get_output_permutation(grid: Grid) -> np.ndarray:
    """Returns the index in Darknet's output vector of each element of a flattened [S, S, 5B + C] output.

    Darknet's vector has three sections: the classes of all cells, then their confidences, then their boxes.
    """
    cell_count = grid.size**2
    section_ends = np.cumsum([cell_count * grid.classes, cell_count * grid.boxes])
    classes, confidences, boxes = np.split(np.arange(cell_count * grid.depth), section_ends)
    predictors = np.concatenate([boxes.reshape(cell_count, -1, 4), confidences.reshape(cell_count, -1, 1)], axis=-1)
    return np.concatenate([predictors.reshape(cell_count, -1), classes.reshape(cell_count, -1)], axis=-1).ravel()


def _read_header(file: BinaryIO) -> bool:
    """Consumes the header. Returns whether dense matrices are stored as [in, out], as before December 2015."""
    major, minor, _ = struct.unpack("<3i", file.read(12).ljust(12))
    has_64_bit_image_count = major * 10 + minor >= 2 and major < 1000 and minor < 1000
    file.read(8 if has_64_bit_image_count else 4)
    return bool(major > 1000 or minor > 1000)


def _identify_layout(path: Path, byte_count: int, class_count: int) -> DarknetLayout:
    for layout in LAYOUTS.values():
        if byte_count == 4 * layout.count_floats(class_count):
            return layout
    float_count, extra_bytes = divmod(byte_count, 4)
    actual_size = f"{float_count:,} floats" + (f" and {extra_bytes} bytes" if extra_bytes else "")
    raise UserError(
        f"{path} has {actual_size} after its header. With {class_count} classes, Darknet's YOLOv1 files have:",
        *(f"  {layout.count_floats(class_count):>11,}  {name}" for name, layout in LAYOUTS.items()),
        "If it was trained on other classes, give their names (--classes, or class_names=). If not, download it again.",
    )


def _read_array(file: BinaryIO, *shape: int) -> np.ndarray:
    return np.fromfile(file, "<f4", math.prod(shape)).reshape(shape)


def _read_convolution(file: BinaryIO, kernel_shape: tuple[int, ...], batch_norm: bool) -> LayerArrays:
    kernel_size, _, input_channels, output_channels = kernel_shape
    if batch_norm:
        bias, scale, mean, variance = _read_array(file, 4, output_channels)
        # Darknet divides by sqrt(variance) + epsilon, Flax by sqrt(variance + epsilon). The scale absorbs the ratio.
        with np.errstate(all="ignore"):  # The caller rejects values that are not finite.
            scale = scale * np.sqrt(variance + NORM_EPSILON) / (np.sqrt(variance) + DARKNET_NORM_EPSILON)
        arrays = {
            "params/{}/norm/bias": bias,
            "params/{}/norm/scale": scale,
            "batch_stats/{}/norm/mean": mean,
            "batch_stats/{}/norm/var": variance,
        }
    else:
        arrays = {"params/{}/bias": _read_array(file, output_channels)}
    kernel = _read_array(file, output_channels, input_channels, kernel_size, kernel_size)
    return arrays | {"params/{}/kernel": kernel.transpose(2, 3, 1, 0)}


def _read_locally_connected(file: BinaryIO, kernel_shape: tuple[int, ...], kernel_size: int) -> LayerArrays:
    height, width, patch_length, output_channels = kernel_shape
    input_channels = patch_length // kernel_size**2
    bias = _read_array(file, output_channels, height, width)
    kernel = _read_array(file, height, width, output_channels, input_channels, kernel_size, kernel_size)
    return {
        "params/{}/bias": bias.transpose(1, 2, 0),
        "params/{}/kernel": kernel.transpose(0, 1, 4, 5, 3, 2).reshape(kernel_shape),
    }


def _read_dense(
    file: BinaryIO, kernel_shape: tuple[int, ...], input_channels: int, is_input_major: bool
) -> LayerArrays:
    input_count, output_count = kernel_shape
    bias = _read_array(file, output_count)
    if is_input_major:
        matrix = _read_array(file, input_count, output_count)
    else:
        matrix = _read_array(file, output_count, input_count).T
    # Darknet flattens feature maps as CHW, and this package as HWC.
    kernel = matrix.reshape(input_channels, -1, output_count).swapaxes(0, 1).reshape(kernel_shape)
    return {"params/{}/bias": bias, "params/{}/kernel": kernel}
