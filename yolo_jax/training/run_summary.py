"""Logs what a run is about to do: the resolved options, the side effects of overrides, and the fit to the data."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from yolo_jax.data.samples import Split
from yolo_jax.data.statistics import compute_cell_collision_rate, compute_object_sizes
from yolo_jax.detector import Detector
from yolo_jax.errors import UserError
from yolo_jax.models import tying
from yolo_jax.ops.class_names import match_class_names
from yolo_jax.ops.tiling import count_tiles
from yolo_jax.runtime.console import format_count
from yolo_jax.training.config.loading import create_config, get_options, get_overrides
from yolo_jax.training.config.resolve import resolve_config
from yolo_jax.training.config.schema import AUTO, OPTIONS
from yolo_jax.training.config.validate import find_unused_options
from yolo_jax.training.custom_components import CustomComponents
from yolo_jax.training.initialization import Initializer
from yolo_jax.training.tasks.base import Task
from yolo_jax.training.tasks.detection import DetectionTask
from yolo_jax.weights.model_file import get_model_shapes

logger = logging.getLogger(__name__)

ABLATION_PREFIXES = ("grid.", "loss.", "neighbours.", "distil.", "network.head", "input_size", "freeze", "cached_views")
MIN_OBJECT_STRIDES = 0.5  # An object cannot be learned if it is below both this many strides and MIN_OBJECT_PIXELS.
MIN_OBJECT_PIXELS = 8
DISABLED_AUGMENTATION_VALUES = {
    "jitter": 0, "zoom": 1, "mirror": False, "saturation": 1, "exposure": 1, "hue": 0, "mosaic": 0, "blend": 0,
}  # fmt: skip


def log_run_summary(
    requested_config: ConfigDict, task: Task, initializer: Initializer, components: CustomComponents
) -> None:
    """Logs the precision, every option that `resolve_config` chose or that has no effect, and the network."""
    logger.info("precision: %s, with float32 weights", task.dtype)
    _log_options(requested_config, task.config, initializer, components)
    if not isinstance(task, DetectionTask):
        return
    config = task.config
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(get_model_shapes(task.template)["params"]))
    logger.info(
        "network: %s trunk, %s head, %s parameters, %d px",
        config.network.trunk, config.network.head, f"{parameter_count:,}", config.input_size,
    )  # fmt: skip
    _log_tiling(task)
    split = task.data.train_split
    if config.tile_size:  # The coarser levels are not meant to detect the small objects.
        finest_tiles = [tile for tile in split.samples if tile.size == (config.tile_size, config.tile_size)]
        split = dataclasses.replace(split, samples=finest_tiles)
    collision_rate = compute_cell_collision_rate(split, config.grid.size)
    size = config.grid.size
    logger.info("grid: %d x %d; %.1f%% of the objects must share a cell", size, size, 100 * collision_rate)
    _log_small_objects(split, config.input_size, task.trunk_info.stride, config.tile_size)
    _log_augmentation(config.augment)
    if isinstance(initializer.model, Detector):
        _log_removed_classes(initializer.model.class_names, task.template.class_names, config.start)


def _log_tiling(task: DetectionTask) -> None:
    tiling = task.template.tiling
    if not tiling:
        return
    logger.info(
        "tiles: %s. The model stores this, and predict and evaluate tile in the same way.",
        "; ".join(f"{size} px, overlapping by at least {overlap}" for size, overlap in tiling),
    )
    logger.info(
        "tiles: training on %s of %s: all with objects, and a sample of the others",
        f"{len(task.data.train_split):,}",
        f"{sum(count_tiles(sample.size, tiling) for sample in task.train_images.samples if sample.size):,}",
    )


def _log_removed_classes(initial_class_names: Sequence[str], class_names: Sequence[str], start: str) -> None:
    labels = match_class_names(initial_class_names, class_names)
    removed_names = [name for name, label in zip(initial_class_names, labels, strict=True) if label is None]
    if removed_names:
        logger.info(
            "classes of start=%s that the data lacks, and that the new model no longer detects: %s",
            start, ", ".join(removed_names),
        )  # fmt: skip


def _log_options(
    requested_config: ConfigDict, config: ConfigDict, initializer: Initializer, components: CustomComponents
) -> None:
    requested_options, options = get_options(requested_config), get_options(config)
    unused_options = find_unused_options(config, initializer)
    unused_options |= dict.fromkeys(components.list_replaced_options(), "replaced by an argument of train")

    chosen_names = []
    unused_names_by_reason: dict[str, list[str]] = {}
    for name, requested_value in requested_options.items():
        if name in unused_options:
            if requested_value not in (AUTO, OPTIONS[name].default):
                unused_names_by_reason.setdefault(unused_options[name], []).append(name)
        elif options[name] != requested_value and not (name == "distil.imitate" and not options[name]):
            chosen_names.append(name)
    if chosen_names:
        logger.info("chosen for this run: %s", ", ".join(f"{name}={options[name]}" for name in chosen_names))
    for reason, names in unused_names_by_reason.items():
        logger.info("not used (%s): %s", reason, ", ".join(names))


def log_override_effects(requested_config: ConfigDict, task: Task, initializer: Initializer) -> None:
    """Logs, for ablations, the other options that each override changes and the loss terms that it does not affect."""
    requested_options = get_options(requested_config)
    for name, recipe_value in get_overrides(requested_config).items():
        if not name.startswith(ABLATION_PREFIXES) or requested_options[name] == recipe_value:
            continue
        baseline_config = create_config(requested_options | {name: recipe_value}, {})
        changes = _list_changes(baseline_config, task, initializer)
        side_effects = [f"{other}: {old} -> {new}" for other, (old, new) in changes.items() if other != name]
        if side_effects:
            logger.info("%s=%s also changes %s", name, requested_options[name], ", ".join(side_effects))
        for limitation in _list_limitations(name, task.config):
            logger.info("%s=%s: %s", name, requested_options[name], limitation)


def _list_changes(baseline_config: ConfigDict, task: Task, initializer: Initializer) -> dict[str, tuple[Any, Any]]:
    """Returns (baseline value, actual value) of each resolved option that differs and that either run uses."""
    baseline_initializer = dataclasses.replace(initializer, config=baseline_config)
    steps = task.config.steps if task.config.minutes else 0
    train_images = task.train_images if isinstance(task, DetectionTask) else task.data.train_split
    try:
        baseline = resolve_config(baseline_config, train_images, baseline_initializer, steps=steps)
    except UserError:  # The other overrides depend on this one, so there is no run to compare with.
        return {}
    unused_in_both = find_unused_options(baseline, baseline_initializer).keys() & find_unused_options(
        task.config, initializer
    )
    if not task.config.neighbours.weight:  # Its weights may be 0, which find_unused_options does not list.
        unused_in_both |= {name for name in OPTIONS if name.startswith("neighbours.")}
    options = get_options(task.config)
    return {
        name: (baseline_value, options[name])
        for name, baseline_value in get_options(baseline).items()
        if baseline_value != options[name] and name not in unused_in_both
    }


def _list_limitations(name: str, config: ConfigDict) -> Iterator[str]:
    if name == "grid.boxes" and config.grid.boxes > 1 and config.network.head == tying.TIED_HEAD:
        yield (
            f"with the {tying.TIED_HEAD} head, a cell's predictors share one box and differ only in confidence. "
            "--config.network.head=dense gives each its own box."
        )
    if name in ("loss.centre", "loss.size", "loss.box_error") and config.distil.imitate and config.distil.extents:
        yield "the trunk's auxiliary box regression is not affected. --config.distil.extents=0 disables it."
    if name == "loss.box_error" and config.neighbours.weight:
        yield "the neighbour loss always uses DIoU. --config.neighbours.weight=0 disables it."


def _log_small_objects(split: Split, input_size: int, stride: int, tile_size: int) -> None:
    min_pixels = min(MIN_OBJECT_STRIDES * stride, MIN_OBJECT_PIXELS)
    small_indices = np.flatnonzero(compute_object_sizes(split) * input_size < min_pixels)
    if not len(small_indices):
        return
    objects = [(sample, label) for sample in split.samples for label in sample.labels]
    class_names = sorted({split.class_names[objects[index][1]] for index in small_indices})
    first_sample, _ = objects[small_indices[0]]
    remedy = "smaller tiles with --config.tile_size" if tile_size else "tiles with --config.tile_size=PIXELS"
    logger.warning(
        "too small to learn (under %.0f input pixels): %s of %s, first in %s. "
        "Raise --config.input_size, or train on %s.",
        min_pixels, format_count(len(small_indices), "object"), ", ".join(class_names), first_sample.image, remedy,
    )  # fmt: skip


def _log_augmentation(options: ConfigDict) -> None:
    enabled_settings = [
        f"{name}={options[name]} (off: {disabled_value})"
        for name, disabled_value in DISABLED_AUGMENTATION_VALUES.items()
        if options[name] != disabled_value
    ]
    if options.enabled and enabled_settings:
        logger.info("augmentation, each set by --config.augment.NAME: %s", ", ".join(enabled_settings))
    else:
        logger.info("augmentation: off")
