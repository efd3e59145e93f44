"""Weight compression for the model file: uniform per-column quantization, followed by Huffman coding."""

import math
import re
import zlib
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, UInt8

MIN_BITS = 4
MAX_BITS = 8
MIN_QUANTIZED_SIZE = 20_000  # Elements. Smaller arrays, such as biases and norms, add little to the file.
MIN_LOW_BIT_HEAD_KERNEL_SIZE = 1_000_000  # Includes the paper's head even at half width, but no "conv" head.
# A normal variable that is quantized in steps of NORMAL_SPREAD * std / 2**n has n bits of entropy.
NORMAL_SPREAD = math.sqrt(2 * math.pi * math.e)
# Errors in a transformer's patch embedding reach every later layer, and errors in the output layer move the boxes.
SENSITIVE_KERNEL_PATTERN = re.compile(r"params/((trunk/)?patches1|head/output1)/kernel")


class QuantizedArray(NamedTuple):
    """An array in which each element is an int8 code times the scale of its column (its index on the last axis).

    Attributes:
      codes: the int8 codes in row-major order, as a zlib stream.
      scales: the quantization step of each column.
    """

    codes: UInt8[np.ndarray, " bytes"]
    scales: Float[np.ndarray, " columns"]

    @classmethod
    def quantize(cls, array: Float[np.ndarray, "*rows columns"], bits: int) -> Self:
        """Returns `array` compressed to about `bits` bits per element."""
        matrix = array.reshape(-1, array.shape[-1])
        column_rms = np.sqrt(np.square(matrix, dtype=np.float64).mean(0))
        entropy_scales = column_rms * NORMAL_SPREAD / 2**bits
        int8_scales = np.abs(matrix).max(0) / 127  # The smallest with which no code overflows.
        scales = np.maximum(entropy_scales, int8_scales).astype(np.float32).clip(np.finfo(np.float32).tiny)
        compressor = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        codes = compressor.compress(np.round(matrix / scales).astype(np.int8).tobytes()) + compressor.flush()
        return cls(np.frombuffer(codes, np.uint8), scales)

    def dequantize(self, shape: tuple[int, ...]) -> Float[np.ndarray, "*rows columns"]:
        """Returns the float32 array. Raises ValueError or zlib.error unless the codes decode to `shape`."""
        codes = zlib.decompressobj().decompress(self.codes.data, math.prod(shape) + 1)
        return (np.frombuffer(codes, np.int8).reshape(-1, shape[-1]) * self.scales).reshape(shape)


def is_quantized_shape(shape: tuple[int, ...]) -> bool:
    """Returns whether a quantized model file stores an array of this shape as a `QuantizedArray`."""
    return len(shape) > 1 and math.prod(shape) >= MIN_QUANTIZED_SIZE


def choose_bits(name: str, size: int, requested_bits: int) -> int:
    """Returns the bits per element for the array `name`: `requested_bits` for most kernels, and otherwise MAX_BITS."""
    is_kernel = name.startswith("params/") and name.endswith("/kernel")
    is_small_head_array = name.startswith("params/head/") and size < MIN_LOW_BIT_HEAD_KERNEL_SIZE
    if not is_kernel or is_small_head_array or SENSITIVE_KERNEL_PATTERN.fullmatch(name):
        return MAX_BITS
    return requested_bits
