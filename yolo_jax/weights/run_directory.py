"""Reads a run directory: the weights of a checkpoint, and the record of the run's training and validation images."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import flax.linen as nn

from yolo_jax import limits
from yolo_jax.detector import Detector
from yolo_jax.errors import UserError
from yolo_jax.ops.split_membership import SplitMembership
from yolo_jax.runtime.checkpoint_io import read_checkpoint_weights
from yolo_jax.runtime.devices import copy_to_device
from yolo_jax.weights import model_file
from yolo_jax.weights.array_checks import validate_array_shapes, validate_finite
from yolo_jax.weights.stored_arrays import build_variables, get_named_shapes

MODEL_FILENAME = "model.safetensors"
CONFIG_FILENAME = "config.json"
SPLITS_FILENAME = "splits.json"
CHECKPOINTS_DIRECTORY_NAME = "checkpoints"
DERIVED_KEY = "derived"  # The part of config.json that a run computes from its options and data.


def read_run_config(directory: Path) -> dict[str, Any] | None:
    """Returns the content of config.json, or None if `directory` is not a run directory."""
    try:
        config = _read_json(directory / CONFIG_FILENAME)
    except FileNotFoundError, IsADirectoryError, ValueError, RecursionError:
        return None
    return config if isinstance(config, dict) and DERIVED_KEY in config else None


def read_split_membership(run_directory: Path) -> SplitMembership | None:
    """Returns the run's training and validation images, or None if it has no record of them.

    Raises:
      UserError: if splits.json is corrupt. Ignoring it would let an evaluation score training images.
    """
    config = read_run_config(run_directory)
    path = run_directory / SPLITS_FILENAME
    if config is None or not path.exists():
        return None
    try:
        return SplitMembership.from_dict(_read_json(path), config.get("eval_split", ""))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is corrupt ({error}). Restore it, or copy {MODEL_FILENAME} out of the run directory and load that."
        ) from error


def read_checkpoint_model(path: Path, trunk: nn.Module | None = None) -> model_file.Model:
    """Reads the model in a checkpoint, with its EMA weights if the run keeps them.

    Args:
      path: a checkpoint directory, RUN/checkpoints/STEP.
      trunk: the trunk module, if the run was trained with a custom one.

    Returns:
      The model with its training architecture: a "dense_tied" head is not expanded to "dense".

    Raises:
      UserError: if the checkpoint is corrupt, is outside its run directory, or does not match `trunk`.
    """
    run_directory = path.resolve().parent.parent
    config = read_run_config(run_directory)
    if config is None:
        raise UserError(
            f"{path} is a checkpoint, but the {CONFIG_FILENAME} that describes its network is not in {run_directory}. "
            f"Keep the checkpoint at RUN/{CHECKPOINTS_DIRECTORY_NAME}/STEP, or load the run's {MODEL_FILENAME}."
        )
    with model_file.translate_description_errors(run_directory / CONFIG_FILENAME):
        description = config[DERIVED_KEY].get("model")
        if description is None:  # Older pretraining runs describe their trunk only in their model file.
            description = model_file.read_description(run_directory / MODEL_FILENAME)
        template = model_file.create_model_template(description, trunk)
        shapes = model_file.get_model_shapes(template)

    checkpoint_arrays, thresholds = read_checkpoint_weights(path)
    arrays = {}
    expected_shapes = get_named_shapes(shapes)
    for name in expected_shapes:
        # A pretrained trunk is a submodule of the training network.
        stored_name = name if isinstance(template, Detector) else name.replace("/", "/trunk/", 1)
        stored_name = stored_name.replace(".", "/")  # `read_checkpoint_weights` replaces every "." in a key by "/".
        if stored_name in checkpoint_arrays:
            arrays[name] = checkpoint_arrays[stored_name]
            validate_finite(path, name, arrays[name])
    validate_array_shapes(str(path), {name: array.shape for name, array in arrays.items()}, expected_shapes)
    variables = build_variables(shapes, {name: copy_to_device(array) for name, array in arrays.items()})
    fields: dict[str, Any] = {"variables": variables, **thresholds}
    return dataclasses.replace(template, **fields)


def _read_json(path: Path) -> Any:
    limits.validate_limit(limits.MAX_INDEX_BYTES, path.stat().st_size, f"{path}: the size in bytes")
    return json.loads(path.read_bytes())
