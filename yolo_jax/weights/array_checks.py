"""Validation of stored arrays against the arrays that a network expects."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from yolo_jax.errors import UserError


def validate_array_shapes(
    source: str, actual: Mapping[str, Sequence[int]], expected: Mapping[str, Sequence[int]]
) -> None:
    """Checks that two sets of arrays have the same names and shapes.

    Args:
      source: where the `actual` arrays come from, for the error message.
      actual: the shapes of the available arrays, by name.
      expected: the shapes of the network's arrays, by name.

    Raises:
      UserError: with one line for each array that is missing, extra or of the wrong shape.
    """
    errors = [f"  missing: {name} {tuple(shape)}" for name, shape in expected.items() if name not in actual]
    errors += [f"  extra: {name} {tuple(shape)}" for name, shape in actual.items() if name not in expected]
    errors += [
        f"  wrong shape: {name} is {tuple(actual[name])}, expected {tuple(shape)}"
        for name, shape in expected.items()
        if name in actual and tuple(actual[name]) != tuple(shape)
    ]
    if errors:
        raise UserError(f"{source} does not match its network:", *errors)


def validate_finite(path: Path, name: str, *arrays: np.ndarray) -> None:
    """Raises UserError if `arrays` contain NaN or infinity, with which a detector would silently detect nothing."""
    if not all(np.isfinite(array).all() for array in arrays):
        raise UserError(f"{path} has weights in {name} that are not finite: it is corrupt, or its run diverged.")
