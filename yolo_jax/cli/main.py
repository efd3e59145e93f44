"""The `yolo-jax` entry point. It imports little, because it may print the help or restart the process."""

import os
import sys
from collections.abc import Sequence

from yolo_jax.cli.flags import parse_flags
from yolo_jax.runtime.huge_pages import restart_with_huge_pages

ENTRY_POINT_NAMES = {"yolo-jax", "yolo_jax", "train.py", "evaluate.py", "predict.py"}


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command.

    Args:
      arguments: The command's name and flags. The default is `sys.argv[1:]`.

    Raises:
      SystemExit: If the command fails or is interrupted.
    """
    flags = parse_flags(sys.argv[1:] if arguments is None else arguments)
    is_main_program = _is_main_program()
    if is_main_program:
        restart_with_huge_pages()
    from yolo_jax.cli.runner import run_command

    run_command(flags, is_main_program)


def _is_main_program() -> bool:
    """Returns whether Python was started with one of the package's entry points, not a program that calls `main`."""
    script_name = os.path.basename(sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1][-1])
    return script_name in ENTRY_POINT_NAMES and getattr(sys.modules["__main__"], "main", None) is main
