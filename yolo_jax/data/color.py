"""Converts an image of any mode and bit depth to 8-bit RGB."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageFile

UINT16_MAX = 65535
RAW_MODE_16_BIT_RGB = re.compile(r"RGB[AX]?;16([BLN])")
OUTLIER_FRACTION = 0.001  # At each end of the histogram.
MEDIAN_BLOCK_SIZE = 3  # The median of a 3 x 3 block ignores a defective pixel, row or column.
MAX_MEDIAN_BLOCKS = 1 << 16  # A larger image is subsampled.
STUCK_VALUES = (0, 1023, 4095, 16383, UINT16_MAX)  # A dead pixel, and a hot pixel of a 10- to 16-bit sensor.
STUCK_VALUE_MARGIN = 0.1  # As a fraction of the typical range's width.
MAX_DEAD_FRACTION = 0.05  # A larger area of zeros is image content.


def convert_to_rgb(image: Image.Image, reopen: Callable[[], ImageFile.ImageFile] | None = None) -> Image.Image:
    """Returns `image` decoded to 8-bit RGB, with transparent pixels composited over white.

    Args:
      image: an image of any mode.
      reopen: opens the image's file again. Without it, 16-bit color keeps only its high bytes.
    """
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's conversion would clip these at 255.
        image = _scale_to_8_bits(np.asarray(image, np.float32), is_float=image.mode == "F")
    elif reopen and image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA"):
        image = _decode_16_bit_color(image, reopen)
    if image.has_transparency_data:  # White is what viewers and labeling tools show.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale_to_8_bits(values: Float[np.ndarray, "H W *channels"], is_float: bool = False) -> Image.Image:
    """Scales `values` from their type's nominal range, or from their own range if they use only a part of that.

    Cameras store 10 to 14 bits in a 16-bit file, and thermal cameras use a narrow band of those.
    """
    low, high = _estimate_range(values)
    if is_float and low >= 0 and high <= 255:
        low, high = 0, (1 if high <= 1 else 255)
    elif _spans_16_bits(low, high) or low == high:
        low, high = 0, UINT16_MAX
    clipped = np.nan_to_num(values, nan=low).clip(low, high)
    return Image.fromarray(((clipped - low) * (255 / (high - low))).round().astype(np.uint8))


def _spans_16_bits(low: float, high: float) -> bool:
    return low >= 0 and UINT16_MAX // 4 < high <= UINT16_MAX and high - low > UINT16_MAX // 8


def _estimate_range(values: Float[np.ndarray, "H W *channels"]) -> tuple[float, float]:
    """Returns the minimum and maximum of the finite `values`, ignoring outliers such as dead and hot pixels.

    The typical range is that of the 3 x 3 block medians, without dead blocks, and without `OUTLIER_FRACTION` at each
    end unless that makes it empty. An outlier is a value that lies outside the typical range by more than the width of
    that range, or by more than `STUCK_VALUE_MARGIN` of the width if it is one of `STUCK_VALUES`.
    """
    is_inlier = np.isfinite(values)
    medians = _compute_block_medians(values)
    medians = medians[np.isfinite(medians)]
    if np.count_nonzero(medians == 0) <= MAX_DEAD_FRACTION * medians.size:
        medians = medians[medians != 0]
    for fraction in (OUTLIER_FRACTION, 0) if medians.size else ():
        typical_low, typical_high = np.quantile(medians, [fraction, 1 - fraction]).tolist()
        width = typical_high - typical_low
        if width:
            is_inlier &= (values >= typical_low - width) & (values <= typical_high + width)
            for stuck_value in STUCK_VALUES:
                if STUCK_VALUE_MARGIN * width < max(typical_low - stuck_value, stuck_value - typical_high) <= width:
                    is_inlier &= values != stuck_value
            break
    if not is_inlier.any():
        return 0.0, 0.0
    return float(values.min(where=is_inlier, initial=np.inf)), float(values.max(where=is_inlier, initial=-np.inf))


def _compute_block_medians(values: Float[np.ndarray, "H W *channels"]) -> Float[np.ndarray, "rows columns *channels"]:
    height, width = values.shape[:2]
    if min(height, width) < MEDIAN_BLOCK_SIZE:
        return values
    stride = max(MEDIAN_BLOCK_SIZE, math.isqrt(height * width // MAX_MEDIAN_BLOCKS))
    windows = np.lib.stride_tricks.sliding_window_view(values, (MEDIAN_BLOCK_SIZE,) * 2, axis=(0, 1))
    return np.asarray(np.median(windows[::stride, ::stride], axis=(-2, -1)))


def _decode_16_bit_color(image: Image.Image, reopen: Callable[[], ImageFile.ImageFile]) -> Image.Image:
    """Returns 16-bit color scaled to 8 bits, or `image` itself if it has 8 bits or its high bytes are enough.

    Pillow keeps only the high bytes of 16-bit color. Decoding again with the opposite byte order gives the low bytes.
    """
    reopened = reopen()
    if not (reopened.tile and RAW_MODE_16_BIT_RGB.search(str(reopened.tile[0].args))):
        return image
    high_bytes = np.asarray(image)[..., :3] * np.float32(256)
    if _spans_16_bits(*_estimate_range(high_bytes)):
        return image
    reopened.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in reopened.tile]
    return _scale_to_8_bits(high_bytes + np.asarray(reopened)[..., :3])


def _swap_byte_order(decoder_args: Any) -> Any:
    """`decoder_args` is a raw mode such as "RGB;16B", or a tuple that starts with one."""
    if isinstance(decoder_args, tuple):
        return _swap_byte_order(decoder_args[0]), *decoder_args[1:]
    return decoder_args[:-1] + ("L" if decoder_args.endswith("B") else "B")
