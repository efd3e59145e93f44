"""Converts between a model's variables and the named arrays of its model file."""

import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from yolo_jax.errors import UserError
from yolo_jax.models.network import Variables
from yolo_jax.runtime.devices import copy_to_device
from yolo_jax.runtime.threads import CPU_COUNT, prefetch_map
from yolo_jax.weights.quantization import QuantizedArray, choose_bits, is_quantized_shape
from yolo_jax.weights.safetensors_file import SafetensorsFile, read_array, read_array_shapes, read_floats

# The stored names of the two parts of a quantized array.
CODES_SUFFIX = "/codes"
SCALES_SUFFIX = "/steps"
Shapes = Mapping[str, tuple[int, ...]]


def get_named_leaves(variables: Variables) -> dict[str, Any]:
    """Returns the leaves by path, such as "params/trunk/conv1/kernel".

    Unlike `flatten_variables`, it descends into any pytree node that a custom trunk uses, such as `nn.Partitioned`.
    """
    leaves = jax.tree.leaves_with_path(variables)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def get_named_shapes(variables: Variables) -> Shapes:
    """Returns the shape of each leaf, by path."""
    return {name: np.shape(leaf) for name, leaf in get_named_leaves(variables).items()}


def build_variables(shapes: Variables, arrays: Mapping[str, Any]) -> Variables:
    """Inverts `get_named_leaves`: returns `arrays` with the tree structure and dtypes of `shapes`."""
    leaves = [arrays[name].astype(leaf.dtype) for name, leaf in get_named_leaves(shapes).items()]
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)


def encode_weights(weights: Mapping[str, Any], bits: int | None, path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays to store for `weights`.

    Args:
      weights: the model's arrays by path.
      bits: the bits per element of most kernels, or None to store everything as float32.
      path: the file that will be written, for error messages.

    Raises:
      UserError: if an array is not finite, or is an integer array that float32 cannot represent exactly.
    """
    stored_arrays = {}
    for name, weight in weights.items():
        array = np.asarray(weight, np.float32, order="C")
        if not np.isfinite(array).all():
            raise UserError(f"{path} was not written: the weights in {name} are not finite.")
        if np.issubdtype(weight.dtype, np.integer) and not np.array_equal(array, np.asarray(weight)):
            raise UserError(f"{path} was not written: float32 cannot represent the integers in {name}.")
        if bits and is_quantized_shape(array.shape):
            quantized = QuantizedArray.quantize(array, choose_bits(name, array.size, bits))
            stored_arrays[name + CODES_SUFFIX] = quantized.codes
            stored_arrays[name + SCALES_SUFFIX] = quantized.scales
        else:
            stored_arrays[name] = array
    return stored_arrays


class ArrayReader:
    """Reads the arrays of an open model file.

    Attributes:
      stored_shapes: the shape of each array in the file, by stored name.
      checksums: the CRC-32 of each array that has been read, by stored name.
    """

    def __init__(self, file: SafetensorsFile, path: Path, is_quantized: bool) -> None:
        self._file = file
        self._path = path
        self._is_quantized = is_quantized
        self.stored_shapes = read_array_shapes(file)
        self.checksums: dict[str, int] = {}

    def get_expected_shapes(self, weight_shapes: Shapes) -> dict[str, tuple[int, ...]]:
        """Returns the stored names and shapes that the file must have for weights of `weight_shapes`."""
        expected = {}
        for name, shape in weight_shapes.items():
            if self._is_quantized and is_quantized_shape(shape):
                expected[name + CODES_SUFFIX] = self.get_vector_shape(name + CODES_SUFFIX)
                expected[name + SCALES_SUFFIX] = shape[-1:]
            else:
                expected[name] = shape
        return expected

    def get_vector_shape(self, name: str) -> tuple[int, ...]:
        """Returns the expected shape of the array `name`, which has one axis of any length."""
        return (math.prod(self.stored_shapes.get(name, ())),)

    def read_weights(self, weight_shapes: Shapes) -> Iterator[tuple[str, jax.Array]]:
        """Yields each weight's name and float32 device array. Decompression and checksums run on threads."""
        arrays = prefetch_map(lambda item: self._read_weight(*item), weight_shapes.items(), CPU_COUNT)
        for name, array in zip(weight_shapes, arrays, strict=True):
            yield name, copy_to_device(array)

    def read_integers(self, name: str, dtype: str) -> np.ndarray:
        """Returns the array `name`, whose safetensors dtype must be `dtype`."""
        return self._record_checksum(name, read_array(self._file, name, self._path, (dtype,)))

    def _read_floats(self, name: str) -> np.ndarray:
        return self._record_checksum(name, read_floats(self._file, name, self._path))

    def _record_checksum(self, name: str, array: np.ndarray) -> np.ndarray:
        self.checksums[name] = zlib.crc32(array.data)
        return array

    def _read_weight(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name in self.stored_shapes:
            return self._read_floats(name)
        quantized = QuantizedArray(
            self.read_integers(name + CODES_SUFFIX, "U8"), self._read_floats(name + SCALES_SUFFIX)
        )
        try:
            return quantized.dequantize(shape)
        except (ValueError, zlib.error) as error:
            message = f"{self._path} is corrupt: {name} cannot be decompressed. Copy or download it again."
            raise UserError(message) from error
