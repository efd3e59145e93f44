"""Prevents an output from overwriting any file except an earlier output of the same type."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from yolo_jax.errors import UserError

# Recognizes one type of output: a regular expression for the start of the file, or a predicate on its path.
Signature = bytes | Callable[[Path], bool]
SIGNATURE_BYTES = 1 << 14


def validate_outputs(outputs: Iterable[tuple[Path | None, Signature]], inputs: Iterable[Path | None] = ()) -> None:
    """Checks that every output file may be written. Call it before doing any work.

    Args:
      outputs: The path of each output file, with the signature of its type. Paths that are None are skipped.
      inputs: The files that the caller reads. None is skipped.

    Raises:
      UserError: If an output is an input, another output, or not a regular file, if one of its parents is a file, or
        if it is a non-empty file that does not match its signature.
    """
    output_paths: set[Path] = set()
    existing_outputs: dict[Path, Signature] = {}
    for path, signature in outputs:
        if path is None:
            continue
        validate_file_path(path)
        if path.resolve() in output_paths:
            raise UserError(f"{path} is also another output of this command. Choose another name.")
        output_paths.add(path.resolve())
        if path.exists():
            existing_outputs[path] = signature
    if not existing_outputs:
        return

    input_ids = {_get_file_id(path) for path in inputs if path is not None and path.exists()}
    for path, signature in existing_outputs.items():
        if _get_file_id(path) in input_ids:
            raise UserError(f"{path} is an input of this command. Choose another name.")
        if path.stat().st_size and not _matches_signature(path, signature):
            raise UserError(f"{path} exists, and is not an earlier result of this kind. Choose another name.")


def validate_file_path(path: Path) -> None:
    """Checks that a regular file can be created or replaced at `path`.

    Raises:
      UserError: If `path` is a directory, a device or a pipe, or if one of its parents is a file.
    """
    if path.is_dir():
        raise UserError(f"{path} is a directory. Give the path of a file.")
    # /dev/stdout is a link that resolves to a regular file when the output is redirected.
    if (path.exists() and not path.is_file()) or path.absolute().parent == Path("/dev"):
        raise UserError(f"{path} is a device or a pipe. Give the path of a regular file.")
    nearest_parent = next((parent for parent in path.parents if parent.exists()), None)
    if nearest_parent and not nearest_parent.is_dir():
        raise UserError(f"{path} cannot be written, because {nearest_parent} is not a directory.")


def _get_file_id(path: Path) -> tuple[int, int] | Path:
    """Returns a key that is equal for all names of a file, including those that differ in case on macOS and Windows."""
    stat = path.stat()
    return (stat.st_dev, stat.st_ino) if stat.st_ino else path.resolve()  # Some network file systems report inode 0.


def _matches_signature(path: Path, signature: Signature) -> bool:
    if callable(signature):
        try:
            return signature(path)
        except UserError:  # The predicate cannot parse the file.
            return False
    with path.open("rb") as file:
        header = file.read(SIGNATURE_BYTES).removeprefix(b"\xef\xbb\xbf")  # CSV output starts with a UTF-8 BOM.
    return re.match(signature, header) is not None
