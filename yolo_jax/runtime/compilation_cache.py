"""Enables JAX's persistent compilation cache for the commands, and recovers from corrupt entries."""

import contextlib
import os
import re
import time
import warnings
from collections.abc import Iterator
from compression import zstd
from pathlib import Path
from typing import Any

from yolo_jax.runtime.cache import get_cache_directory
from yolo_jax.runtime.storage import atomic_write

MIN_COMPILE_TIME_SECONDS = 0.05
READ_ERROR_WARNING = re.compile(r"Error reading persistent compilation cache entry for '([\w.-]+)'")
ZSTD_CHECKSUM_FLAG = 0b100  # In the frame header descriptor, which is a frame's fifth byte (RFC 8878).
TIMESTAMP_RESOLUTION_SECONDS = 2  # FAT has the coarsest modification times.


@contextlib.contextmanager
def enable_compilation_cache() -> Iterator[None]:
    """Caches the programs that are compiled in the block. JAX's own cache variables take precedence."""
    import jax

    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", MIN_COMPILE_TIME_SECONDS)
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        yield
        return
    directory = get_cache_directory() / "compiled"
    jax.config.update("jax_compilation_cache_dir", str(directory))
    _delete_entries_on_read_error(directory)
    start_time = time.time() - TIMESTAMP_RESOLUTION_SECONDS
    try:
        yield
    finally:
        for path in directory.glob("[!.]*"):
            # Another process may be writing or evicting the entry, and the disk may be full.
            with contextlib.suppress(OSError, zstd.ZstdError):
                if path.stat().st_mtime >= start_time:
                    _add_checksum(path)


def _delete_entries_on_read_error(directory: Path) -> None:
    """Installs a warning handler that deletes corrupt cache entries.

    JAX warns about a corrupt entry and recompiles, but never overwrites the entry. The warning names only the compiled
    function, so all entries of that function are deleted.
    """
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        match = READ_ERROR_WARNING.match(str(message))
        if match is None:
            show_warning(message, *args, **kwargs)
            return
        for path in directory.glob(f"{match[1]}-*"):
            path.unlink(missing_ok=True)

    warnings.filterwarnings("always", READ_ERROR_WARNING.pattern)
    warnings.showwarning = handle_warning


def _add_checksum(path: Path) -> None:
    """JAX writes Zstandard frames without the optional checksum, so it would execute an entry with a flipped bit."""
    frame = path.read_bytes()
    if len(frame) > 4 and not frame[4] & ZSTD_CHECKSUM_FLAG:
        frame = zstd.compress(zstd.decompress(frame), options={zstd.CompressionParameter.checksum_flag: True})
        with atomic_write(path, durable=False) as temporary_path:
            temporary_path.write_bytes(frame)
