"""Estimates a run's duration by timing a few steps of each stage, and fits the step count to `config.minutes`."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from yolo_jax.data.batches import MapDataset, RandomAccessDataset, count_objects
from yolo_jax.data.object_buckets import choose_object_buckets
from yolo_jax.errors import UserError
from yolo_jax.ops.boxes import Objects
from yolo_jax.runtime import devices, distributed
from yolo_jax.runtime.console import format_duration
from yolo_jax.runtime.threads import CPU_COUNT
from yolo_jax.runtime.workspace import add_workspace
from yolo_jax.training import input_pipeline
from yolo_jax.training.config.schema import ALL
from yolo_jax.training.loop import get_eval_interval, translate_oom_error
from yolo_jax.training.step import create_train_state, make_train_step, shard_train_state
from yolo_jax.training.tasks.base import Stage, Task
from yolo_jax.training.tasks.detection import MAX_VAL_LOSS_IMAGES

logger = logging.getLogger(__name__)

INITIAL_STEP_ESTIMATE = 1000  # Enough for every stage to have some steps.
WARMUP_STEPS = 2
TIMING_FRACTION = 0.002  # Of the budget, for each stage, clipped to TIMING_SECONDS_RANGE.
TIMING_SECONDS_RANGE = (1.5, 20.0)
SECONDS_PER_DAY = 24 * 3600

# Small costs that are estimated, not measured.
DECODE_SECONDS_PER_IMAGE = 0.004  # On one core.
MATCHING_SECONDS_PER_IMAGE = 0.002
REPORT_SECONDS = 4.0
REPORT_SECONDS_PER_IMAGE = 0.005
SAVE_SECONDS_PER_PARAMETER = 1e-7


class StageTiming(NamedTuple):
    compile_seconds: float
    step_seconds: float


def fit_steps_to_minutes(minutes: float, start_time: float, create_task: Callable[[int], Task]) -> int:
    """Returns the step count with which the run ends `minutes` after `start_time`.

    Args:
      minutes: the time budget.
      start_time: when the command started, from `time.time()`.
      create_task: resolves the config for a step count, and builds its task.

    Raises:
      UserError: if startup, compilation and evaluation alone exceed the budget.
    """
    logger.info("timing the steps, to fit the run into %g minutes", minutes)
    timing_seconds = float(np.clip(TIMING_FRACTION * 60 * minutes, *TIMING_SECONDS_RANGE))
    task = create_task(INITIAL_STEP_ESTIMATE)
    for _ in range(2):
        timed_augmentation = task.config.augment.to_dict()
        timings = measure_stage_times(task, timing_seconds)
        task.fill_cache()
        for _ in range(3):  # A fixed-point iteration: the stage lengths and evaluation count depend on the steps.
            step_seconds, fixed_seconds = estimate_run_seconds(task, timings)
            elapsed_seconds = distributed.broadcast_object(lambda: time.time() - start_time)
            steps = int(task.config.steps * (60 * minutes - elapsed_seconds - fixed_seconds) / step_seconds)
            if steps < 1:
                raise UserError(
                    f"config.minutes={minutes:g} leaves no time to train: startup took "
                    f"{format_duration(elapsed_seconds)}, and compilation and evaluation need another "
                    f"{format_duration(fixed_seconds)}. Raise it. Computed features stay cached."
                )
            task = create_task(steps)
        # A longer run may enable mosaic and mixup, which slow the step, so it is timed again.
        if task.config.augment.to_dict() == timed_augmentation:
            break
    return int(task.config.steps)


def log_time_estimate(task: Task) -> None:
    """Logs how long the run will take on this host."""
    seconds = sum(estimate_run_seconds(task, measure_stage_times(task, 0)))
    if seconds < SECONDS_PER_DAY:
        logger.info("time: about %s on this host", format_duration(seconds))
    else:
        days = f"{seconds / SECONDS_PER_DAY:,.1f}"
        logger.info("time: about %s days on this host. --config.minutes=N fits the run into N minutes.", days)


def measure_stage_times(task: Task, seconds: float) -> dict[str, StageTiming]:
    """Runs each stage on dummy examples for about `seconds`. Every process gets the primary process's timings."""
    with translate_oom_error(task.config):
        return {stage.name: _measure_stage_time(task, stage, seconds) for stage in task.stages}


def _measure_stage_time(task: Task, stage: Stage, seconds: float) -> StageTiming:
    """Each object bucket has its own compiled step. Its step time is weighted by its fraction of the batches."""
    buckets = choose_object_buckets(count_objects(task.data.train_split), task.config.batch_size)
    dataset = task.load_dummy_examples(stage)
    compile_seconds = step_seconds = 0.0
    for capacity, fraction in zip(buckets.capacities, buckets.fractions, strict=True):
        timing = _measure_step_time(task, stage, _set_object_capacity(dataset, capacity), fraction * seconds)
        compile_seconds += timing.compile_seconds
        step_seconds += fraction * timing.step_seconds
    return StageTiming(compile_seconds, step_seconds)


def _set_object_capacity(dataset: RandomAccessDataset, capacity: int) -> RandomAccessDataset:
    """Returns dummy examples whose batches all have `capacity` object rows."""

    def truncate_objects(node: Any) -> Any:
        return Objects(*(field[:capacity] for field in node)) if isinstance(node, Objects) else node

    return MapDataset(np.full(len(dataset), capacity), lambda index: tuple(map(truncate_objects, dataset[index])))


def _measure_step_time(task: Task, stage: Stage, dataset: RandomAccessDataset, seconds: float) -> StageTiming:
    start_time = time.monotonic()
    mesh = input_pipeline.create_training_mesh(task.config, is_resuming=False)
    variables = jax.tree.map(lambda leaf: np.full(leaf.shape, 1e-3, leaf.dtype), task.get_variable_shapes())
    state = shard_train_state(create_train_state(task, stage, variables), mesh)
    constants = distributed.make_global_arrays(task.constants, devices.get_replicated_sharding(mesh))
    train_step = add_workspace(make_train_step(task, stage, mesh), mesh)
    batches = input_pipeline.load_device_batches(dataset, task.config, mesh, itertools.count())

    def measure_mean_step_seconds(step_count: int) -> float:
        nonlocal state
        first_step_time, previous_metrics = time.monotonic(), None
        for batch in itertools.islice(batches, step_count):
            state, metrics = train_step(state, constants, batch, np.int32(stage.first_step))
            jax.device_get(previous_metrics)  # One step late, as in the training loop.
            previous_metrics = metrics
        jax.block_until_ready(state)
        return distributed.broadcast_object(lambda: (time.monotonic() - first_step_time) / step_count)

    with contextlib.closing(batches):
        measure_mean_step_seconds(1)
        compile_seconds = distributed.broadcast_object(lambda: time.monotonic() - start_time)
        step_count = max(WARMUP_STEPS, round(seconds / measure_mean_step_seconds(WARMUP_STEPS)))
        return StageTiming(compile_seconds, measure_mean_step_seconds(step_count))


def estimate_run_seconds(task: Task, timings: dict[str, StageTiming]) -> tuple[float, float]:
    """Returns the time spent in steps, and the fixed time for compilation, decoding, evaluation and saving."""
    config = task.config
    step_seconds = sum(stage.step_count * timings[stage.name].step_seconds for stage in task.stages)

    decode_seconds = DECODE_SECONDS_PER_IMAGE * len(task.data.train_split) / CPU_COUNT
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(task.get_variable_shapes()))
    fixed_seconds = sum(timings[stage.name].compile_seconds + decode_seconds for stage in task.stages)
    fixed_seconds += SAVE_SECONDS_PER_PARAMETER * parameter_count
    if config.report:
        fixed_seconds += REPORT_SECONDS + REPORT_SECONDS_PER_IMAGE * task.eval_image_count
    if not task.eval_image_count:
        return step_seconds, fixed_seconds

    interval = get_eval_interval(config)
    eval_count = 1 + sum(task.get_stage(step).trains_output for step in range(interval, config.steps, interval))
    eval_count = eval_count * task.eval_model_count + task.evaluates_initial_model
    last_timing = timings[task.stages[-1].name]
    # A forward pass costs a third of a step, unless the step has no backward pass through the trunk.
    forward_fraction = 1 if config.freeze == ALL and not config.cached_views else 1 / 3
    image_seconds = forward_fraction * last_timing.step_seconds / config.batch_size + MATCHING_SECONDS_PER_IMAGE
    image_count = task.eval_image_count + min(task.eval_image_count, MAX_VAL_LOSS_IMAGES)
    return step_seconds, fixed_seconds + last_timing.compile_seconds / 2 + eval_count * image_count * image_seconds
