"""Runs training from a config to a saved model. `run_training` lists every phase in order."""

import dataclasses
import logging
import os
import time
from collections.abc import Sequence

import flax.linen as nn
import optax
from ml_collections import ConfigDict

from yolo_jax.data import sources
from yolo_jax.detector import Detector
from yolo_jax.errors import UserError
from yolo_jax.runtime import devices, distributed
from yolo_jax.training import loop, nested_distillation, time_budget
from yolo_jax.training.config.loading import apply_overrides, get_overrides
from yolo_jax.training.config.resolve import resolve_config
from yolo_jax.training.custom_components import Callback, CustomComponents, LossFunction
from yolo_jax.training.final_report import load_saved_model, log_next_steps, write_final_report
from yolo_jax.training.initialization import Initializer, get_initial_model_split_membership, load_initial_model
from yolo_jax.training.input_pipeline import create_training_mesh
from yolo_jax.training.run.directory import RunDirectory
from yolo_jax.training.run_summary import log_override_effects, log_run_summary
from yolo_jax.training.saved_run import SavedRun, build_saved_config, read_saved_run
from yolo_jax.training.tasks.base import Task
from yolo_jax.training.tasks.cached_detection import CachedFeatureTask
from yolo_jax.training.tasks.classification import ClassificationTask
from yolo_jax.training.tasks.detection import DetectionTask
from yolo_jax.training.tasks.distillation import DistillationTask
from yolo_jax.training.training_data import TrainingData, load_training_data
from yolo_jax.weights.model_file import Model
from yolo_jax.weights.tied_heads import untie_head

logger = logging.getLogger(__name__)

MIN_STEPS_FOR_TIME_ESTIMATE = 10_000  # A shorter run soon logs its remaining time anyway.
NO_CUSTOM_COMPONENTS = CustomComponents()


def train(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    trunk: nn.Module | None = None,
    loss_fn: LossFunction | None = None,
    optimizer: optax.GradientTransformation | None = None,
    callbacks: Sequence[Callback] = (),
) -> Model:
    """Trains a model, or resumes the run in `workdir`.

    `trunk`, `loss_fn` and `optimizer` take precedence over the config. To resume, pass the same ones again.

    Args:
      config: from `get_config`, with any options changed. It is not modified.
      workdir: the run directory, local or gs://.
      trunk: a Linen module that maps (x, train) to features [N, h, w, C]. It starts from random weights, unless
        `config.start` is a run with the same trunk.
      loss_fn: maps (output, objects, grid) to a dict with the entry "loss". Each entry is averaged over the batch and
        logged. It replaces `config.loss` and `config.neighbours`.
      optimizer: an optax transformation with its own schedule. It replaces `config.optimizer`, except for `average`.
      callbacks: each is called as (step, metrics) for every row of the log, on the primary process.

    Returns:
      The saved model, as `load` gives it: a `Detector`, or the trunk of a pretraining run.

    Raises:
      UserError: if the config or the data is invalid, `workdir` holds a different run, or training diverges.
      KeyboardInterrupt: on Ctrl-C or SIGTERM, after a checkpoint is saved.
    """
    components = CustomComponents(trunk, loss_fn, optimizer, callbacks)
    task, run_directory = run_training(config, workdir, time.time(), components)
    model = untie_head(load_saved_model(run_directory, trunk))
    if isinstance(model, Detector):
        model = dataclasses.replace(model, split_membership=task.split_membership)
    return model


def run_training(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    start_time: float,
    components: CustomComponents = NO_CUSTOM_COMPONENTS,
) -> tuple[Task, RunDirectory]:
    """Runs `train` without loading the saved model. Invalid input is rejected before `workdir` is written.

    `config.minutes` counts from `start_time`, a value of `time.time()`.
    """
    devices.validate_accelerator()
    logger.info("devices: %s", devices.describe_devices())
    run_directory = RunDirectory(workdir)

    # 1. Read the run that is being resumed, if any, and the config that the caller requests.
    saved_run = read_saved_run(run_directory)
    if saved_run.config:
        components.validate_same_components(saved_run.derived.get("custom", {}), str(run_directory))
    requested_config = components.apply_to_config(apply_overrides(config, {}))
    override_names = {*get_overrides(requested_config), *saved_run.derived.get("overrides", ())}
    requested_config.data = sources.make_source_absolute(requested_config.data)

    # 2. Load the model to start from, and the data. Images that the model was trained on are never held out.
    initial_model, saved_run = select_initial_model(requested_config, saved_run, run_directory, components.trunk)
    initializer = Initializer(requested_config, initial_model, components.trunk)
    membership = saved_run.split_membership or get_initial_model_split_membership(requested_config.start, initial_model)
    data = load_training_data(requested_config, membership)

    # 3. Resolve the config's "auto" options, and build the task. A time budget does this for several step counts.
    def create_task(steps: int) -> Task:
        resolved_config = resolve_config(requested_config, data.train_split, initializer, saved_run.config, steps)
        return build_task(resolved_config, data, initializer, components)

    is_resuming = bool(saved_run.config)
    if requested_config.minutes and not is_resuming:
        steps = time_budget.fit_steps_to_minutes(requested_config.minutes, start_time, create_task)
    else:
        steps = get_saved_steps(requested_config, saved_run, run_directory)
    task = create_task(steps)
    mesh = create_training_mesh(task.config, is_resuming)
    log_run_summary(requested_config, task, initializer, components)
    if not is_resuming:
        log_override_effects(requested_config, task, initializer)
        if not task.config.minutes and task.config.steps >= MIN_STEPS_FOR_TIME_ESTIMATE:
            time_budget.log_time_estimate(task)

    # 4. Lock the run directory, and write config.json.
    saved_config = build_saved_config(task, components, override_names)
    saved_run.validate_same_shapes(saved_config, run_directory)
    with run_directory.acquire_run_lock(saved_config, task.split_membership):
        # 5. Restore or initialize the train state, and run the loop.
        result = loop.run_training_loop(task, run_directory, mesh, components.callbacks)

        # 6. Write the report.
        if isinstance(task, DetectionTask) and task.config.report:
            write_final_report(task, run_directory, result)
    log_next_steps(task.config.task, run_directory, has_custom_trunk=components.trunk is not None)
    distributed.barrier()  # At exit, the other processes would time out waiting for the primary one.
    return task, run_directory


def select_initial_model(
    config: ConfigDict, saved_run: SavedRun, run_directory: RunDirectory, custom_trunk: nn.Module | None
) -> tuple[Model | None, SavedRun]:
    """Returns the model that determines the run's layers and initial weights, and the run that is being resumed.

    There are three cases:

    - The run has a checkpoint or has finished. The model is a template without weights, since the loop restores those.
    - Release 0.2.0 started the run with start=distil, and it stopped before the detector's first checkpoint. Its nested
      distillation run is finished here, and the model is the distilled trunk. Only this case replaces `saved_run`.
    - Otherwise, the model is the one that `config.start` names, or None for random weights.
    """
    if saved_run.has_weights:
        return saved_run.create_model_template(custom_trunk), saved_run
    if nested_distillation.has_nested_run(config, run_directory):
        parent_run, distilled_trunk = nested_distillation.finish_nested_run(config, run_directory)
        return distilled_trunk, parent_run
    return load_initial_model(config, custom_trunk), saved_run


def build_task(config: ConfigDict, data: TrainingData, initializer: Initializer, components: CustomComponents) -> Task:
    """Returns the task of a resolved config."""
    if config.task == "classify":
        return ClassificationTask(config, data, components.optimizer)
    if config.task == "distil":
        return DistillationTask(config, data, components.optimizer)
    if config.cached_views:
        return CachedFeatureTask(config, data, initializer, components)
    return DetectionTask(config, data, initializer, components)


def get_saved_steps(config: ConfigDict, saved_run: SavedRun, run_directory: RunDirectory) -> int:
    """Returns the steps that `minutes` gave the resumed run, or 0 if the config sets the length in another way."""
    if config.minutes:
        return int(saved_run.derived["steps"])
    if saved_run.config and saved_run.config["minutes"] and not config.steps:
        raise UserError(
            f"{run_directory} was started with the time budget --config.minutes={saved_run.config['minutes']:g}. "
            "Pass that option again, or --config.steps."
        )
    return 0
