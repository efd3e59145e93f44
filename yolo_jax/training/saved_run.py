"""A run's identity in config.json: what is written when it starts, and what is read back when it resumes."""

import dataclasses
import hashlib
import json
from collections.abc import Collection
from typing import Any

import flax.linen as nn
import jax

from yolo_jax.errors import UserError
from yolo_jax.ops.split_membership import SplitMembership
from yolo_jax.runtime import distributed
from yolo_jax.training.config.migrate import CONFIG_VERSION, DERIVED_KEY
from yolo_jax.training.custom_components import CustomComponents
from yolo_jax.training.run.directory import RunDirectory
from yolo_jax.training.step import get_train_state_shapes
from yolo_jax.training.tasks.base import Task
from yolo_jax.weights import model_file
from yolo_jax.weights.model_file import Model


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """The run that a run directory already holds. All fields are empty if there is none.

    Attributes:
      config: its config.json, migrated.
      split_membership: its splits.json.
      has_weights: whether it has a checkpoint or has finished, so that `config.start` need not be loaded again.
    """

    config: dict[str, Any] | None = None
    split_membership: SplitMembership | None = None
    has_weights: bool = False

    @property
    def derived(self) -> dict[str, Any]:
        """The section of config.json that `build_saved_config` computed."""
        return self.config[DERIVED_KEY] if self.config else {}

    def create_model_template(self, custom_trunk: nn.Module | None) -> Model | None:
        """Returns the model that the run trains, without variables. Earlier releases stored none for pretraining."""
        description = self.derived.get("model")
        return model_file.create_model_template(description, custom_trunk) if description else None

    def validate_same_shapes(self, new_config: dict[str, Any], run_directory: RunDirectory) -> None:
        """Raises `UserError` if the checkpoints were written with a custom trunk or optimizer of other shapes."""
        if self.derived.get("custom", {}).get("shapes") not in (None, new_config[DERIVED_KEY]["custom"]["shapes"]):
            raise UserError(
                f"The run in {run_directory} has a train state of other shapes. Resume it with the config, trunk= and "
                "optimizer= that it started with, or choose another workdir."
            )


def read_saved_run(run_directory: RunDirectory) -> SavedRun:
    """Returns the run in `run_directory`. One with no checkpoint and no model counts as none, and is overwritten."""
    run_directory.validate_primary_has_latest()
    return read_run_files(run_directory) if distributed.broadcast_object(run_directory.has_started) else SavedRun()


def read_run_files(run_directory: RunDirectory) -> SavedRun:
    """Reads config.json and splits.json on the primary process, and returns the result on every process."""

    def read_files() -> tuple[dict[str, Any], dict[str, Any] | None, bool] | None:
        config = run_directory.read_saved_config()
        if config is None:
            return None
        membership = run_directory.read_split_membership()
        has_weights = run_directory.has_checkpoint() or run_directory.has_finished(config[DERIVED_KEY]["steps"])
        return config, membership.to_dict() if membership else None, has_weights

    files = distributed.broadcast_object(read_files)
    if files is None:
        return SavedRun()
    config, membership, has_weights = files
    return SavedRun(
        config, SplitMembership.from_dict(membership, config["eval_split"]) if membership else None, has_weights
    )


def build_saved_config(task: Task, components: CustomComponents, override_names: Collection[str]) -> dict[str, Any]:
    """Returns the content of config.json: the resolved options, and what else must match for the run to resume."""
    derived = {
        "config_version": CONFIG_VERSION,
        "overrides": sorted(override_names),
        "custom": components.describe() | {"shapes": _hash_custom_shapes(task, components)},
        "steps": task.config.steps,
        "data": task.compute_data_fingerprint(),
        "model": model_file.describe_model(task.template),
    }
    # Converted through JSON, so that it compares equal to a file that is read back.
    saved_config: dict[str, Any] = json.loads(json.dumps(task.config.to_dict() | {DERIVED_KEY: derived}))
    return saved_config


def _hash_custom_shapes(task: Task, components: CustomComponents) -> str | None:
    """Returns a hash of the train state's paths and shapes, if a custom trunk or optimizer determines them."""
    if components.trunk is None and components.optimizer is None:
        return None
    leaves = jax.tree.leaves_with_path(get_train_state_shapes(task, task.stages[-1]))
    shapes = [(jax.tree_util.keystr(path), leaf.shape) for path, leaf in leaves]
    return hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:16]
