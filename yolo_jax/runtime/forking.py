"""Detects use after a fork. JAX's threads do not survive one, so JAX deadlocks in the child process."""

import os

from yolo_jax.errors import UserError

_first_caller_pid: int | None = None


def validate_not_forked() -> None:
    """Checks that no parent process used JAX through this package before forking.

    Raises:
      UserError: If the first call to this function was in another process.
    """
    global _first_caller_pid
    if _first_caller_pid is None:
        _first_caller_pid = os.getpid()
    if _first_caller_pid != os.getpid():
        raise UserError(
            "This process was forked from one that had loaded or run a detector, and JAX would deadlock in it. Spawn "
            'workers instead, as with multiprocessing.get_context("spawn"), or load the detector only in the workers.'
        )
