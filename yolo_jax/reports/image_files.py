"""Saves images with a signature in their metadata, and allocates file names that overwrite nothing without it."""

import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, PngImagePlugin

from yolo_jax.runtime.storage import atomic_write

MAX_JPEG_SIDE = 65_500
SIGNATURE = "Drawn by yolo_jax"


class UniquePathAllocator:
    """Allocates photo.jpg, then photo_2.jpg and so on, skipping inputs and existing files without the signature.

    Names are compared case-insensitively, as the default file systems of macOS and Windows do.
    """

    def __init__(self, output_directory: Path, input_paths: Sequence[Path]) -> None:
        self._output_directory = output_directory
        self._input_paths = {path.resolve() for path in input_paths}
        self._allocated_names: set[str] = set()
        self._counters: dict[str, Iterator[int]] = {}

    def allocate_path(self, stem: str, suffix: str) -> Path:
        """Returns a path in the output directory that is safe to write and has not been returned before."""
        counter = self._counters.setdefault((stem + suffix).casefold(), itertools.count(1))
        for number in counter:
            path = self._output_directory / (f"{stem}{suffix}" if number == 1 else f"{stem}_{number}{suffix}")
            is_reserved = path.name.casefold() in self._allocated_names or path.resolve() in self._input_paths
            if not is_reserved and (not path.exists() or has_image_signature(path)):
                break
        self._allocated_names.add(path.name.casefold())
        return path


def has_image_signature(path: Path) -> bool:
    """Returns whether `save_image` wrote the file at `path`."""
    try:
        with Image.open(path, formats=["JPEG", "PNG"]) as image:
            return image.info.get("comment") in (SIGNATURE, SIGNATURE.encode())
    except OSError:
        return False


def save_image(image: Image.Image, path: Path) -> None:
    """Atomically saves `image` with the signature, as PNG if `path` ends in .png and as JPEG otherwise."""
    # Encoded in memory, because Pillow's JPEG encoder does not detect a short write to a full disk.
    buffer = io.BytesIO()
    if path.suffix.lower() == ".png":
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text("comment", SIGNATURE)
        image.save(buffer, "PNG", pnginfo=metadata, compress_level=1, icc_profile=None)
    else:
        image.save(buffer, "JPEG", quality=90, comment=SIGNATURE)
    with atomic_write(path, durable=False) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def choose_image_suffix(image: Image.Image, source_path: Path) -> str:
    """Returns the extension of `source_path` if it is JPEG or PNG, else .jpg; and .png if JPEG cannot hold `image`."""
    if max(image.size) > MAX_JPEG_SIDE:
        return ".png"
    return source_path.suffix if source_path.suffix.lower() in (".jpg", ".jpeg", ".png") else ".jpg"
