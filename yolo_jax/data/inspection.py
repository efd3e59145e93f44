"""Opens images for the audit, and caches each file's properties until the file changes."""

import contextlib
import hashlib
import itertools
import json
import os
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from yolo_jax.data.files import File
from yolo_jax.data.images import decode_image
from yolo_jax.data.samples import ImageSource
from yolo_jax.errors import UserError
from yolo_jax.runtime import distributed
from yolo_jax.runtime.cache import evict_cache_entries, get_cache_directory, touch_cache_entry
from yolo_jax.runtime.console import show_progress
from yolo_jax.runtime.storage import atomic_write
from yolo_jax.runtime.threads import CPU_COUNT, prefetch_map

CACHE_VERSION = 3  # Increment when the content of an `ImageInfo` changes for the same file.
MIN_FILE_AGE_SECONDS = 2  # A newer file could be modified again without a change of its timestamp.
THUMBNAIL_SIZE = 8
IMAGES_PER_TASK = 32


class ImageInfo(NamedTuple):
    """An image's properties, in types that JSON can store.

    Attributes:
      width, height: after applying the EXIF orientation.
      orientation: the EXIF orientation, from 1 to 8.
      checksum: from `compute_checksum`.
      thumbnail: 8 x 8 RGB bytes, in hexadecimal.
      decode_warning: describes corruption that the decoder tolerated, or is "".
      error: why the image is unusable, or "". If it is set, the other fields have their defaults.
    """

    width: int = 0
    height: int = 0
    orientation: int = 1
    checksum: int = 0
    thumbnail: str = ""
    decode_warning: str = ""
    error: str = ""


def inspect_images(images: Sequence[ImageSource], description: str) -> list[ImageInfo]:
    """Returns the properties of each image. Each process opens its shard, and all receive every result.

    Args:
      images: the same on every process.
      description: names the images in the progress bar.
    """
    local_images = distributed.get_local_shard(images)
    cache = ImageInfoCache()
    signatures = [_get_file_signature(image) for image in local_images]
    infos = [cache.get_entry(signature) for signature in signatures]
    uncached_indices = [index for index, info in enumerate(infos) if info is None]

    def inspect_batch(indices: Sequence[int]) -> list[ImageInfo]:
        return [_inspect_image(local_images[index]) for index in indices]

    index_batches = itertools.batched(uncached_indices, IMAGES_PER_TASK, strict=False)
    info_batches = prefetch_map(inspect_batch, index_batches, 4 * CPU_COUNT, CPU_COUNT + 1)
    new_infos = show_progress(
        itertools.chain.from_iterable(info_batches), f"checking {description}", len(uncached_indices)
    )
    for index, info in zip(uncached_indices, new_infos, strict=True):
        infos[index] = info
        cache.set_entry(signatures[index], info)
    cache.save()
    return [ImageInfo(*info) for shard in distributed.all_gather_object(infos) for info in shard if info]


def compute_checksum(data: bytes) -> int:
    """Returns a 64-bit hash of `data`: 32 bits of its SHA-256, then its CRC-32.

    Older splits.json files store the CRC-32 alone. The high half is never zero, which distinguishes the two forms.
    """
    high_bits = int.from_bytes(hashlib.sha256(data).digest()[:4]) or 1
    return high_bits << 32 | zlib.crc32(data)


def _inspect_image(source: ImageSource) -> ImageInfo:
    try:
        data = source.read()
        image = decode_image(source, min_size=4 * THUMBNAIL_SIZE, data=data)
    except UserError as error:
        return ImageInfo(error=str(error))
    thumbnail = image.pixels.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR)
    return ImageInfo(
        *image.size, image.orientation, compute_checksum(data), thumbnail.tobytes().hex(), image.decode_warning
    )


class FileSignature(NamedTuple):
    """Identifies a file. `version` changes whenever the file does."""

    directory: str
    name: str
    version: str


def _get_file_signature(image: ImageSource) -> FileSignature | None:
    """Returns None for an image that cannot be cached."""
    if not isinstance(image, File):
        return None
    try:
        stat = os.stat(image.path)
    except OSError:
        return None
    if time.time() - stat.st_mtime < MIN_FILE_AGE_SECONDS:
        return None
    directory, name = os.path.split(image.path)
    if image.span:  # A member of an archive.
        name = f"{name} {image.span}"
    return FileSignature(directory, name, f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}")


class ImageInfoCache:
    """An on-disk cache of `ImageInfo`, with one file per image directory: a CRC-32, then JSON."""

    def __init__(self) -> None:
        self._entries_by_directory: dict[str, dict[str, Any]] = {}
        self._modified_directories: set[str] = set()

    def get_entry(self, signature: FileSignature | None) -> ImageInfo | None:
        """Returns the cached properties of the file, or None if there are none or the file has changed."""
        if signature is None:
            return None
        version, fields = self._load_entries(signature.directory).get(signature.name, (None, ()))
        return ImageInfo(*fields) if version == signature.version else None

    def set_entry(self, signature: FileSignature | None, info: ImageInfo) -> None:
        """Records `info` in memory, unless it is an error. `save` writes it."""
        if signature and not info.error:
            self._load_entries(signature.directory)[signature.name] = signature.version, info
            self._modified_directories.add(signature.directory)

    def save(self) -> None:
        """Writes the modified cache files. Errors are ignored: reading a dataset must not need a writable disk."""
        with contextlib.suppress(OSError):
            for directory in self._modified_directories:
                payload = json.dumps(self._entries_by_directory[directory]).encode()
                with atomic_write(_get_cache_path(directory), durable=False) as temporary_path:
                    temporary_path.write_bytes(zlib.crc32(payload).to_bytes(4) + payload)
            if self._modified_directories:
                evict_cache_entries(0)

    def _load_entries(self, directory: str) -> dict[str, Any]:
        if directory not in self._entries_by_directory:
            self._entries_by_directory[directory] = _read_cache_file(_get_cache_path(directory))
        return self._entries_by_directory[directory]


def _get_cache_path(directory: str) -> Path:
    digest = hashlib.sha256(os.fsencode(f"{CACHE_VERSION} {os.path.abspath(directory)}")).hexdigest()
    return get_cache_directory() / "audits" / digest[:24]


def _read_cache_file(path: Path) -> dict[str, Any]:
    """Returns no entries if the file is missing or corrupt."""
    try:
        data = path.read_bytes()
        touch_cache_entry(path)
    except OSError:
        return {}
    stored_crc, payload = data[:4], data[4:]
    return dict(json.loads(payload)) if payload and stored_crc == zlib.crc32(payload).to_bytes(4) else {}
