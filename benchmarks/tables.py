"""Formats benchmark results as Markdown tables, one row at a time."""

import importlib.metadata
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from yolo_jax import __version__
from yolo_jax.runtime.threads import CPU_COUNT

Rows = Iterator[Sequence[str]]  # The first row is the header.


def describe_machine(*package_names: str) -> str:
    """Returns one line with the core count, the CPU model, its vector extensions and the packages' versions."""
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model_name = "".join(re.findall(r"model name\s*: (.*)", cpuinfo)[:1])
    extensions = [name for name in ("avx2", "avx512f", "avx512_bf16") if name in cpuinfo]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in package_names)
    return f"{CPU_COUNT} cores of {model_name} ({', '.join(extensions)}); yolo_jax {__version__}, {versions}."


def format_table(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yields the lines of a Markdown table, each as soon as its row is available."""
    for row_index, row in enumerate(rows):
        yield _format_row(row)
        if row_index == 0:
            yield _format_row(["---"] * len(row))


def print_table(generate_rows: Callable[..., Rows], *args: Any) -> str:
    """Prints each row of `generate_rows(*args)` as it is measured, and returns the complete table."""
    lines = []
    for line in format_table(generate_rows(*args)):
        print(line, flush=True)
        lines.append(line)
    return "\n".join(lines)


def _format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
