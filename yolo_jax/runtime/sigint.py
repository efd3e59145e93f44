"""Ensures that Ctrl-C stops a command.

Python discards a KeyboardInterrupt that is raised in a garbage collector callback, and JAX registers one. During an
import, libraries catch the exception or convert it to an ImportError. In both cases the signal is sent again.
"""

import signal
import sys
import threading
import traceback
from types import FrameType
from typing import Any

RESEND_DELAY_SECONDS = 0.05


def install_sigint_handler() -> None:
    """Installs the handler for the rest of the process, unless SIGINT is ignored, as it is in a background job."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            _resend_sigint()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable
    signal.signal(signal.SIGINT, _handle_sigint)


def _handle_sigint(_: int, frame: FrameType | None) -> None:
    is_importing = any(caller.f_code.co_name == "_find_and_load" for caller, _ in traceback.walk_stack(frame))
    if not is_importing:
        raise KeyboardInterrupt
    _resend_sigint()


def _resend_sigint() -> None:
    main_thread_id = threading.main_thread().ident
    if sys.platform == "win32" or main_thread_id is None:
        timer = threading.Timer(RESEND_DELAY_SECONDS, signal.raise_signal, (signal.SIGINT,))
    else:  # Only a signal that is delivered to the main thread interrupts its blocking calls.
        timer = threading.Timer(RESEND_DELAY_SECONDS, signal.pthread_kill, (main_thread_id, signal.SIGINT))
    timer.daemon = True
    timer.start()
