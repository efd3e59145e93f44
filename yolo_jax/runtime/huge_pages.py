"""Enables huge pages for large buffers, which makes XLA's CPU programs up to 1.5 times as fast on Linux.

XLA allocates a program's working memory on every call, which costs a page fault for every 4 kB. glibc 2.35 and later
can request 2 MB pages instead, but reads that setting only when the process starts.
"""

import importlib.util
import os
import platform
import sys

HUGE_PAGES_TUNABLE = "glibc.malloc.hugetlb=1"


def has_huge_pages() -> bool:
    """Returns whether the environment requests huge pages from glibc."""
    return HUGE_PAGES_TUNABLE in os.environ.get("GLIBC_TUNABLES", "")


def enable_huge_pages() -> bool:
    """Enables huge pages for child processes, and returns False if they are already configured or unsupported."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if "glibc.malloc.hugetlb" in tunables or platform.libc_ver()[0] != "glibc":
        return False
    os.environ["GLIBC_TUNABLES"] = f"{tunables}:{HUGE_PAGES_TUNABLE}".lstrip(":")
    return True


def restart_with_huge_pages() -> None:
    """Re-executes the command line with huge pages, if JAX will use the CPU. Call it first, from the main program."""
    if _uses_cpu_backend() and enable_huge_pages():
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _uses_cpu_backend() -> bool:
    """Predicts the backend without importing JAX, which finds accelerators through jax_plugins and libtpu."""
    platforms = os.environ.get("JAX_PLATFORMS")
    if platforms:
        return platforms.startswith("cpu")
    return not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
