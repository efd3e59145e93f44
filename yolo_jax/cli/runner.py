"""Imports and runs one command. User errors print no traceback."""

import argparse
import atexit
import contextlib
import errno
import gc
import importlib
import logging
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import NoReturn

import psutil
import tqdm

from yolo_jax import limits
from yolo_jax.errors import Interrupted, UserError
from yolo_jax.runtime.compilation_cache import enable_compilation_cache
from yolo_jax.runtime.console import escape_control_characters
from yolo_jax.runtime.logging_setup import log_to_console
from yolo_jax.runtime.sigint import install_sigint_handler

logger = logging.getLogger(__name__)

COMMAND_MODULES = {"pretrain": "train"}  # Every other command has a module of its own name.
INFERENCE_COMMANDS = ("predict", "evaluate")  # They run no user code, such as a config file.
GC_THRESHOLD = 100_000  # With Python's default, garbage collection takes half the time of reading labels.
PEER_FAILURE_PATTERN = re.compile("gloo|nccl|UNAVAILABLE|DEADLINE_EXCEEDED|coordinat", re.IGNORECASE)


def run_command(flags: argparse.Namespace, is_main_program: bool) -> None:
    """Runs the command in `flags`, and raises SystemExit if it fails. The main program also configures the process."""
    flags.started = psutil.Process().create_time() if is_main_program else time.time()
    with log_to_console():
        try:
            with _configure_process(flags.command) if is_main_program else contextlib.nullcontext():
                module_name = COMMAND_MODULES.get(flags.command, flags.command)
                importlib.import_module(f"yolo_jax.cli.{module_name}").run(flags)
        except UserError as error:
            _exit_with_error(*error.lines)
        except OSError as error:
            _exit_with_error(_format_os_error(error))
        except Interrupted as interruption:  # The training loop has logged it, and all processes stop together.
            sys.exit(128 + interruption.signal_number)
        except KeyboardInterrupt:
            logger.warning("interrupted")
            _exit(128 + signal.SIGINT)
        except Exception as error:
            if not _is_distributed():
                raise
            if not PEER_FAILURE_PATTERN.search(str(error)):
                _exit_with_error(*traceback.format_exc().splitlines())
            _exit_with_error(
                f"Another host has stopped ({str(error)[:120]}). See its output. The same command resumes a run."
            )


@contextlib.contextmanager
def _configure_process(command: str) -> Iterator[None]:
    """Applies the process-wide settings, which the library must leave to its caller."""
    gc.set_threshold(GC_THRESHOLD)
    install_sigint_handler()
    tqdm.tqdm.set_lock(threading.RLock())  # Its default lock starts a helper process, which warns after a kill.
    # These imports are slow, so they follow the SIGINT handler.
    from PIL import Image

    from yolo_jax.runtime.trace_cache import enable_trace_cache

    Image.MAX_IMAGE_PIXELS = limits.MAX_IMAGE_PIXELS
    atexit.register(gc.freeze)  # Otherwise Python's shutdown spends time on collecting JAX's objects.
    with (
        enable_compilation_cache(),
        enable_trace_cache() if command in INFERENCE_COMMANDS else contextlib.nullcontext(),
    ):
        yield


def _format_os_error(error: OSError) -> str:
    location = f"{error.filename}: " if error.filename else ""
    is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    advice = ". Free some disk space, and run the same command again." if is_disk_full else ""
    return f"{location}{error.strerror or error}{advice}"


def _exit_with_error(*lines: str) -> NoReturn:
    _exit("error: " + "\n".join(map(escape_control_characters, lines)))


def _exit(status: int | str) -> NoReturn:
    """Like `sys.exit`, but skips JAX's shutdown barrier, where a failed process would wait five minutes."""
    if not _is_distributed():
        sys.exit(status)
    if isinstance(status, str):
        print(status, file=sys.stderr, flush=True)
        status = 1
    os._exit(status)


def _is_distributed() -> bool:
    distributed = sys.modules.get("yolo_jax.runtime.distributed")  # Importing it here would import JAX.
    return distributed is not None and distributed.get_process_count() > 1
