"""The model file: one safetensors file with the weights and a JSON description. docs/model_file.md specifies it."""

import contextlib
import dataclasses
import json
import logging
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
import safetensors.numpy

from yolo_jax import limits
from yolo_jax.detector import Detector, PretrainedTrunk
from yolo_jax.errors import UserError
from yolo_jax.models.network import STORED_COLLECTIONS, Head, Network, Trunk, Variables, get_variable_shapes
from yolo_jax.ops.grid import Grid
from yolo_jax.ops.preprocessing import Preprocessing
from yolo_jax.ops.split_membership import SplitMembership
from yolo_jax.ops.tiling import TileLevel, validate_tiling
from yolo_jax.runtime.overwrite_guard import validate_outputs
from yolo_jax.runtime.paths import parse_path
from yolo_jax.runtime.storage import atomic_write
from yolo_jax.weights.array_checks import validate_array_shapes
from yolo_jax.weights.hub import PRETRAINED_INPUT_SIZE, get_hub_file, load_hub_trunk
from yolo_jax.weights.quantization import MAX_BITS, MIN_BITS
from yolo_jax.weights.safetensors_file import open_safetensors
from yolo_jax.weights.stored_arrays import (
    ArrayReader,
    build_variables,
    encode_weights,
    get_named_leaves,
    get_named_shapes,
)
from yolo_jax.weights.tied_heads import tie_head

logger = logging.getLogger(__name__)

Model = Detector | PretrainedTrunk
Description = dict[str, Any]

FORMAT_VERSION = 3
METADATA_KEY = "yolo_jax"
MODEL_FILE_SIGNATURE = rb'(?s).{8}\{"__metadata__":\{"yolo_jax":'
CUSTOM_TRUNK = "custom"  # The trunk kind of any module that is not a `Trunk`.
SPLIT_ARRAY_NAMES = ("split_membership/train", "split_membership/val")

# Optional fields of the description, named as in `Detector`, whose defaults apply if they are absent. Adding one
# needs no new format version: a release that does not know a field logs a warning and ignores it.
INFERENCE_SETTINGS = ("score_threshold", "iou_threshold", "aspect_ratios", "across_classes", "label_format", "tiling")
KNOWN_FIELDS = {
    "format_version", "kind", "trunk", "head", "grid", "input_size", "class_names", "preprocessing", "packed",
    "hub_trunk", "split_membership", "checksum", *INFERENCE_SETTINGS,
}  # fmt: skip


def save(model: Model, path: str | os.PathLike[str], trunk_from_hub: bool = False, bits: int | None = None) -> None:
    """Writes a model file atomically. Dense layers that are tied across cells are stored without their zeros.

    Args:
      model: a detector or a pretrained trunk. If its trunk is a custom module, `load` needs that module as `trunk`.
      path: the file to write. An existing file is replaced only if it is a model file.
      trunk_from_hub: omits the weights of a trunk that equals its Hugging Face Hub original. `load` downloads them.
      bits: from 4 to 8. Quantizes the trunk's kernels and the head's large kernels to about this many bits per
        parameter, and other large arrays to 8. By default, everything is stored as float32.

    Raises:
      UserError: if `model` is prepared or has weights that are not finite, if an option does not apply to it, or if
        `path` is another kind of file.
    """
    path = parse_path(path)
    validate_outputs([(path, MODEL_FILE_SIGNATURE)])
    write_model_file(model, path, trunk_from_hub, bits)


def write_model_file(model: Model, path: Path, trunk_from_hub: bool = False, bits: int | None = None) -> None:
    """Like `save`, but replaces whatever file is at `path`. A run writes its own model file with this."""
    if bits is not None and bits not in range(MIN_BITS, MAX_BITS + 1):
        raise UserError(f"bits is {bits}; it must be from {MIN_BITS} to {MAX_BITS}.")
    _validate_saveable(model)
    model = tie_head(model)
    description = describe_model(model)
    description["format_version"] = FORMAT_VERSION
    weights = get_named_leaves(model.variables)
    if trunk_from_hub:
        trunk_kind = description["trunk"]["kind"]
        weights = _remove_hub_weights(weights, trunk_kind)
        hub_file = get_hub_file(trunk_kind)
        description["hub_trunk"] = {"repository": hub_file.repository, "sha256": hub_file.sha256}
    if bits:
        description["packed"] = True
    arrays = encode_weights(weights, bits, path)

    if isinstance(model, Detector) and model.split_membership is not None:
        membership = model.split_membership
        description["split_membership"] = {"eval_split": membership.eval_split}
        for name, image_checksums in zip(SPLIT_ARRAY_NAMES, (membership.train, membership.val), strict=True):
            arrays[name] = np.array(sorted(image_checksums), np.uint64)

    array_checksums = {name: zlib.crc32(array.data) for name, array in arrays.items()}
    description["checksum"] = _compute_checksum(description, array_checksums)
    with atomic_write(path, use_subdirectory=True) as temporary_path:
        temporary_path.touch()
        default_mode = temporary_path.stat().st_mode  # safetensors creates files that only their owner can read.
        try:
            safetensors.numpy.save_file(arrays, temporary_path, {METADATA_KEY: json.dumps(description)})
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} could not be written: {error}.") from error
        temporary_path.chmod(default_mode)


def read_model_file(path: Path, trunk: nn.Module | None = None) -> Model:
    """Reads a model file of any format version.

    Args:
      path: the file.
      trunk: the trunk module, if the file was saved with a custom one.

    Returns:
      The model as it is stored: a tied head has the kind "dense_tied".

    Raises:
      UserError: if the file is corrupt, is of a later format, or does not match `trunk`.
    """
    description = read_description(path)
    with translate_description_errors(path):
        template = create_model_template(description, trunk)
        shapes = get_model_shapes(template)
        has_splits = "split_membership" in description
        eval_split = str(description["split_membership"]["eval_split"]) if has_splits else ""
    weights = _load_hub_weights(description["trunk"]["kind"]) if "hub_trunk" in description else {}
    weight_shapes = {name: shape for name, shape in get_named_shapes(shapes).items() if name not in weights}

    with open_safetensors(path) as file:
        reader = ArrayReader(file, path, is_quantized=bool(description.get("packed")))
        expected_shapes = reader.get_expected_shapes(weight_shapes)
        if has_splits:
            expected_shapes |= {name: reader.get_vector_shape(name) for name in SPLIT_ARRAY_NAMES}
        validate_array_shapes(str(path), reader.stored_shapes, expected_shapes)
        weights |= reader.read_weights(weight_shapes)
        if has_splits and isinstance(template, Detector):
            train, val = (frozenset(reader.read_integers(name, "U64").tolist()) for name in SPLIT_ARRAY_NAMES)
            template = dataclasses.replace(template, split_membership=SplitMembership(train, val, eval_split))

    has_checksum = description["format_version"] > 1 or "checksum" in description
    if has_checksum and description.pop("checksum", None) != _compute_checksum(description, reader.checksums):
        raise UserError(f"{path} is corrupt: its checksum is wrong. Copy or download it again.")
    unknown_fields = sorted(description.keys() - KNOWN_FIELDS)
    if unknown_fields:
        logger.warning(f"{path} has settings that this release ignores: {', '.join(unknown_fields)}. Upgrade yolo_jax.")
    return dataclasses.replace(template, variables=build_variables(shapes, weights))


def read_description(path: Path) -> Description:
    """Returns the description in a model file. Raises UserError if it is absent, malformed or of a later format."""
    with open_safetensors(path) as file:
        text = (file.metadata() or {}).get(METADATA_KEY)
    if text is None:
        raise UserError(
            f"{path} contains weights but is not a yolo_jax model file. For a Hub trunk, use --config.start."
        )
    limits.validate_limit(limits.MAX_HEADER_BYTES, len(text), f"{path}: the length of the description")
    with translate_description_errors(path):
        description: Description = json.loads(text)
        version = description["format_version"]
        if version not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"format_version is {version!r}; this release reads 1 to {FORMAT_VERSION}. Upgrade yolo_jax."
            )
    return description


def is_model_file(path: Path) -> bool:
    """Returns whether the safetensors file `path` has a yolo_jax description."""
    with open_safetensors(path) as file:
        return METADATA_KEY in (file.metadata() or {})


@contextlib.contextmanager
def translate_description_errors(path: Path) -> Iterator[None]:
    """Turns the errors that a malformed description causes into a UserError that names its file, `path`."""
    try:
        yield
    except UserError as error:
        first_line, *other_lines = error.lines
        raise UserError(f"{path}: {first_line}", *other_lines) from error
    except (KeyError, TypeError, ValueError, RecursionError, OverflowError) as error:
        raise UserError(f"{path} has a corrupt model description ({error!r}). Copy it again.") from error


def describe_model(model: Model) -> Description:
    """Returns the architecture and inference settings of `model` as JSON data, without weights or split membership."""
    description: Description = {
        "kind": "detector" if isinstance(model, Detector) else "trunk",
        "trunk": _describe_trunk(_get_trunk(model)),
        "preprocessing": dataclasses.asdict(model.preprocessing),
    }
    if isinstance(model, Detector):
        head = model.network.head
        description |= {
            "head": {"kind": head.kind, "batch_norm": head.batch_norm, "width": head.width, "dropout": head.dropout},
            "grid": dataclasses.asdict(head.grid),
            "input_size": model.input_size,
            "class_names": list(model.class_names),
            "score_threshold": float(model.score_threshold),
            "iou_threshold": float(model.iou_threshold),
            "aspect_ratios": list(model.aspect_ratios),
            "across_classes": model.across_classes,
            "label_format": model.label_format,
            "tiling": [level._asdict() for level in model.tiling],
        }
        if head.background_classes:
            description["head"]["background_classes"] = head.background_classes
    return description


def create_model_template(description: Description, trunk: nn.Module | None = None) -> Model:
    """Inverts `describe_model`.

    Args:
      description: from `describe_model` or a model file.
      trunk: the trunk module. It is required if the described trunk is a custom one.

    Returns:
      The model, with empty variables.

    Raises:
      UserError: if a value is out of range, or `trunk` is missing or does not apply.
      KeyError, TypeError, ValueError: if `description` is malformed. See `translate_description_errors`.
    """
    trunk = _create_trunk(description["trunk"], trunk)
    preprocessing = _create_preprocessing(description["preprocessing"])
    if description["kind"] == "trunk":
        return PretrainedTrunk({}, trunk, preprocessing)

    fields = description["head"]
    grid = Grid(**description["grid"])
    head = Head(fields["kind"], bool(fields["batch_norm"]), float(fields["width"]), fields["dropout"], grid)
    head = head.copy(background_classes=int(fields.get("background_classes", 0)), parent=None)
    class_names = tuple(description["class_names"])
    if len(class_names) != grid.classes or not all(isinstance(name, str) for name in class_names):
        raise UserError(f"grid.classes is {grid.classes}, and class_names must have a name for each.")

    settings = {name: description[name] for name in INFERENCE_SETTINGS if name in description}
    if "aspect_ratios" in settings:
        settings["aspect_ratios"] = tuple(settings["aspect_ratios"])
    if "tiling" in settings:
        settings["tiling"] = tuple(TileLevel(**level) for level in settings["tiling"])
    detector = Detector(
        {}, Network(trunk, head), int(description["input_size"]), class_names, preprocessing, **settings
    )
    validate_inference_settings(detector)
    return detector


def get_model_shapes(model: Model) -> Variables:
    """Returns the variables of `model` as a tree of `jax.ShapeDtypeStruct`. Raises UserError for a bad input size."""
    if isinstance(model, PretrainedTrunk):
        return get_variable_shapes(model.trunk, PRETRAINED_INPUT_SIZE)
    validate_input_size(model.network.trunk, model.input_size)
    return get_variable_shapes(model.network, model.input_size)


def validate_input_size(trunk: nn.Module, input_size: int) -> None:
    """Raises UserError if `trunk`, which may be a custom module, cannot take images of `input_size`."""
    if isinstance(trunk, Trunk):
        trunk.validate_input_size(input_size)
        return
    limits.validate_limit(limits.MAX_INPUT_SIZE, input_size, "input_size")
    if input_size < 1:
        raise UserError(f"input_size is {input_size}; it must be positive.")


def _get_trunk(model: Model) -> nn.Module:
    return model.network.trunk if isinstance(model, Detector) else model.trunk


def _describe_trunk(trunk: nn.Module) -> dict[str, Any]:
    if type(trunk) is Trunk:  # A subclass may compute another function, so it counts as custom.
        return {"kind": trunk.kind, "batch_norm": trunk.batch_norm, "width": trunk.width}
    # These serve only for messages. Attributes of other types have no representation that is stable across processes.
    names = [field.name for field in dataclasses.fields(trunk) if field.init and field.name not in ("parent", "name")]
    attributes = {name: getattr(trunk, name) for name in names}
    scalar_attributes = {name: value for name, value in attributes.items() if isinstance(value, int | float | str)}
    return {"kind": CUSTOM_TRUNK, "class_name": type(trunk).__name__, "attributes": scalar_attributes}


def _format_custom_trunk(fields: Mapping[str, Any]) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in sorted(dict(fields["attributes"]).items()))
    return f"{fields['class_name']}({arguments})"


def _create_trunk(fields: Mapping[str, Any], custom_trunk: nn.Module | None) -> nn.Module:
    if custom_trunk is not None and not isinstance(custom_trunk, nn.Module):
        raise UserError(f"trunk is {custom_trunk!r}; it must be an instance of a Linen module, as in trunk=MyTrunk().")
    if fields["kind"] != CUSTOM_TRUNK:
        builtin_trunk = Trunk(fields["kind"], bool(fields["batch_norm"]), float(fields["width"]))
        if custom_trunk is not None and custom_trunk != builtin_trunk:
            raise UserError(f"the model has the built-in trunk {builtin_trunk.kind!r}. Omit the trunk argument.")
        return builtin_trunk

    saved_trunk = _format_custom_trunk(fields)
    if custom_trunk is None or type(custom_trunk) is Trunk:
        raise UserError(
            f"the model has a custom trunk, {saved_trunk}, and a model file contains no code. "
            "Load it in Python with yj.load(path, trunk=...), passing an instance of that module."
        )
    given_trunk = _format_custom_trunk(_describe_trunk(custom_trunk))
    if given_trunk != saved_trunk:  # Not an error: a class may be renamed, or a dropout rate changed.
        logger.warning(f"The model was saved with the trunk {saved_trunk}, and is loaded with trunk={given_trunk}.")
    return custom_trunk


def _create_preprocessing(fields: Mapping[str, Any]) -> Preprocessing:
    red_mean, green_mean, blue_mean = map(float, fields["mean"])
    red_std, green_std, blue_std = map(float, fields["std"])
    mean = (red_mean, green_mean, blue_mean)
    std = (red_std, green_std, blue_std)
    if not all(map(math.isfinite, mean)) or not all(value > 0 for value in std):
        raise UserError(f"preprocessing has mean={mean} and std={std}; mean must be finite, and std positive.")
    return Preprocessing(fields["resize"], mean, std)


def validate_inference_settings(detector: Detector) -> None:
    """Raises UserError if one of the `INFERENCE_SETTINGS` of `detector` is invalid."""
    if not (0 <= detector.score_threshold <= 1 and 0 <= detector.iou_threshold <= 1):
        raise UserError(
            f"score_threshold is {detector.score_threshold} and iou_threshold is {detector.iou_threshold}; "
            "both thresholds must be from 0 to 1."
        )
    min_ratio, max_ratio = detector.aspect_ratios
    if not 0 < min_ratio <= max_ratio < math.inf:
        raise UserError(f"aspect_ratios is {detector.aspect_ratios}; they must be positive and in ascending order.")
    if not isinstance(detector.across_classes, bool):
        raise UserError(f"across_classes is {detector.across_classes!r}; it must be a boolean.")
    if not isinstance(detector.label_format, str):
        raise UserError(f"label_format is {detector.label_format!r}; it must be a string.")
    validate_tiling(detector.tiling)


def _validate_saveable(model: Model) -> None:
    """Raises UserError for a model whose file could not be loaded again."""
    if isinstance(model, Detector):
        if model.is_prepared:
            raise UserError("A prepared detector cannot be saved. Save the detector that was passed to yj.prepare.")
        validate_inference_settings(model)
    other_collections = sorted(model.variables.keys() - set(STORED_COLLECTIONS))
    if other_collections:
        raise UserError(
            f"A model file stores only the collections {' and '.join(STORED_COLLECTIONS)}, "
            f"but the model's variables also have: {', '.join(other_collections)}."
        )
    if type(_get_trunk(model)) is not Trunk:
        expected_shapes = get_named_shapes(get_model_shapes(model))
        validate_array_shapes("The model to be saved", get_named_shapes(model.variables), expected_shapes)


def _compute_checksum(description: Description, array_checksums: dict[str, int]) -> int:
    return zlib.crc32(json.dumps([description, array_checksums], sort_keys=True).encode())


def nest_trunk_variables(trunk_variables: Variables) -> Variables:
    """Returns a trunk's variables under the paths that they have in a `Network`."""
    return {collection: {"trunk": arrays} for collection, arrays in trunk_variables.items()}


def _load_hub_weights(trunk_kind: str) -> dict[str, Any]:
    return get_named_leaves(nest_trunk_variables(load_hub_trunk(trunk_kind).variables))


def _remove_hub_weights(weights: dict[str, Any], trunk_kind: str) -> dict[str, Any]:
    hub_weights = _load_hub_weights(trunk_kind)
    for name, hub_array in hub_weights.items():
        if name not in weights or not np.array_equal(weights[name], hub_array):
            raise UserError(f"trunk_from_hub needs the Hub's {trunk_kind} trunk unchanged, but {name} differs from it.")
    return {name: array for name, array in weights.items() if name not in hub_weights}
