"""Progress bars, and text formatting for log messages."""

import logging
import re
import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import tqdm

PACKAGE_LOGGER = logging.getLogger("yolo_jax")
# C0 and C1 controls, line and paragraph separators, bidirectional overrides, and the surrogates of undecodable names.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Returns `text` with control characters escaped, so that it cannot start a line or move the cursor."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def show_progress[Item](
    items: Iterable[Item], description: str, total: int | None = None, unit: str = "it"
) -> Iterable[Item]:
    """Wraps `items` in a progress bar, shown after one second if stderr is a terminal and INFO logging is enabled.

    Args:
      items: The items to iterate over.
      description: The bar's label.
      total: The number of items, if `items` has no length.
      unit: The name of one item.

    Returns:
      An iterable over `items`.
    """
    disable = None if PACKAGE_LOGGER.isEnabledFor(logging.INFO) else True  # None enables it on terminals only.
    label = escape_control_characters(description)
    return tqdm.tqdm(items, desc=label, total=total, unit=unit, leave=False, delay=1, disable=disable)


def format_count(count: int, noun: str) -> str:
    """Returns `count` with the singular or plural of `noun`, such as "1 box" or "1,200 boxes"."""
    if count == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}{suffix}"


def format_command(name: str) -> str:
    """Returns the shell command that runs the subcommand `name` with the current Python interpreter."""
    if Path(sys.argv[0]).stem == "yolo-jax":
        return f"yolo-jax {name}"
    python = Path(sys.executable)
    if shutil.which("python") == sys.executable:
        python = Path("python")
    elif python.is_relative_to(Path.cwd()):
        python = python.relative_to(Path.cwd())
    return f"{shlex.quote(str(python))} -m yolo_jax {name}"


def format_duration(seconds: float) -> str:
    """Returns `seconds` as [H:]MM:SS."""
    return tqdm.tqdm.format_interval(seconds)
