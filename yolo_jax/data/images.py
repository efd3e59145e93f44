"""The image decoder that training, evaluation and prediction share."""

import contextlib
import importlib.util
import io
import os
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from jaxtyping import Shaped, UInt8
from PIL import ExifTags, Image, ImageFile, ImageOps

from yolo_jax import limits
from yolo_jax.data.color import convert_to_rgb
from yolo_jax.data.files import File
from yolo_jax.data.samples import ImageSource
from yolo_jax.errors import UserError
from yolo_jax.ops.preprocessing import validate_images
from yolo_jax.ops.resize import darknet_resize
from yolo_jax.runtime.paths import parse_path

FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "AVIF"]  # Not EPS, which Pillow passes to Ghostscript.
HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1", b"ftyphevc")  # Bytes 4 to 12 of a file.
DECODER_BLOCK_BYTES = 1 << 20  # Pillow takes the GIL between blocks, so large blocks let threads decode in parallel.
JPEG_START_MARKER = b"\xff\xd8"
JPEG_END_MARKER = b"\xff\xd9"
MAX_MISSING_JPEG_ROWS = 17  # One 16-pixel row of MCUs, plus one pixel row that chroma upsampling affects.
PADDING_COLOR = (128, 128, 128)  # As in augmentation.
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180, 4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE, 6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}  # fmt: skip


class DecodedImage(NamedTuple):
    """An RGB image with its EXIF orientation applied.

    Attributes:
      pixels: the image, which is smaller than `size` if the decoder downscaled it.
      size: the (width, height) at full resolution.
      orientation: the EXIF orientation that was applied, from 1 to 8.
      decode_warning: describes corruption that the decoder tolerated, or is "". Dataset validation reports it.
    """

    pixels: Image.Image
    size: tuple[int, int]
    orientation: int
    decode_warning: str = ""


def read_image(image: str | os.PathLike[str] | ImageSource) -> UInt8[np.ndarray, "H W 3"]:
    """Reads an image with the decoder that training uses.

    Args:
      image: a path, or the `image` of a dataset's sample.

    Returns:
      RGB uint8 pixels [H, W, 3], with the EXIF orientation applied.

    Raises:
      UserError: if the file is missing, corrupt, in an unsupported format or too large.
    """
    if isinstance(image, str | os.PathLike) and not isinstance(image, File):
        image = File.from_path(parse_path(image))
    return np.array(decode_image(image).pixels)


def decode_image(source: ImageSource, min_size: int | None = None, data: bytes | None = None) -> DecodedImage:
    """Decodes an image to RGB and applies its EXIF orientation.

    Args:
      source: the encoded image.
      min_size: allows a JPEG to be downscaled during decoding, as long as both sides stay at least this long.
      data: the result of `source.read()`, if the caller has it already.

    Raises:
      UserError: as for `read_image`.
    """
    if data is None:
        data = source.read()
    with translate_decode_errors(source, data):
        image = open_image(io.BytesIO(data))
        width, height = image.size
        limits.validate_limit(limits.MAX_IMAGE_PIXELS, width * height, f"{source}: the number of pixels")
        exif_value = image.getexif().get(ExifTags.Base.Orientation, 1)
        orientation = int(exif_value) if exif_value in range(1, 9) else 1
        decode_warning = ""
        try:
            pixels = _load_pixels(data, min_size, image)
        except OSError:
            data = data.rstrip(b"\xff")  # The file may end in the middle of a marker.
            if not _is_nearly_complete_jpeg(data):
                raise
            pixels = _load_pixels(data + JPEG_END_MARKER, min_size)
            decode_warning = "JPEG truncated within its last rows: decoded anyway"
        if orientation > 1 and image.format != "TIFF":  # Pillow applies a TIFF's orientation itself.
            pixels = pixels.transpose(EXIF_TRANSPOSES[orientation])
            if orientation > 4:
                width, height = height, width
        return DecodedImage(pixels, (width, height), orientation, decode_warning)


def open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    """Like `PIL.Image.open`, for the supported formats only, and for HEIC without registering a Pillow plugin."""
    try:
        return Image.open(file, formats=FORMATS)
    except Image.UnidentifiedImageError:
        if not importlib.util.find_spec("pillow_heif"):
            raise
        import pillow_heif

        file.seek(0)
        if not pillow_heif.is_supported(file):
            raise
        image: ImageFile.ImageFile = pillow_heif.HeifImageFile(file)
        return image


def to_pil_image(image: Any) -> Image.Image:
    """Converts a path, a Pillow image, or an RGB array [H, W, 3] (uint8, or float in 0..1) to an RGB Pillow image.

    Raises:
      UserError: if the file cannot be read, or the array has the wrong shape, dtype or range.
    """
    if isinstance(image, Image.Image):
        return convert_to_rgb(ImageOps.exif_transpose(image))
    if not hasattr(image, "shape"):
        return Image.fromarray(read_image(image))
    pixels = np.asarray(image)
    validate_images(pixels)
    if pixels.ndim != 3:
        raise UserError(f"An image must be [H, W, 3]; this has the shape {pixels.shape}.")
    if pixels.dtype != np.uint8:
        pixels = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels)


def crop_with_padding(image: Image.Image, box: Sequence[int]) -> Image.Image:
    """Returns the xyxy `box` of an RGB `image`. The box may extend past the right and bottom edges."""
    left, top, right, bottom = box
    crop = Image.new("RGB", (right - left, bottom - top), PADDING_COLOR)
    crop.paste(image, (-left, -top))
    return crop


def resize_on_host(
    image: Image.Image, size: int, resize_method: str = "antialiased"
) -> Shaped[np.ndarray, "size size 3"]:
    """The host's equivalent of `ops.resize`. Returns uint8, or float32 in 0..1 for resize_method="darknet"."""
    if resize_method == "darknet":
        return (darknet_resize(np.asarray(image), size) / 255).astype(np.float32)
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def get_min_decode_size(size: int, resize_method: str) -> int | None:
    """Returns the `min_size` for `decode_image` before a resize to `size`.

    Decoding at twice the target size changes the antialiased result by about one 8-bit level. Darknet's method does
    not antialias, so it needs the full resolution.
    """
    return None if resize_method == "darknet" else 2 * size


def decode_and_resize(
    source: ImageSource, size: int, resize_method: str
) -> tuple[Shaped[np.ndarray, "size size 3"], tuple[int, int]]:
    """Returns the image as `resize_on_host` gives it, and its original (width, height)."""
    image = decode_image(source, get_min_decode_size(size, resize_method))
    return resize_on_host(image.pixels, size, resize_method), image.size


def encode_png(pixels: UInt8[np.ndarray, "H W 3"]) -> bytes:
    """Returns `pixels` as an uncompressed PNG file."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()


@contextlib.contextmanager
def translate_decode_errors(source: ImageSource, data: bytes) -> Iterator[None]:
    """Converts Pillow's errors to a `UserError` that names `source`. `data` is the file's content, or its start."""
    try:
        yield
    except UserError:
        raise
    except Image.UnidentifiedImageError as error:
        if data[4:12] in HEIC_BRANDS and not importlib.util.find_spec("pillow_heif"):
            raise UserError(f"{source} is a HEIC image. To read those: pip install pillow-heif") from error
        raise UserError(f"{source} is not an image in a known format. Replace or remove it.") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        if (Image.MAX_IMAGE_PIXELS or limits.MAX_IMAGE_PIXELS) >= limits.MAX_IMAGE_PIXELS:
            raise UserError(f"{source} has more pixels than the limit of {limits.MAX_IMAGE_PIXELS:,}.") from error
        raise UserError(
            f"{source} has more pixels than Pillow's limit allows. To read images up to the limit of "
            f"{limits.MAX_IMAGE_PIXELS:,} pixels, set PIL.Image.MAX_IMAGE_PIXELS = {limits.MAX_IMAGE_PIXELS:_}."
        ) from error
    except Exception as error:  # Pillow's plugins raise errors of many types on corrupt files.
        raise UserError(f"{source} is a corrupt image ({error}). Replace or remove it.") from error


def _load_pixels(data: bytes, min_size: int | None = None, image: ImageFile.ImageFile | None = None) -> Image.Image:
    """Decodes `data` to RGB. `image` is the same file, if it is already open."""
    image = image or open_image(io.BytesIO(data))
    if min_size:
        image.draft(None, (min_size, min_size))
    image.decodermaxblock = DECODER_BLOCK_BYTES
    return convert_to_rgb(image, reopen=lambda: open_image(io.BytesIO(data)))


def _is_nearly_complete_jpeg(data: bytes) -> bool:
    """Returns whether `data` is a JPEG that lacks at most its last row of blocks.

    It decodes the file twice, with and without filler bytes appended. The pixel rows that differ were missing.
    """
    if not data.startswith(JPEG_START_MARKER):
        return False
    unpadded = np.asarray(_load_pixels(data + JPEG_END_MARKER))
    padded = np.asarray(_load_pixels(data + b"\x55\xaa" * 64 + JPEG_END_MARKER))
    required_rows = len(unpadded) - MAX_MISSING_JPEG_ROWS
    return required_rows > 0 and bool(np.array_equal(unpadded[:required_rows], padded[:required_rows]))
