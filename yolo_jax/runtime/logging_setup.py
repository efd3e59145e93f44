"""The log handler of the commands. The library only emits records, and leaves their handling to its caller."""

import contextlib
import logging
import sys
from collections.abc import Iterator

import tqdm

from yolo_jax.runtime.console import PACKAGE_LOGGER, escape_control_characters


class ConsoleHandler(logging.Handler):
    """Prints each record as one line, above any progress bar: warnings and errors to stderr, the rest to stdout."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        line = escape_control_characters(self.format(record))
        # A stream that is redirected on Windows has a legacy encoding, which lacks most characters.
        encoding = stream.encoding or "utf-8"
        tqdm.tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()


@contextlib.contextmanager
def log_to_console() -> Iterator[None]:
    """Prints the package's records of level INFO and above while the block runs, without propagating them."""
    handler = ConsoleHandler()
    previous_level = PACKAGE_LOGGER.level
    previous_propagate = PACKAGE_LOGGER.propagate
    PACKAGE_LOGGER.addHandler(handler)
    PACKAGE_LOGGER.setLevel(logging.INFO)
    PACKAGE_LOGGER.propagate = False
    try:
        yield
    finally:
        PACKAGE_LOGGER.removeHandler(handler)
        PACKAGE_LOGGER.setLevel(previous_level)
        PACKAGE_LOGGER.propagate = previous_propagate
