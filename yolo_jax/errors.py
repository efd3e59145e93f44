"""The package's exceptions, and helpers for their messages."""

import difflib
from collections.abc import Collection


class UserError(ValueError):
    """An invalid input or option. The message names it and the fix, and the commands print it without a traceback.

    Each argument is one line of the message. The commands escape a newline inside an argument, so that a file or class
    name cannot start a line of their output.
    """

    @property
    def lines(self) -> list[str]:
        """The lines of the message."""
        return [str(line) for line in self.args]

    def __str__(self) -> str:
        return "\n".join(self.lines)


class Interrupted(KeyboardInterrupt):
    """Training received SIGINT or SIGTERM, and stopped after saving a checkpoint.

    Attributes:
      signal_number: The signal that was received. The commands exit with status `128 + signal_number`.
    """

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number

    def __str__(self) -> str:
        return f"stopped by signal {self.signal_number}, after saving a checkpoint"


def validate_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Checks that an option has one of its allowed values.

    Args:
      name: The option's name, for the message.
      value: The option's value.
      choices: The allowed values.

    Raises:
      UserError: If `value` is not in `choices`.
    """
    if value not in choices:
        raise UserError(f"{name} is {value!r}; it must be one of: {', '.join(choices)}.")


def format_suggestion(word: str, candidates: Collection[str]) -> str:
    """Returns " Did you mean X?" for the candidate most similar to `word`, or "" if none is similar."""
    matches = difflib.get_close_matches(word, list(candidates), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
