"""The training loop: restores or initializes the state, then runs each stage, with logging and checkpoints."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from yolo_jax.errors import Interrupted, UserError
from yolo_jax.models.network import Variables
from yolo_jax.runtime import devices, distributed
from yolo_jax.runtime.signals import defer_signals
from yolo_jax.runtime.workspace import add_workspace
from yolo_jax.training import input_pipeline
from yolo_jax.training.custom_components import Callback
from yolo_jax.training.optimizer import ConfiguredOptimizer
from yolo_jax.training.run.checkpoint_writer import MAX_PENDING_WRITES, AsyncCheckpointWriter
from yolo_jax.training.run.checkpoints import CheckpointStore
from yolo_jax.training.run.directory import RunDirectory
from yolo_jax.training.run.loop_state import LoopState
from yolo_jax.training.run.metrics import MetricWriter, ThroughputTimer
from yolo_jax.training.step import (
    TrainState,
    create_train_state,
    get_train_state_shapes,
    make_train_step,
    shard_train_state,
)
from yolo_jax.training.tasks.base import EvalResult, Stage, Task
from yolo_jax.weights.model_file import write_model_file

logger = logging.getLogger(__name__)

MAX_CONSECUTIVE_SKIPPED_STEPS = 20
MIN_EVAL_INTERVAL = 100  # In steps.
SYNC_INTERVAL = 10  # In steps. Processes must agree to save or stop, which briefly idles their devices.


def run_training_loop(
    task: Task, run_directory: RunDirectory, mesh: Mesh, callbacks: Sequence[Callback] = ()
) -> EvalResult | None:
    """Trains to `config.steps`, from the newest checkpoint if there is one.

    Args:
      task: what to train.
      run_directory: where to write. The caller holds its lock.
      mesh: the devices that batches are sharded over.
      callbacks: called on the primary process with each log row.

    Returns:
      The evaluation of the saved model, if this call computed it.

    Raises:
      Interrupted: after saving a checkpoint, on SIGINT or SIGTERM.
      UserError: if training diverges, runs out of device memory, or cannot save.
    """
    config, store = task.config, CheckpointStore(run_directory.checkpoints_path)

    def get_state_shapes(step: int) -> TrainState:
        return get_train_state_shapes(task, task.get_stage(step))

    with (
        AsyncCheckpointWriter(task.build_model, run_directory, store) as checkpoint_writer,
        translate_oom_error(config),
    ):
        # Only the primary process reads the checkpoint, if there is one. The others receive it by broadcast below.
        checkpoint = store.restore(get_state_shapes) if distributed.is_primary_process() else None
        state, loop_state = checkpoint or (None, LoopState())
        if distributed.broadcast_object(lambda: _finalize_if_complete(task, run_directory, state, loop_state)):
            message = "%s is already finished, at step %d. To train further, raise --config.steps."
            logger.info(message, run_directory, config.steps)
            return None
        loop_state = LoopState(**distributed.broadcast_object(lambda: dataclasses.asdict(loop_state)))
        if loop_state.step:
            logger.info("resumed from step %d", loop_state.step)
        else:
            state = create_train_state(task, task.stages[0], task.initialize_variables())
        state = distributed.broadcast_arrays(state, get_state_shapes(loop_state.step))
        state = shard_train_state(state, mesh)
        task.precompute(distributed.get_local_replica(state.get_eval_variables()))

        metric_writer = MetricWriter(run_directory.log_path, loop_state.step, config.steps)
        with metric_writer, defer_signals() as signals:
            metric_writer.write_config(config.to_dict())
            trainer = _Trainer(
                task, run_directory, mesh, callbacks, checkpoint_writer, metric_writer, signals, loop_state
            )
            if loop_state.step == 0 and config.keep == "best" and task.evaluates_initial_model:
                trainer.evaluate_initial_model(state)
            for stage in task.stages:
                if loop_state.step < stage.end_step:
                    state = trainer.run_stage(stage, state)
        _log_score_change(loop_state)
        return trainer.saved_model_result


def get_eval_interval(config: ConfigDict) -> int:
    """Returns the steps between evaluations. The last step is always evaluated too."""
    return max(MIN_EVAL_INTERVAL, math.ceil(config.steps / max(1, config.evaluations)))


@contextlib.contextmanager
def translate_oom_error(config: ConfigDict) -> Generator[None]:
    """Raises a `UserError` with a remedy in place of the device's out-of-memory error."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # An allocation outside jit raises ValueError.
        if isinstance(error, UserError) or "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            f"The device ran out of memory. Try --config.accumulate={2 * config.accumulate}, which splits each batch "
            "into smaller microbatches. A new run can also lower --config.batch_size or --config.input_size."
        ) from error


def _log_score_change(loop_state: LoopState) -> None:
    if loop_state.initial_score is None or loop_state.best_score is None:
        return
    scores = 100 * loop_state.initial_score, 100 * loop_state.best_score
    logger.info("validation mAP: %.1f before training, %.1f for the saved model", *scores)
    if loop_state.best_score == loop_state.initial_score:
        logger.warning("Training did not improve on the initial weights. More training images may help.")


def _finalize_if_complete(
    task: Task, run_directory: RunDirectory, state: TrainState | None, loop_state: LoopState
) -> bool:
    """Returns whether the run is complete. If `state` is the final one and the model file is missing, writes it."""
    if state is None:
        return run_directory.has_finished(task.config.steps)
    is_complete = loop_state.step >= task.config.steps
    if is_complete and not run_directory.model_path.exists():
        model = task.build_model(state.get_eval_variables(), loop_state.thresholds)
        write_model_file(model, run_directory.model_path)
        run_directory.sync_to_bucket()
    return is_complete


@dataclasses.dataclass
class _Trainer:
    """Runs the stages of one `run_training_loop` call. `signals` lists the deferred SIGINT and SIGTERM signals."""

    task: Task
    run_directory: RunDirectory
    mesh: Mesh
    callbacks: Sequence[Callback]
    checkpoint_writer: AsyncCheckpointWriter
    metric_writer: MetricWriter
    signals: list[int]
    loop_state: LoopState
    saved_model_result: EvalResult | None = None
    last_checkpoint_time: float = dataclasses.field(default_factory=time.monotonic)

    def evaluate_initial_model(self, state: TrainState) -> None:
        """Saves the initial weights as the best so far, so that training cannot replace them with worse ones."""
        self.loop_state.initial_score = self._evaluate(state, self.task.evaluate_initial_model).score
        logger.info("validation mAP before training: %.1f", 100 * self.loop_state.initial_score)

    def run_stage(self, stage: Stage, state: TrainState) -> TrainState:
        """Trains from the current step to the end of `stage`."""
        task, config, loop_state = self.task, self.task.config, self.loop_state
        replicated = devices.get_replicated_sharding(self.mesh)
        if len(task.stages) > 1:
            step_range = f"{stage.first_step + 1:,} to {stage.end_step:,}"
            logger.info("stage %s: steps %s, at %d px", stage.name, step_range, stage.input_size)
        if loop_state.step == stage.first_step > 0:  # The stage trains other parameters than the previous one.
            local_state = distributed.get_local_replica(state)
            state = create_train_state(task, stage, local_state.get_variables(), local_state.opt_state)
            del local_state  # Frees the previous optimizer state.
            state = shard_train_state(state, self.mesh)

        train_step = add_workspace(make_train_step(task, stage, self.mesh), self.mesh)
        constants = distributed.make_global_arrays(task.constants, replicated)
        steps = range(loop_state.step, stage.end_step)
        start_time, timer = time.monotonic(), ThroughputTimer(loop_state.step)
        pending_metrics = []
        batches = input_pipeline.load_device_batches(task.load_examples(stage), config, self.mesh, steps)
        with contextlib.closing(batches):
            for step in steps:
                with timer.measure_data_wait():
                    batch = next(batches)
                state, metrics = train_step(state, constants, batch, np.int32(step))
                pending_metrics.append(metrics)
                loop_state.step += 1

                is_first_step = step == steps.start
                is_last_step = loop_state.step == config.steps
                is_eval_step = stage.trains_output and loop_state.step % get_eval_interval(config) == 0
                should_evaluate = is_last_step or is_eval_step
                should_log = (
                    should_evaluate or loop_state.step == stage.end_step or loop_state.step % config.log_every == 0
                )
                is_checkpoint_due, signal_number = self._sync_checkpoint_request(state)
                should_save = is_last_step or is_checkpoint_due or bool(signal_number)

                # Where possible, metrics are read one step late, so that the device never waits for the host.
                max_pending = 0 if should_log or should_save or is_first_step else 1
                while len(pending_metrics) > max_pending:
                    loop_state.add_step_metrics(jax.device_get(pending_metrics.pop(0)))
                if is_first_step:
                    logger.info("first step, including compilation: %.1f s", time.monotonic() - start_time)
                    timer.restart(loop_state.step)
                if loop_state.consecutive_skipped_steps >= min(MAX_CONSECUTIVE_SKIPPED_STEPS, config.steps):
                    self._raise_divergence_error(state)

                if should_log:
                    self._write_log_row(
                        stage, state, timer.get_metrics(loop_state.step, config.batch_size), should_evaluate
                    )
                    timer.restart(loop_state.step)
                if should_save:
                    with_model = self._saves_latest_weights() and not is_last_step
                    self.checkpoint_writer.save_checkpoint(state, loop_state, with_model=with_model)
                    self.last_checkpoint_time = time.monotonic()
                if signal_number and not is_last_step:
                    self.checkpoint_writer.wait()
                    distributed.barrier()
                    logger.info("stopped at step %d; the same command resumes from there", loop_state.step)
                    raise Interrupted(signal_number)
        return state

    def _sync_checkpoint_request(self, state: TrainState) -> tuple[bool, int]:
        """Returns whether a checkpoint is due in any process, and the highest signal number received (0 if none)."""
        config = self.task.config
        if distributed.get_process_count() > 1:
            if self.loop_state.step % min(SYNC_INTERVAL, config.log_every):
                return False, 0
            # If the step failed on one device, its process would otherwise enter this collective while the others are
            # still in the gradient all-reduce.
            jax.block_until_ready(state)
        is_due = time.monotonic() - self.last_checkpoint_time >= config.checkpoint_every_seconds
        requests = distributed.all_gather_object((is_due, max(self.signals, default=0)))
        return any(is_due for is_due, _ in requests), max(signal_number for _, signal_number in requests)

    def _write_log_row(
        self, stage: Stage, state: TrainState, throughput: dict[str, float], should_evaluate: bool
    ) -> None:
        task, config, loop_state = self.task, self.task.config, self.loop_state
        epoch = round(loop_state.step * config.batch_size / len(task.data.train_split), 3)
        row: dict[str, Any] = {"step": loop_state.step, "epoch": epoch, **loop_state.pop_mean_metrics()}
        if isinstance(task.optimizer, ConfiguredOptimizer):  # A custom optimizer does not expose its rate.
            row["learning_rate"] = loop_state.learning_rate
        row |= {"skipped": loop_state.skipped_steps, **throughput}
        if should_evaluate and task.eval_image_count:
            row |= self._evaluate(state, task.evaluate).metrics

        is_last_step = loop_state.step == config.steps
        if is_last_step and self._saves_latest_weights():
            self.checkpoint_writer.save_model(state, loop_state)
        # The last row marks the run as finished, so the model must be on disk before it.
        self.checkpoint_writer.wait(max_pending=0 if is_last_step else MAX_PENDING_WRITES)
        remaining_pixels = task.count_pixels(config.steps) - task.count_pixels(loop_state.step)
        self.metric_writer.write(row, remaining_pixels / stage.input_size**2 * config.batch_size)
        if distributed.is_primary_process():
            for callback in self.callbacks:
                callback(loop_state.step, dict(row))

    def _evaluate(self, state: TrainState, evaluate: Callable[[Variables], EvalResult]) -> EvalResult:
        loop_state = self.loop_state
        result = evaluate(distributed.get_local_replica(state.get_eval_variables()))
        self.metric_writer.write_scalars(loop_state.step, result.scalars)
        self.metric_writer.write_images(loop_state.step, result.images)

        keeps_best = self.task.config.keep == "best"
        best_score = loop_state.best_score
        if keeps_best and best_score is not None and result.score - result.margin < best_score - loop_state.best_margin:
            return result
        self.saved_model_result = dataclasses.replace(result, model=None)  # Frees its weights.
        loop_state.thresholds = dict(result.thresholds)
        if keeps_best:
            loop_state.best_score, loop_state.best_margin = result.score, result.margin
            if result.model is None:
                self.checkpoint_writer.save_model(state, loop_state)
            else:
                self.checkpoint_writer.save_built_model(result.model)
        return result

    def _saves_latest_weights(self) -> bool:
        """Returns whether to save the latest weights: always for keep=last, and for keep=best until it has a score."""
        return bool(self.task.config.keep == "last" or self.loop_state.best_score is None)

    def _raise_divergence_error(self, state: TrainState) -> None:
        """Raises `UserError`, after saving a checkpoint if the run has none.

        The state is finite, since skipped steps do not change it. An existing checkpoint is not replaced, because its
        older weights are less affected by the divergence.
        """
        self.checkpoint_writer.wait()
        if not distributed.broadcast_object(self.run_directory.has_checkpoint):
            self.checkpoint_writer.save_checkpoint(state, self.loop_state, with_model=self._saves_latest_weights())
            self.checkpoint_writer.wait()
        distributed.barrier()
        remedy = "a lower learning rate or gradient clipping in the optimizer= argument"
        if isinstance(self.task.optimizer, ConfiguredOptimizer):
            learning_rate = self.task.config.optimizer.learning_rate / 5
            remedy = f"--config.optimizer.learning_rate={learning_rate:g} or --config.optimizer.clip_norm=10"
        raise UserError(
            f"Training has diverged: the last {self.loop_state.consecutive_skipped_steps} steps were not finite, and "
            f"were skipped. The checkpoint in {self.run_directory} is finite. Start again in another --workdir with "
            f"{remedy}."
        )
