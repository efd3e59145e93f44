"""The checkpoints of a run. They hold complete arrays, for any number of devices, and one process accesses them."""

import logging
import re
import shlex
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from yolo_jax.errors import UserError
from yolo_jax.runtime import checkpoint_io
from yolo_jax.training.run.loop_state import LoopState

logger = logging.getLogger(__name__)

RETAINED_CHECKPOINT_COUNT = 2  # The older one is the fallback if the newer one is corrupt.
METADATA_BYTES = 2 << 20  # An allowance for Orbax's index and metadata files.
INCOMPLETE_CHECKPOINT_NAME = re.compile(r"\d+\.orbax-checkpoint-tmp.*")


class CheckpointStore:
    """A directory with one checkpoint per saved step. Any other file in it is ignored and never deleted.

    A training state is a named tuple of pytrees, with the fields of `checkpoint_io.STATE_FIELD_NAMES` in that order.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def list_steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, in ascending order."""
        return sorted(int(path.name) for path in self._directory.glob("*") if path.name.isdecimal() and path.is_dir())

    def save(self, state: tuple[Any, ...], loop_state: LoopState) -> None:
        """Writes a checkpoint for `loop_state.step`, and only then deletes the oldest.

        Args:
          state: The training state, as NumPy arrays.
          loop_state: The loop's counters.

        Raises:
          OSError: If the disk is too full.
        """
        arrays = _flatten_state(jax.tree.map(_unwrap_key, state))
        self._directory.mkdir(parents=True, exist_ok=True)
        self._validate_free_space(sum(array.nbytes for array in arrays.values()) + METADATA_BYTES)
        try:
            checkpoint_io.write_checkpoint(self._directory / str(loop_state.step), arrays, loop_state.to_record())
        finally:
            self._remove_incomplete_checkpoints()
        for step in self.list_steps()[:-RETAINED_CHECKPOINT_COUNT]:
            shutil.rmtree(self._directory / str(step))

    def restore[State: tuple[Any, ...]](self, get_template: Callable[[int], State]) -> tuple[State, LoopState] | None:
        """Reads the newest valid checkpoint, and moves any newer, corrupt one out of the directory.

        Args:
          get_template: Returns the training state's shapes and dtypes at a step. They differ between stages.

        Returns:
          The training state, as NumPy arrays, and the loop's counters. None if there is no checkpoint.

        Raises:
          UserError: If every checkpoint is corrupt.
        """
        self._remove_incomplete_checkpoints()
        errors_by_step: dict[int, str] = {}
        for step in reversed(self.list_steps()):
            template = get_template(step)
            shapes = _flatten_state(jax.eval_shape(lambda state: jax.tree.map(_unwrap_key, state), template))
            try:
                arrays, record = checkpoint_io.read_checkpoint(self._directory / str(step), shapes)
            except checkpoint_io.CorruptCheckpointError as error:
                errors_by_step[step] = str(error)
                continue
            self._quarantine_checkpoints(errors_by_step)
            state = jax.tree.unflatten(jax.tree.structure(template), arrays.values())
            return jax.tree.map(_wrap_key, state, template), LoopState.from_record(record)
        if errors_by_step:
            raise UserError(
                f"No checkpoint in {self._directory} can be read ({errors_by_step[max(errors_by_step)]}).",
                "To continue from the saved model, pass another --workdir and "
                f"--config.start={shlex.quote(str(self._directory.parent))}",
            )
        return None

    def _validate_free_space(self, required_bytes: int) -> None:
        """Orbax would fail too, but would print a traceback for each array."""
        free_bytes = shutil.disk_usage(self._directory).free
        if free_bytes < required_bytes:
            raise OSError(
                f"a checkpoint needs {required_bytes / 1e6:,.0f} MB, and the disk has {free_bytes / 1e6:,.0f} MB free."
            )

    def _remove_incomplete_checkpoints(self) -> None:
        """Orbax raises at the first failed write, while TensorStore's other writes may still create files.

        Such a file must not replace the write's error by that of `rmtree`. The next `restore` removes it.
        """
        for path in self._directory.glob("*"):
            if INCOMPLETE_CHECKPOINT_NAME.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)

    def _quarantine_checkpoints(self, errors_by_step: dict[int, str]) -> None:
        for step, reason in errors_by_step.items():
            target = self._directory.parent / f"corrupt_checkpoint_{step}_{uuid.uuid4().hex[:4]}"
            (self._directory / str(step)).rename(target)
            logger.warning(
                "The checkpoint of step %d is corrupt (%s); moved it to %s. Using the previous one.",
                step,
                reason,
                target,
            )


def _unwrap_key(leaf: Any) -> Any:
    """An optimizer's state may hold a PRNG key, as that of `optax.add_noise` does. Its bits are stored."""
    return jax.device_get(jax.random.key_data(leaf)) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf


def _wrap_key(leaf: Any, template: Any) -> Any:
    is_key = jax.dtypes.issubdtype(template.dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(leaf, dtype=template.dtype) if is_key else leaf


def _flatten_state(state: tuple[Any, ...]) -> dict[str, Any]:
    """Returns the leaves of `state` by their stored names, in pytree order."""
    leaves = {}
    for field_name, field in zip(checkpoint_io.STATE_FIELD_NAMES, state, strict=True):
        for key_path, leaf in jax.tree.leaves_with_path(field):
            path = jax.tree_util.keystr(key_path, simple=True, separator=".").replace("/", ".")
            leaves[f"{field_name}.{path}"] = leaf
    return leaves
