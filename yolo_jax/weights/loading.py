"""Loads a model from a run directory, a checkpoint, a model file, a Darknet file or a bundled detector's name."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import flax.linen as nn

from yolo_jax.detector import Detector
from yolo_jax.errors import UserError
from yolo_jax.runtime.checkpoint_io import is_checkpoint_directory
from yolo_jax.runtime.forking import validate_not_forked
from yolo_jax.runtime.paths import parse_path
from yolo_jax.weights.darknet import read_darknet
from yolo_jax.weights.model_file import Model, read_model_file
from yolo_jax.weights.run_directory import (
    CHECKPOINTS_DIRECTORY_NAME,
    MODEL_FILENAME,
    read_checkpoint_model,
    read_run_config,
    read_split_membership,
)
from yolo_jax.weights.tied_heads import untie_head

BUNDLED_MODELS = {
    name: Path(__file__).with_name(f"{name}.safetensors") for name in ("voc_accurate", "voc_realtime", "voc_yolov1")
}
DEFAULT_MODEL = "voc_accurate"
ModelPath = str | os.PathLike[str] | None  # None is the default bundled detector.


def load(
    path: ModelPath = None, class_names: Sequence[str] | None = None, *, trunk: nn.Module | None = None
) -> Detector:
    """Loads a detector. It never imports or runs code that a file names.

    Args:
      path: a run directory, a checkpoint in one (RUN/checkpoints/STEP), a model file, a Darknet weights file, or the
        name of a bundled detector: "voc_accurate" (the default), "voc_realtime" or "voc_yolov1". A path that exists
        takes precedence over a name.
      class_names: the classes of a Darknet file that was not trained on VOC's.
      trunk: the Linen module with which the detector was saved, if that is not a `Trunk`.

    Returns:
      The detector. Dense layers that were tied in training are expanded to the paper's two dense matrices.

    Raises:
      UserError: if `path` does not exist, is corrupt or is not a detector, or if `class_names` or `trunk` is missing
        or does not apply.
    """
    return load_detector(path, class_names, trunk=trunk)


def load_detector(
    path: ModelPath, class_names: Sequence[str] | None = None, *, trunk: nn.Module | None = None, untie: bool = True
) -> Detector:
    """Like `load_model`, but raises UserError if `path` is a pretrained trunk."""
    model = load_model(path, class_names, trunk=trunk, untie=untie)
    if not isinstance(model, Detector):
        raise UserError(f"{path} is a trunk with no detection layers. Train on it with --config.start={path}.")
    return model


def load_model(
    path: ModelPath, class_names: Sequence[str] | None = None, *, trunk: nn.Module | None = None, untie: bool = True
) -> Model:
    """Loads a detector or a pretrained trunk.

    Args:
      path, class_names, trunk: as for `load`.
      untie: whether to expand a head that is stored tied. If False it stays "dense_tied", which computes the same
        function without the block-diagonal matrices.

    Returns:
      The model. A detector from a run directory has that run's `split_membership`.

    Raises:
      UserError: as `load` does.
    """
    validate_not_forked()
    path = resolve_model_path(path)
    if path.is_file() and not is_safetensors(path):
        if trunk is not None:
            raise UserError(f"{path} is read as a Darknet file, whose trunk is built in. Omit the trunk argument.")
        return read_darknet(path, class_names)
    if class_names:
        raise UserError(f"{path} names its own classes; class names are only for Darknet files.")

    model = read_checkpoint_model(path, trunk) if path.is_dir() else read_model_file(path, trunk)
    if isinstance(model, Detector) and model.split_membership is None:
        # Checkpoints, and model files before format 3, leave the split membership to the run directory.
        run_directory = find_run_directory(path)
        if run_directory is not None:
            model = dataclasses.replace(model, split_membership=read_split_membership(run_directory))
    return untie_head(model) if untie else model


def resolve_model_path(path: ModelPath) -> Path:
    """Returns the file or checkpoint directory that `load(path)` reads. Raises UserError if there is none."""
    if path is None:
        return BUNDLED_MODELS[DEFAULT_MODEL]
    path = parse_path(path)
    if not path.exists() and str(path) in BUNDLED_MODELS:
        return BUNDLED_MODELS[str(path)]
    if path.is_file() or is_checkpoint_directory(path):
        return path
    if not path.is_dir():
        raise UserError(
            f"{path} does not exist. Pass a run directory, a checkpoint, a model file, a Darknet weights file, "
            f"or one of: {', '.join(BUNDLED_MODELS)}."
        )
    if (path / MODEL_FILENAME).is_file():
        return path / MODEL_FILENAME
    checkpoints = _list_checkpoints(path) + _list_checkpoints(path / CHECKPOINTS_DIRECTORY_NAME)
    advice = f"one checkpoint, such as {checkpoints[-1]}" if checkpoints else "a run directory or a model file"
    raise UserError(f"{path} has no {MODEL_FILENAME}. Pass {advice}.")


def find_run_directory(path: Path) -> Path | None:
    """Returns the run directory that `path` is, or whose model file or checkpoint it is. Otherwise returns None."""
    path = parse_path(path).resolve()
    if is_checkpoint_directory(path):
        directory = path.parent.parent
    elif path.name == MODEL_FILENAME:
        directory = path.parent
    else:
        directory = path
    return directory if directory.is_dir() and read_run_config(directory) is not None else None


def is_bundled_model(path: ModelPath) -> bool:
    """Returns whether `load(path)` reads one of the detectors in the package."""
    return resolve_model_path(path) in BUNDLED_MODELS.values()


def is_safetensors(path: Path) -> bool:
    """Returns whether `path` is a safetensors file, by its extension or its content.

    Darknet files have many extensions (.weights, .backup, .conv.20), and a model file may have any name too.
    """
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".safetensors" or file.read(10)[8:] == b'{"'


def _list_checkpoints(directory: Path) -> list[Path]:
    """Returns the checkpoints in `directory`, oldest first."""
    checkpoints = [path for path in directory.glob("*") if path.name.isdecimal() and is_checkpoint_directory(path)]
    return sorted(checkpoints, key=lambda path: int(path.name))
