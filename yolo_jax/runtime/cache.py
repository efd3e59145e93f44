"""The on-disk cache of data that can be recomputed, with least-recently-used eviction."""

import contextlib
import math
import os
from collections.abc import Collection, Iterator
from pathlib import Path

import platformdirs

from yolo_jax.errors import UserError
from yolo_jax.runtime.paths import parse_path

DEFAULT_CAPACITY_GIGABYTES = 50
# Downloads and the local copies of buckets are never evicted.
EVICTABLE_SUBDIRECTORIES = ("audits", "compiled", "features", "traces", "trunks")


def get_cache_directory() -> Path:
    """Returns $YOLO_JAX_CACHE, or the platform's cache directory for the package."""
    return parse_path(os.environ.get("YOLO_JAX_CACHE") or platformdirs.user_cache_dir("yolo_jax"))


def touch_cache_entry(path: Path) -> bool:
    """Marks the entry at `path` as recently used, and returns whether it exists."""
    try:
        os.utime(path)
    except PermissionError:  # Another user owns it, in a shared cache.
        pass
    except FileNotFoundError:
        return False
    return True


def evict_cache_entries(required_bytes: int, in_use: Collection[Path] = ()) -> None:
    """Deletes the least recently used entries until the cache has space for new ones.

    Args:
      required_bytes: The size of the entries that the caller is about to add.
      in_use: Entries to retain, even if the cache then exceeds its capacity.

    Raises:
      UserError: If $YOLO_JAX_CACHE_GB is not a number.
    """
    entries = sorted(_stat_entries(), key=lambda entry: max(entry[1].st_mtime, entry[1].st_atime))
    excess_bytes = required_bytes + sum(stat.st_size for _, stat in entries) - _get_capacity_bytes()
    for path, stat in entries:
        if excess_bytes > 0 and path not in in_use:
            path.unlink(missing_ok=True)
            excess_bytes -= stat.st_size


def _stat_entries() -> Iterator[tuple[Path, os.stat_result]]:
    for subdirectory in EVICTABLE_SUBDIRECTORIES:
        for directory, _, names in (get_cache_directory() / subdirectory).walk():
            for name in names:
                with contextlib.suppress(FileNotFoundError):  # Another process may be evicting too.
                    yield directory / name, (directory / name).stat()


def _get_capacity_bytes() -> float:
    text = os.environ.get("YOLO_JAX_CACHE_GB") or DEFAULT_CAPACITY_GIGABYTES
    with contextlib.suppress(ValueError):
        if not math.isnan(float(text)):
            return float(text) * 1e9
    raise UserError(f"YOLO_JAX_CACHE_GB is {text!r}; it must be a number.")
