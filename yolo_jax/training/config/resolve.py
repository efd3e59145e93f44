"""Resolves a config before its task is built: replaces each "auto" with a value, and returns an immutable result.

| Function                   | Depends on          | Resolves                                                          |
| -------------------------- | ------------------- | ----------------------------------------------------------------- |
| `infer_tile_defaults`      | data, trunk         | tile_size; for tiles, also grid.size and input_size               |
| `infer_transfer_defaults`  | data, initial model | grid.boxes, .encoding, .activation, loss.*, interpolation         |
| `infer_loss_defaults`      | other options       | distil.imitate, neighbours.centre, .size, .classes                |
| `infer_input_defaults`     | data, trunk, device | grid.size, input_size                                             |
| `infer_data_defaults`      | data, device        | batch_size, steps, cached_views, freeze                           |
| `infer_network_defaults`   | initial weights     | network.head, .dropout, optimizer.trunk_rate, stages.*.input_size |
| `infer_schedule_defaults`  | run length          | stages.*.share, .freeze, augment.mosaic, .blend, evaluations,     |
|                            |                     | optimizer.warmup_steps, .weight_decay, .average                   |

They run in that order, and each sets only options that are still "auto". `infer_network_defaults` also sets
stages.*.share and .freeze to 0 where the head or the initial weights rule them out; `infer_schedule_defaults` then
leaves those unchanged.

`precision=auto` is not resolved here. It is kept in config.json, so that a run can resume on other hardware, and
`runtime.devices` maps it to a dtype.

With `config.minutes`, time_budget.py resolves the config for several step counts while it chooses one.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict, FrozenConfigDict

from yolo_jax.data.samples import Split
from yolo_jax.data.small_objects import choose_tile_size, choose_tiling, needs_tiles
from yolo_jax.data.statistics import compute_cell_collision_rate, compute_object_sizes
from yolo_jax.data.tiled_split import select_training_tiles
from yolo_jax.errors import UserError
from yolo_jax.models import tying
from yolo_jax.models.architectures import CELLS_PER_FEATURE
from yolo_jax.models.network import Head
from yolo_jax.ops.grid import Grid
from yolo_jax.runtime import devices
from yolo_jax.training.config.loading import apply_overrides, get_options, get_overrides
from yolo_jax.training.config.schema import ALL, AUTO, OPTIONS, flatten_config, parse_option
from yolo_jax.training.config.transfer_defaults import infer_transfer_defaults
from yolo_jax.training.config.validate import (
    INITIAL_STAGES,
    has_stage,
    validate_detection_config,
    validate_inherited_options,
    validate_overrides,
    validate_stage_steps,
)
from yolo_jax.training.initialization import RANDOM_INITIALIZATIONS, Initializer

# infer_loss_defaults
NEIGHBOR_BOX_WEIGHT_RATIO = 1.2

# infer_tile_defaults
TILE_FEATURE_SIZE = 16  # Small tiles show little background per object, and attention is cheaper per pixel.
STRIDES_PER_TILED_OBJECT = 1.5  # The size of the small objects in a tile. Inference time grows with its square.

# infer_input_defaults
GRID_SIZES = (16, 20, 24, 28, 32, 40, 48)
MAX_CPU_GRID_SIZE = 40
MIN_CELLS_PER_SMALL_OBJECT = 2.0  # The median object of every class should span this many cells.
MAX_CELL_COLLISION_RATE = 0.02
# The feature map side with an upsampling head, which is meant for fast inference, for each of GRID_SIZES.
REALTIME_FEATURE_SIZES = dict(zip(GRID_SIZES, (13, 13, 13, 14, 20, 20, 20), strict=True))

# infer_data_defaults
CPU_BATCH_SIZE = 32
ACCELERATOR_BATCH_SIZE = 64
MIN_BATCH_SIZE_PER_DEVICE = 16
EPOCHS = 30
CACHED_FEATURE_EPOCHS = 12  # A head quickly overfits a few cached views.
MIN_STEPS = 300
MAX_CPU_STEPS = 12_000
TARGET_TOTAL_VIEWS = {"float32": 600, "bfloat16": 1600}  # Cached augmented images: a few minutes of CPU time.
MIN_VIEWS = 2
MAX_VIEWS = 16
MIN_INTERPOLATED_STEPS = 100  # An initial model that has all the classes needs little training.
MAX_INTERPOLATED_VIEWS = 3
MINUTES_FOR_ALL_VIEWS = 10
REALTIME_BUDGET_MULTIPLIER = 3  # A small input leaves time for more views and steps.
MAX_SMALL_INPUT_SIZE = 224  # Above it, that multiplier is halved.
TILE_BUDGET_MULTIPLIER = 2  # Tiles are small too, but evaluation runs on all of them.
CACHED_TILE_EPOCHS = 4  # An image has many tiles, and their overlap repeats its objects.

# infer_network_defaults
MIN_TIED_UNITS_PER_CELL = 10
CROP_SIZE_RATIOS = {"imitate": 3 / 7, "crops": 4 / 7}
PRETRAINED_TRUNK_RATE = 0.1

# infer_schedule_defaults. A short run is limited by its steps, and a long one by overfitting.
SHORT_RUN_EPOCHS = 100
LONG_RUN_EPOCHS = 1600
REFERENCE_WEIGHT_DECAY = 0.1
REFERENCE_STEPS = 10_000
MAX_WEIGHT_DECAY = 0.3
EPOCHS_PER_EVALUATION = 100


def resolve_config(
    requested_config: ConfigDict,
    train_split: Split,
    initializer: Initializer,
    previous_config: Mapping[str, Any] | None = None,
    steps: int = 0,
) -> FrozenConfigDict:
    """Returns the config that runs. Only `precision` may still be "auto", and the length is in `steps`.

    Args:
      requested_config: a recipe with the user's overrides. It is not modified.
      train_split: the audited training images.
      initializer: the initial weights, whose layers take precedence over the recipe's `network` options.
      previous_config: the config.json of the run that is being resumed. Its resolved values are reused.
      steps: the length that `time_budget` chose for `minutes`, or 0.

    Raises:
      UserError: if options contradict each other, or the user set one that would have no effect.
    """
    config = apply_overrides(requested_config, {})
    options = get_options(config)
    overrides = {name: options[name] for name in get_overrides(config) if options[name] != AUTO}

    if previous_config:
        _reuse_previous_values(config, previous_config)
    if config.task == "detect":
        if config.tile_size == AUTO:
            _fill_auto_options(config, infer_tile_defaults(config, train_split, initializer))
        _fill_auto_options(config, infer_transfer_defaults(config, train_split, initializer))
        # From here on, each tile counts as an image.
        train_split = select_training_tiles(train_split, choose_tiling(train_split, config.tile_size))
    else:
        _validate_pretraining_config(config)
    _fill_auto_options(config, infer_loss_defaults(config))

    if AUTO in (config.grid.size, config.input_size):
        _fill_auto_options(config, infer_input_defaults(config, train_split, initializer))
    _fill_auto_options(config, infer_data_defaults(config, len(train_split), initializer))
    config.steps = steps or config.steps or math.ceil(config.epochs * len(train_split) / config.batch_size)

    if config.task == "detect":
        _fill_auto_options(config, infer_network_defaults(config, len(train_split.class_names), initializer))
        _fill_auto_options(config, infer_schedule_defaults(config, len(train_split)))
        inherited_options = initializer.get_inherited_options(config)
        validate_inherited_options(overrides, inherited_options, config.start)
        config.update_from_flattened_dict(inherited_options)
        validate_detection_config(config, initializer)
        if not previous_config:  # A resumed run keeps its stage boundaries, even if it grows.
            config.update_from_flattened_dict(compute_initial_stage_steps(config))
            validate_stage_steps(config)

    if not previous_config:
        # An unused override that repeats the recipe's value changes nothing, so the run summary only logs it.
        recipe_values = get_overrides(requested_config)
        changed_overrides = {name: value for name, value in overrides.items() if value != recipe_values[name]}
        validate_overrides(changed_overrides, config, initializer)
    return FrozenConfigDict(config.to_dict())


def _validate_pretraining_config(config: ConfigDict) -> None:
    """Of the options that can be auto, only those of `infer_loss_defaults` are resolved without a detector."""
    auto_options = [
        name for name in list_auto_options(config) if not name.startswith(("neighbours.", "distil.imitate"))
    ]
    if auto_options or config.start != "random":
        raise UserError(f"config.task={config.task} requires config.start=random, and accepts no option set to auto.")


def list_auto_options(config: ConfigDict) -> list[str]:
    """Returns the dotted names of the options that are still to be resolved."""
    return [name for name, value in get_options(config).items() if value == AUTO and AUTO in OPTIONS[name].sentinels]


def _fill_auto_options(config: ConfigDict, values: Mapping[str, Any]) -> None:
    for name in list_auto_options(config):
        if name in values:
            config.update_from_flattened_dict({name: parse_option(name, values[name])})


def _reuse_previous_values(config: ConfigDict, previous_config: Mapping[str, Any]) -> None:
    _fill_auto_options(config, dict(flatten_config(previous_config)))
    for name in INITIAL_STAGES:
        config.stages[name].steps = config.stages[name].steps or previous_config["stages"][name]["steps"]


def infer_loss_defaults(config: ConfigDict) -> dict[str, Any]:
    """Scales the neighbor loss with the main loss, so that an ablation of a weight applies to both."""
    return {
        "distil.imitate": config.start == "imitate",
        "neighbours.centre": NEIGHBOR_BOX_WEIGHT_RATIO * config.loss.centre,
        "neighbours.size": NEIGHBOR_BOX_WEIGHT_RATIO * config.loss.size,
        "neighbours.classes": config.loss.classes,
    }


def infer_tile_defaults(config: ConfigDict, train_split: Split, initializer: Initializer) -> dict[str, Any]:
    """Chooses tiles if the objects are too small for every automatic input size, and for the one that is given."""
    stride = initializer.trunk_info.stride
    values = infer_input_defaults(config, train_split, initializer, TILE_FEATURE_SIZE)
    input_size = values["input_size"] if config.input_size == AUTO else config.input_size
    if not needs_tiles(train_split, input_size // stride):
        return {"tile_size": 0}
    return values | {"tile_size": choose_tile_size(train_split, input_size, STRIDES_PER_TILED_OBJECT * stride)}


def infer_input_defaults(
    config: ConfigDict, train_split: Split, initializer: Initializer, feature_size: int = 0
) -> dict[str, Any]:
    """Returns the grid size and input size. If one is given the other follows; else `feature_size`, else the data."""
    stride = initializer.trunk_info.stride
    head_kind = initializer.get_head_kind(config.network.head)
    initial_detector = initializer.initial_detector
    if initial_detector and head_kind not in CELLS_PER_FEATURE:
        # The shapes of dense layers depend on both sizes, so other sizes would discard their weights.
        pixels_per_cell = initial_detector.input_size / initial_detector.grid.size
        if config.input_size != AUTO:
            return {"grid.size": max(1, int(config.input_size / pixels_per_cell))}
        grid_size = initial_detector.grid.size if config.grid.size == AUTO else config.grid.size
        return {"grid.size": grid_size, "input_size": round(grid_size * pixels_per_cell)}

    cells_per_feature = CELLS_PER_FEATURE.get(head_kind, 1)
    if config.grid.size != AUTO:
        feature_size = math.ceil(config.grid.size / cells_per_feature)
    elif config.input_size != AUTO:
        feature_size = max(1, config.input_size // stride)
    elif not feature_size:
        feature_size = _choose_grid_size(train_split)
        if cells_per_feature > 1:
            feature_size = REALTIME_FEATURE_SIZES[feature_size]
        if detector := initializer.get_detector_of_shared_classes(train_split.class_names):
            feature_size = max(feature_size, detector.input_size // stride)  # A smaller input would lower its mAP.
    return {"grid.size": feature_size * cells_per_feature, "input_size": feature_size * stride}


def _choose_grid_size(train_split: Split) -> int:
    """Returns the coarsest grid that resolves the small objects and gives nearly every object its own cell."""
    is_cpu = jax.default_backend() == "cpu"
    candidates = [size for size in GRID_SIZES if size <= MAX_CPU_GRID_SIZE or not is_cpu]
    object_sizes = compute_object_sizes(train_split)
    labels = np.concatenate([sample.labels for sample in train_split.samples])
    # Per class, because a rare class counts as much in mAP as a common one.
    smallest_median_size = min(np.median(object_sizes[labels == label]) for label in np.unique(labels))
    for grid_size in candidates:
        resolves_small_objects = smallest_median_size * grid_size >= MIN_CELLS_PER_SMALL_OBJECT
        if resolves_small_objects and compute_cell_collision_rate(train_split, grid_size) <= MAX_CELL_COLLISION_RATE:
            return grid_size
    return candidates[-1]


def infer_data_defaults(config: ConfigDict, image_count: int, initializer: Initializer) -> dict[str, Any]:
    """A CPU trains only the head, on cached features. An accelerator trains the trunk too."""
    is_cpu = jax.default_backend() == "cpu"
    accelerator_batch_size = max(ACCELERATOR_BATCH_SIZE, MIN_BATCH_SIZE_PER_DEVICE * jax.device_count())
    default_batch_size = CPU_BATCH_SIZE if is_cpu else accelerator_batch_size
    batch_size = default_batch_size if config.batch_size == AUTO else config.batch_size

    can_cache_features = is_cpu and config.freeze in (AUTO, ALL)
    caches_features = can_cache_features if config.cached_views == AUTO else bool(config.cached_views)
    is_realtime_head = CELLS_PER_FEATURE.get(initializer.get_head_kind(config.network.head), 1) > 1
    budget_multiplier = 1.0
    if is_realtime_head:
        budget_multiplier = REALTIME_BUDGET_MULTIPLIER / (2 if config.input_size > MAX_SMALL_INPUT_SIZE else 1)
    if config.tile_size:
        budget_multiplier = TILE_BUDGET_MULTIPLIER

    cached_epochs = CACHED_TILE_EPOCHS if config.tile_size else CACHED_FEATURE_EPOCHS
    epochs = cached_epochs if caches_features else EPOCHS
    is_interpolated = config.interpolation < 1
    min_steps = MIN_INTERPOLATED_STEPS if is_interpolated else round(budget_multiplier * MIN_STEPS)
    steps = max(min_steps, math.ceil(epochs * image_count / batch_size))

    time_budget_ratio = min(1, config.minutes / MINUTES_FOR_ALL_VIEWS) if config.minutes else 1
    total_views = TARGET_TOTAL_VIEWS[devices.resolve_frozen_dtype(config.precision)]
    view_count = math.ceil(budget_multiplier * time_budget_ratio * total_views / image_count)
    min_view_count = MIN_VIEWS if time_budget_ratio == 1 and not config.tile_size else 1
    max_view_count = MAX_INTERPOLATED_VIEWS if is_interpolated else MAX_VIEWS
    return {
        "batch_size": batch_size,
        "steps": min(steps, MAX_CPU_STEPS) if is_cpu else steps,
        "cached_views": int(np.clip(view_count, min_view_count, max_view_count)) if caches_features else 0,
        "freeze": ALL if caches_features else 0,
    }


def infer_network_defaults(config: ConfigDict, class_count: int, initializer: Initializer) -> dict[str, Any]:
    """Chooses the head, and disables the stages and freezing that the head or the initial weights rule out."""
    head_kind = _choose_head_kind(config, class_count, initializer)
    values: dict[str, Any] = {
        "network.head": head_kind,
        "network.dropout": 0.0 if head_kind == tying.TIED_HEAD else 0.5,
        "optimizer.trunk_rate": 1.0 if config.start in RANDOM_INITIALIZATIONS else PRETRAINED_TRUNK_RATE,
    }
    cell_size = initializer.trunk_info.tied_cell_size
    for name, ratio in CROP_SIZE_RATIOS.items():
        values[f"stages.{name}.input_size"] = cell_size * max(1, round(ratio * config.input_size / cell_size))

    is_imitate_start = config.start == "imitate"
    if not is_imitate_start:
        values["stages.imitate.share"] = 0.0
    if head_kind != tying.TIED_HEAD or config.cached_views:  # Only the tied head accepts a crop.
        values["stages.crops.share"] = 0.0

    # Layers that no earlier stage has trained must not be frozen. A custom trunk's first layers are unknown.
    is_untrained = config.start in RANDOM_INITIALIZATIONS and not (is_imitate_start and has_stage(config, "imitate"))
    if is_untrained or initializer.trunk_info.is_custom:
        values |= {"stages.crops.freeze": 0, "stages.whole.freeze": 0}
    return values


def _choose_head_kind(config: ConfigDict, class_count: int, initializer: Initializer) -> str:
    """Prefers the tied head if the grid allows it, and otherwise the paper's untied dense head."""
    head_kind = initializer.get_head_kind(config.network.head)
    if head_kind not in (AUTO, tying.TIED_HEAD):
        return head_kind
    tied_head = Head(tying.TIED_HEAD, True, initializer.head_width, 0, Grid(classes=class_count, **config.grid))
    units_per_cell = tying.get_units_per_cell(tied_head)
    matches_grid = config.input_size == initializer.trunk_info.tied_cell_size * config.grid.size
    if config.network.head == AUTO:
        initial_detector = initializer.initial_detector
        inherits_tied_layers = initial_detector is not None and initial_detector.grid.size == config.grid.size
        has_enough_units = inherits_tied_layers or units_per_cell >= MIN_TIED_UNITS_PER_CELL
        return tying.TIED_HEAD if matches_grid and has_enough_units else tying.DENSE_HEAD
    if not (matches_grid and units_per_cell):
        raise UserError(
            f"The {tying.TIED_HEAD} head needs a cell for every 2 x 2 trunk features and a hidden unit for every cell, "
            f"but config.grid.size={config.grid.size} and config.input_size={config.input_size}. "
            "Change one of them, or pass --config.network.head=dense."
        )
    return head_kind


def infer_schedule_defaults(config: ConfigDict, image_count: int) -> dict[str, Any]:
    """Interpolates between the values for a short and a long run, by the logarithm of the epoch count."""
    epochs = config.steps * config.batch_size / image_count
    log_position = math.log(epochs / SHORT_RUN_EPOCHS) / math.log(LONG_RUN_EPOCHS / SHORT_RUN_EPOCHS)
    long_run_weight = float(np.clip(log_position, 0, 1))

    def interpolate(short_run_value: float, long_run_value: float) -> float:
        return round(short_run_value + long_run_weight * (long_run_value - short_run_value), 3)

    # The weight decay's timescale, 1 / (learning rate x decay) steps, then grows as the square root of the run length.
    weight_decay = REFERENCE_WEIGHT_DECAY * math.sqrt(REFERENCE_STEPS / config.steps)
    return {
        "stages.imitate.share": interpolate(0.25, 0.1),
        "stages.crops.share": interpolate(0.5, 0.45),
        # The first layers converge early. Freezing them makes steps faster, which matters most in a short run.
        "stages.crops.freeze": 1 if long_run_weight < 0.5 else 0,
        "stages.whole.freeze": 2 if long_run_weight < 0.5 else 0,
        "augment.mosaic": interpolate(0, 0.4),
        "augment.blend": interpolate(0, 0.3),
        "optimizer.warmup_steps": math.ceil(math.sqrt(config.steps) / 2),
        "optimizer.weight_decay": round(min(MAX_WEIGHT_DECAY, weight_decay), 5),
        "optimizer.average": round(max(0, 1 - 100 / config.steps), 7),  # An EMA over the last 1% of the steps.
        "evaluations": int(np.clip(epochs / EPOCHS_PER_EVALUATION, 1, 10)),
    }


def compute_initial_stage_steps(config: ConfigDict) -> dict[str, int]:
    """Returns the `stages.*.steps` that give each initial stage its `share` of all training pixels."""
    stages = {name: config.stages[name] for name in INITIAL_STAGES}
    step_weights = {name: stage.share / stage.input_size**2 for name, stage in stages.items()}
    final_stage_weight = (1 - sum(stage.share for stage in stages.values())) / config.input_size**2
    total_weight = sum(step_weights.values()) + final_stage_weight
    return {
        f"stages.{name}.steps": stages[name].steps or int(config.steps * weight / total_weight)
        for name, weight in step_weights.items()
    }
