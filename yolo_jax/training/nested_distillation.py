"""Resumes a `start=distil` run of an earlier release that stopped before its detector's first checkpoint.

Such a run first distilled a trunk, as a separate run in the subdirectory distil_HASH. No new run does that. Once the
detector has a checkpoint it resumes like any other, and this module is not involved.
"""

import logging
import shlex
from typing import Any

from ml_collections import ConfigDict

from yolo_jax.errors import UserError
from yolo_jax.runtime import distributed
from yolo_jax.training import loop
from yolo_jax.training.config.loading import apply_overrides
from yolo_jax.training.config.migrate import DERIVED_KEY
from yolo_jax.training.custom_components import CustomComponents
from yolo_jax.training.final_report import load_saved_model
from yolo_jax.training.input_pipeline import create_training_mesh
from yolo_jax.training.run.directory import RunDirectory
from yolo_jax.training.saved_run import SavedRun, build_saved_config, read_run_files
from yolo_jax.training.tasks.distillation import DistillationTask
from yolo_jax.training.training_data import TrainingData, load_training_data
from yolo_jax.weights.model_file import Model
from yolo_jax.weights.run_directory import CONFIG_FILENAME

logger = logging.getLogger(__name__)

NESTED_START = "distil"
DIRECTORY_PREFIX = "distil_"


def has_nested_run(config: ConfigDict, run_directory: RunDirectory) -> bool:
    """Returns whether `run_directory` holds a distillation run that must finish before the detector starts.

    Raises:
      UserError: if there is one and `config` is not its parent's, or if there is none and `config` asks for one.
    """
    name = distributed.broadcast_object(lambda: _find_nested_name(run_directory))
    if name and config.start != NESTED_START:
        config_path = shlex.quote(str(run_directory.path / CONFIG_FILENAME))
        raise UserError(
            f"{run_directory} holds an unfinished run with start=distil. Resume it with --config={config_path}, or "
            "choose another --workdir."
        )
    if not name and config.start == NESTED_START:
        raise UserError(
            "config.start=distil has been removed. Use --config.start=imitate, which distills while it trains the "
            "detector, or run `yolo-jax pretrain --config=distil` and pass its run directory as --config.start."
        )
    return bool(name)


def _find_nested_name(run_directory: RunDirectory) -> str | None:
    saved_config = run_directory.read_saved_config()
    if not saved_config or saved_config["start"] != NESTED_START:
        return None
    trunk_options = ("trunk", "trunk_width", "batch_norm")
    candidates = []
    for name in run_directory.list_entries():
        nested_run = RunDirectory(f"{run_directory}/{name}")
        nested_config = nested_run.read_saved_config() if name.startswith(DIRECTORY_PREFIX) else None
        if not nested_config or not nested_run.has_started():
            continue
        if all(nested_config["network"][option] == saved_config["network"][option] for option in trunk_options):
            # A finished nested run has no checkpoints.
            candidates.append((max(nested_run.list_checkpoint_steps(), default=nested_config["steps"]), name))
    return max(candidates)[1] if candidates else None


def finish_nested_run(config: ConfigDict, run_directory: RunDirectory) -> tuple[SavedRun, Model]:
    """Resumes the distillation on the detector's training images.

    Returns:
      The detector's run, whose options were resolved before the distillation started, and the distilled trunk.
    """
    parent_run = read_run_files(run_directory)
    data = load_training_data(config, parent_run.split_membership)
    name = distributed.broadcast_object(lambda: _find_nested_name(run_directory))
    nested_directory = RunDirectory(f"{run_directory}/{name}")
    logger.info("start: finishing the distillation in %s", nested_directory)

    saved_config: Any = read_run_files(nested_directory).config
    del saved_config[DERIVED_KEY]
    nested_config = apply_overrides(ConfigDict(saved_config), {})
    task = DistillationTask(nested_config, TrainingData(data.train_parts), optimizer=None)
    mesh = create_training_mesh(nested_config, is_resuming=True)
    with nested_directory.acquire_run_lock(build_saved_config(task, CustomComponents(), ()), None):
        loop.run_training_loop(task, nested_directory, mesh)
    return parent_run, load_saved_model(nested_directory)
