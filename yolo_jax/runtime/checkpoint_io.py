"""Reads and writes one Orbax checkpoint: named NumPy arrays, a JSON record, and their checksums.

An array's name is the training state's field, followed by the array's path in that field, joined with dots. Orbax is
imported on first use, because importing it is slow.
"""

import contextlib
import inspect
import logging
import traceback
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import numpy as np

from yolo_jax.errors import UserError
from yolo_jax.runtime.storage import compute_sha256

# Version 1 has one CRC-32 over all arrays, in pytree order. Version 2 has one for each array.
FORMAT_VERSION = 2
# The stored names of the training state's fields: parameters, frozen parameters, batch statistics, opt_state, EMA.
STATE_FIELD_NAMES = ("trained", "frozen", "statistics", "optimizer", "average")
ARRAYS_ITEM = "state"
RECORD_ITEM = "progress"
READ_ATTEMPTS = 2


class CorruptCheckpointError(Exception):
    """A checkpoint's files are readable, but their content is invalid."""


def is_checkpoint_directory(path: Path) -> bool:
    """Returns whether `path` is one checkpoint of a run, such as RUN/checkpoints/100."""
    return (path / ARRAYS_ITEM).is_dir() and (path / RECORD_ITEM).is_dir()


def write_checkpoint(path: Path, arrays: Mapping[str, np.ndarray], record: Mapping[str, Any]) -> None:
    """Writes a checkpoint from this process alone. Orbax renames a temporary directory to `path` when it is complete.

    Args:
      path: The directory to create or replace.
      arrays: The arrays, by name.
      record: JSON-serializable values to store with them.
    """
    checksums = {name: _compute_checksum([array]) for name, array in arrays.items()}
    record = {"format_version": FORMAT_VERSION, "checksums": checksums, **record}
    with _import_orbax_silently() as ocp:
        items = {ARRAYS_ITEM: ocp.args.StandardSave(dict(arrays)), RECORD_ITEM: ocp.args.JsonSave(record)}
        _create_checkpointer(ocp).save(path.resolve(), ocp.args.Composite(**items), force=True)


def read_checkpoint(
    path: Path, shapes: Mapping[str, Any] | None = None
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Reads a checkpoint and verifies its checksums.

    Args:
      path: The checkpoint's directory.
      shapes: The `shape` and `dtype` of every array, by name, in pytree order. The default is the stored shapes. The
        checksum of format version 1 depends on the order, so it is verified only if `shapes` is given.

    Returns:
      The arrays and the record that were passed to `write_checkpoint`.

    Raises:
      CorruptCheckpointError: If the checkpoint is corrupt or does not match `shapes`.
      OSError: If the disk fails.
      UserError: If a newer release wrote the checkpoint.
    """
    for _ in range(READ_ATTEMPTS):
        try:
            return _read_and_verify(path.resolve(), shapes)
        except UserError, MemoryError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many types, for corruption and I/O errors alike.
            reason = f"{type(error).__name__}: {str(error)[:120]}"
        for file_path in filter(Path.is_file, path.rglob("*")):
            compute_sha256(file_path)  # Raises OSError if the cause is an I/O error.
    raise CorruptCheckpointError(reason)


def read_checkpoint_weights(path: Path) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Reads the weights that training would evaluate: the EMA if the run has one, and the latest weights otherwise.

    Args:
      path: The checkpoint's directory.

    Returns:
      The arrays by variable path, such as "params/trunk/conv1/kernel", and the thresholds chosen on held-out data.

    Raises:
      UserError: If the checkpoint is corrupt.
    """
    try:
        arrays, record = read_checkpoint(path)
    except CorruptCheckpointError as error:
        raise UserError(f"The checkpoint {path} is corrupt ({error}). Use another, or the run directory.") from error
    weights = {}
    for field_name in ("trained", "frozen", "statistics", "average"):  # The EMA is last, so it overrides the others.
        for name, array in arrays.items():
            if name.startswith(f"{field_name}."):
                weights[name.removeprefix(f"{field_name}.").replace(".", "/")] = array
    return weights, record.get("settings", {})


def _read_and_verify(path: Path, shapes: Mapping[str, Any] | None) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    with _import_orbax_silently() as ocp:
        checkpointer = _create_checkpointer(ocp)
        record = checkpointer.restore(path, ocp.args.Composite(**{RECORD_ITEM: ocp.args.JsonRestore()}))[RECORD_ITEM]
        version = record.pop("format_version")
        if version > FORMAT_VERSION:
            raise UserError(f"{path} is a checkpoint of format {version}. Upgrade yolo_jax to read it.")
        template = {name: np.empty(leaf.shape, leaf.dtype) for name, leaf in shapes.items()} if shapes else None
        restore_args = ocp.args.Composite(**{ARRAYS_ITEM: ocp.args.StandardRestore(template)})
        restored = checkpointer.restore(path, restore_args)[ARRAYS_ITEM]
    arrays = {name: np.asarray(restored[name]) for name in shapes or restored}
    if version == 1:
        is_valid = record.pop("checksum") == _compute_checksum(arrays.values()) or not shapes
    else:
        is_valid = record.pop("checksums") == {name: _compute_checksum([array]) for name, array in arrays.items()}
    if not is_valid:
        raise ValueError("checksum mismatch")
    return arrays, record


def _compute_checksum(arrays: Iterable[np.ndarray]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.ravel().view(np.uint8).data, checksum)  # bfloat16 lacks the buffer protocol.
    return checksum


def _create_checkpointer(ocp: ModuleType) -> Any:
    """Returns an Orbax checkpointer that does not synchronize with other processes."""
    process_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=process_index, active_processes={process_index})
    arrays_handler = ocp.StandardCheckpointHandler(multiprocessing_options=options)
    record_handler = ocp.JsonCheckpointHandler(multiprocessing_options=options)
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add(ARRAYS_ITEM, ocp.args.StandardSave, arrays_handler)
    registry.add(ARRAYS_ITEM, ocp.args.StandardRestore, arrays_handler)
    registry.add(RECORD_ITEM, ocp.args.JsonSave, record_handler)
    registry.add(RECORD_ITEM, ocp.args.JsonRestore, record_handler)
    composite_options = ocp.CompositeOptions(multiprocessing_options=options)
    handler = ocp.CompositeCheckpointHandler(composite_options=composite_options, handler_registry=registry)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


@contextlib.contextmanager
def _import_orbax_silently() -> Iterator[ModuleType]:
    """Yields `orbax.checkpoint`, and discards its log records during the block. Other absl records pass.

    Orbax logs dozens of lines for each save, and logs the errors that it also raises.
    """

    def is_not_from_orbax(_: logging.LogRecord) -> bool:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
        return not any(name.startswith("orbax.") for name in modules)

    with contextlib.ExitStack() as stack:
        # If the root logger has no handler, absl calls logging.basicConfig(), even while Orbax is being imported.
        # Installing the handler that Python uses in that case prevents it.
        if not logging.root.handlers and logging.lastResort:
            logging.root.addHandler(logging.lastResort)
            stack.callback(logging.root.removeHandler, logging.lastResort)
        import orbax.checkpoint as ocp

        absl_logger = logging.getLogger("absl")  # After the import, so that absl creates it, with its own class.
        absl_logger.addFilter(is_not_from_orbax)
        stack.callback(absl_logger.removeFilter, is_not_from_orbax)
        yield ocp
