"""Atomic file writes and file checksums."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from yolo_jax.runtime.overwrite_guard import validate_file_path

# Matches the temporary files of `atomic_write`: .NAME.HOST-PID.RANDOM.partial. Release 0.2.0 wrote no HOST-PID.
_TEMPORARY_NAME = re.compile(r"\..+?(\.(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9}))?\.[0-9a-f]{8}\.partial", re.DOTALL)
MAX_TEMPORARY_FILE_AGE_SECONDS = 24 * 3600  # Applies where the writer's process cannot be checked, as on another host.


@contextlib.contextmanager
def atomic_write(path: Path, durable: bool = True, use_subdirectory: bool = False) -> Iterator[Path]:
    """Writes a file so that it is either complete or unchanged, even if the process is killed.

    A process's first write to a directory deletes the temporary files that dead processes left there.

    Args:
      path: The file to create or replace. Missing parent directories are created.
      durable: Whether to call fsync, so that the file is also complete after a power failure.
      use_subdirectory: Whether to yield a path inside a temporary directory. Use it for a library that creates its own
        temporary file beside the path, so that a killed process's file is deleted too.

    Yields:
      A temporary path to write. It is renamed to `path` if the block succeeds, and deleted otherwise.

    Raises:
      UserError: If `path` cannot be a regular file.
    """
    validate_file_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_orphaned_files(path.parent.absolute())
    writer_id = f"{_get_host_id()}-{os.getpid()}"
    temporary_entry = path.with_name(f".{path.name[:48]}.{writer_id}.{uuid.uuid4().hex[:8]}.partial")
    temporary_path = temporary_entry / path.name if use_subdirectory else temporary_entry
    try:
        if use_subdirectory:
            temporary_entry.mkdir()
        yield temporary_path
        if durable:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.filename in (str(temporary_path), str(temporary_entry)):  # Report the name that the user knows.
            error.filename = str(path)
        raise
    finally:
        with contextlib.suppress(OSError):  # Must not hide the original error.
            _remove_entry(temporary_entry)


def open_output_path(path: Path, live: bool) -> contextlib.AbstractContextManager[Path]:
    """Returns a context manager that yields the path to write an output to.

    Args:
      path: The output file.
      live: Whether the source is a live stream. Its output is written in place, so that other programs can read it
        while it grows. Any other output is written with `atomic_write`.
    """
    if not live:
        return atomic_write(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    return contextlib.nullcontext(path)


def write_text(path: Path, text: str, durable: bool = True) -> None:
    """Writes `text` to `path` atomically, as UTF-8 with no newline translation. `durable` is as in `atomic_write`."""
    with atomic_write(path, durable) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def compute_sha256(path: Path) -> str:
    """Returns the hexadecimal SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove_temporary_files(directory: Path) -> None:
    """Deletes every temporary file of `atomic_write` in `directory`, which the caller must have locked."""
    for path in directory.glob(".*.partial"):
        if _TEMPORARY_NAME.fullmatch(path.name):
            _remove_entry(path)


@functools.lru_cache(maxsize=4096)  # Listing the directory for every file would take quadratic time.
def _remove_orphaned_files(directory: Path) -> None:
    """Deletes the temporary files in `directory` whose writer has died."""
    for path in directory.glob(".*.partial"):
        match = _TEMPORARY_NAME.fullmatch(path.name)
        if match is None:
            continue
        writer_is_dead = match["host"] == _get_host_id() and not psutil.pid_exists(int(match["pid"]))
        with contextlib.suppress(OSError):  # The file may have been renamed since, or belong to another user.
            if writer_is_dead or time.time() - path.stat().st_mtime > MAX_TEMPORARY_FILE_AGE_SECONDS:
                _remove_entry(path)


def _remove_entry(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _get_host_id() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
