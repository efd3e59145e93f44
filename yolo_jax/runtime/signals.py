"""Temporary handlers that let work be saved on SIGINT or SIGTERM.

Orbax's preemption handling is not used, because it works only under `jax.distributed`.

Python allows signal handlers on the main thread only. On other threads these context managers do nothing.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Records the first SIGINT or SIGTERM instead of handling it. A second signal goes to the previous handler.

    Yields:
      A list to which the first signal's number is appended.
    """
    received_signals: list[int] = []
    deferred_signals = (signal.SIGINT, signal.SIGTERM) if _is_main_thread() else ()
    previous_handlers = {signal_number: signal.getsignal(signal_number) for signal_number in deferred_signals}

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def record_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        restore_handlers()

    for signal_number in deferred_signals:
        signal.signal(signal_number, record_signal)
    try:
        yield received_signals
    finally:
        restore_handlers()


@contextlib.contextmanager
def treat_sigterm_as_sigint() -> Iterator[None]:
    """Makes SIGTERM raise KeyboardInterrupt while the block runs."""
    if not _is_main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
