"""Reads safetensors files, and translates the library's errors to UserError."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from yolo_jax.errors import UserError, validate_choice
from yolo_jax.weights.array_checks import validate_finite

SafetensorsFile = Any  # The object that `safetensors.safe_open` returns.


@contextlib.contextmanager
def open_safetensors(path: Path) -> Iterator[SafetensorsFile]:
    """Opens `path` for reading NumPy arrays. Raises UserError if the file is truncated or corrupt."""
    try:
        # With the default mmap backend, the file's pages would stay resident in addition to the arrays.
        with safetensors.safe_open(path, framework="numpy", backend="pread") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is not a complete safetensors file ({error}). Copy or download it again.") from error


def read_array_shapes(file: SafetensorsFile) -> dict[str, list[int]]:
    """Returns the shape of each array by name. It reads only the header."""
    return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 (not a dict)


def read_array(file: SafetensorsFile, name: str, path: Path, dtypes: tuple[str, ...]) -> np.ndarray:
    """Returns the array `name`. Raises UserError unless its safetensors dtype, such as "U8", is among `dtypes`."""
    validate_choice(f"{path}: the type of {name}", file.get_slice(name).get_dtype(), dtypes)
    return np.asarray(file.get_tensor(name))


def read_floats(file: SafetensorsFile, name: str, path: Path) -> np.ndarray:
    """Returns the array `name` as float32. Raises UserError unless it is a finite floating-point array."""
    array = np.asarray(read_array(file, name, path, ("F32", "F16", "BF16")), np.float32)
    validate_finite(path, name, array)
    return array
