"""Parses JSON label files."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from yolo_jax import limits
from yolo_jax.data.files import File
from yolo_jax.errors import UserError


def parse_json(file: File) -> Any:
    """Returns the parsed contents of `file`, or raises `UserError` if it is too large or not valid JSON."""
    text = file.read_text(limits.MAX_INDEX_BYTES)
    try:
        return json.loads(text)
    except RecursionError as error:
        raise UserError(f"{file} is nested deeper than the limit of Python's JSON parser.") from error
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from error


@contextlib.contextmanager
def translate_schema_errors(format_name: str, file: File) -> Iterator[None]:
    """Converts the exception from a missing key or a value of the wrong type to a `UserError` that names `file`."""
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{file} is not valid {format_name}: an entry lacks the key {error}.") from error
    except (IndexError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"{file} is not valid {format_name}: a value is null or of the wrong type ({error})."
        ) from error
