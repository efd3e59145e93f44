"""Writes models and checkpoints on a background thread. Training blocks only for the copy to host memory."""

import collections
import copy
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import jax
import numpy as np

from yolo_jax.errors import UserError
from yolo_jax.models.network import Variables
from yolo_jax.runtime import distributed
from yolo_jax.training.run.checkpoints import CheckpointStore
from yolo_jax.training.run.directory import RunDirectory
from yolo_jax.training.run.loop_state import LoopState
from yolo_jax.training.step import TrainState
from yolo_jax.weights.model_file import Model, write_model_file

MAX_PENDING_WRITES = 2  # Each holds a copy of the weights.


class AsyncCheckpointWriter:
    """Writes in submission order and stops after a failure, so a checkpoint is never ahead of the model file.

    Use it as a context manager, which waits for the pending writes on exit. Every process must call `save_model` and
    `save_checkpoint`, which gather the sharded state. Only the primary process writes.

    Args:
      build_model: Returns the model to save, given the variables and the thresholds chosen on held-out data.
      run_directory: Receives the model file.
      store: Receives the checkpoints.
    """

    def __init__(
        self,
        build_model: Callable[[Variables, Mapping[str, float]], Model],
        run_directory: RunDirectory,
        store: CheckpointStore,
    ) -> None:
        self._build_model = build_model
        self._run_directory = run_directory
        self._store = store
        self._executor = ThreadPoolExecutor(1)
        self._pending_writes: collections.deque[Future[None]] = collections.deque()
        self._has_failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        self._executor.shutdown()
        if exception_type is None:
            self.wait()

    def save_model(self, state: TrainState, loop_state: LoopState) -> None:
        """Schedules a write of the model file, with the evaluation weights of `state`."""
        variables = self._copy_to_host(state.get_eval_variables())
        thresholds = dict(loop_state.thresholds)
        self._submit(lambda: self._write_model(variables, thresholds))

    @distributed.primary_only
    def save_built_model(self, model: Model) -> None:
        """Schedules a write of the model file for `model`, whose arrays are local to this process."""
        host_model = jax.tree.map(np.array, model)  # Copies, because the next step may donate the buffers.
        self.wait(max_pending=MAX_PENDING_WRITES - 1)
        self._submit(lambda: write_model_file(host_model, self._run_directory.model_path))

    def save_checkpoint(self, state: TrainState, loop_state: LoopState, with_model: bool) -> None:
        """Schedules a write of a checkpoint, preceded by one of the model file if `with_model` is true."""
        state = self._copy_to_host(state)
        loop_state = copy.deepcopy(loop_state)

        def write_checkpoint() -> None:
            if with_model:
                self._write_model(state.get_eval_variables(), loop_state.thresholds)
            self._store.save(state, loop_state)
            self._run_directory.sync_to_bucket()

        self._submit(write_checkpoint)

    def wait(self, max_pending: int = 0) -> None:
        """Blocks until at most `max_pending` writes are pending.

        Raises:
          UserError: If a write has failed.
        """
        while self._pending_writes and (len(self._pending_writes) > max_pending or self._pending_writes[0].done()):
            try:
                self._pending_writes.popleft().result()
            except (OSError, ValueError) as error:  # TensorStore raises ValueError for a full disk.
                raise UserError(
                    f"Saving to {self._run_directory} failed: {str(error)[:200]}",
                    "Earlier checkpoints are intact. If the disk is full, free some space; the same command resumes.",
                ) from error

    def _write_model(self, variables: Variables, thresholds: Mapping[str, float]) -> None:
        write_model_file(self._build_model(variables, thresholds), self._run_directory.model_path)

    def _copy_to_host(self, arrays: Any) -> Any:
        """Returns None on the other processes, which only contribute their shards."""
        local_arrays = distributed.get_local_replica(arrays)
        if not distributed.is_primary_process():
            return None
        self.wait(max_pending=MAX_PENDING_WRITES - 1)
        host_arrays = jax.device_get(local_arrays)
        # On a CPU, device_get returns views of the buffers that are donated to the next step.
        return jax.tree.map(lambda array: array.copy(), host_arrays) if jax.default_backend() == "cpu" else host_arrays

    @distributed.primary_only
    def _submit(self, write: Callable[[], None]) -> None:
        def write_unless_failed() -> None:
            if self._has_failed:
                return
            try:
                write()
            except BaseException:
                self._has_failed = True
                raise

        self._pending_writes.append(self._executor.submit(write_unless_failed))
