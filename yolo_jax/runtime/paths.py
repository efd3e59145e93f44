"""Parses the local paths that users pass in flags, config options and library arguments."""

import os
import re
from pathlib import Path

from yolo_jax.errors import UserError

_URL_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)  # One letter would be a Windows drive.


def parse_path(value: str | os.PathLike[str]) -> Path:
    """Converts a user's path to a `Path`, expanding `~`, which shells leave unexpanded in `--flag=~/path`.

    Args:
      value: A local path. It need not exist.

    Returns:
      The path. Parsing it again gives the same result.

    Raises:
      UserError: If `value` is empty, contains a NUL character or is a URL.
    """
    text = os.fspath(value)
    if not text:
        raise UserError("The path is empty. Use . for the current directory.")
    if "\0" in text:
        raise UserError(f"The path {text!r} contains a NUL character.")
    if _URL_SCHEME.match(text):
        raise UserError(f"{text} is a URL, but a local path is required.")
    # Unlike Path.expanduser, this accepts a file name such as "~draft.jpg".
    path = Path(os.path.expanduser(text))
    # Path drops the "./" of "./~", so a second parse would expand it.
    is_ambiguous = os.path.expanduser(path) != str(path)
    return path.absolute() if is_ambiguous else path
