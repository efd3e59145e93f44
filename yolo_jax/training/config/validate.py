"""Checks that involve several options. `resolve_config` runs them; schema.py checks each option alone."""

from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from yolo_jax import limits
from yolo_jax.errors import UserError, validate_choice
from yolo_jax.models import tying
from yolo_jax.models.architectures import HEADS
from yolo_jax.models.layers import Dropout
from yolo_jax.training.config.loading import get_options
from yolo_jax.training.config.schema import ALL, OPTIONS
from yolo_jax.training.initialization import START_KEYWORDS, Initializer

INITIAL_STAGES = ("imitate", "crops")  # The final stage, "whole", takes the remaining steps.
DETECTION_OPTIONS = (
    "use_difficult", "network.head", "network.head_width", "network.dropout", "grid", "start_classes", "new_head",
    "canvas_size", "distil.imitate", "distil.extents", "freeze", "cached_views", "stages", "augment.min_visible",
    "interpolation", "loss", "neighbours", "report", "tile_size",
)  # fmt: skip


def has_stage(config: ConfigDict, name: str) -> bool:
    """Returns whether the run has the initial stage `name`."""
    return bool(config.stages[name].share or config.stages[name].steps)


def validate_inherited_options(overrides: Mapping[str, Any], inherited_options: Mapping[str, Any], start: str) -> None:
    """Raises `UserError` if the user asked for other layers than those of the model in `config.start`."""
    for name, value in inherited_options.items():
        if overrides.get(name, value) != value:
            remedy = "--config.start=hub or --config.start=random" if "trunk" in name else "--config.new_head=true"
            raise UserError(
                f"config.{name} is {overrides[name]}, but the model in config.start={start} has {name}={value}. "
                f"Remove that option, or add {remedy}."
            )


def validate_detection_config(config: ConfigDict, initializer: Initializer) -> None:
    """Raises `UserError` if resolved options contradict each other."""
    validate_choice("config.network.head", config.network.head, HEADS)
    limits.validate_limit(limits.MAX_INPUT_SIZE, config.canvas_size, "config.canvas_size")
    _validate_freezing(config, initializer.trunk_info.stage_count)
    if config.interpolation < 1 and initializer.initial_detector is None:
        raise UserError(
            f"config.interpolation={config.interpolation} needs the head of a trained detector, which "
            f"config.start={config.start} with config.new_head={str(config.new_head).lower()} does not provide."
        )
    if config.start == "hub" and config.network.trunk_width != 1:
        raise UserError("config.start=hub needs config.network.trunk_width=1. Set that, or --config.start=random.")

    if config.start == "imitate" and not config.distil.imitate:
        raise UserError(
            "config.distil.imitate=false contradicts config.start=imitate, which always uses feature distillation. "
            "To train without it, pass --config.start=random."
        )
    if has_stage(config, "imitate") and config.start != "imitate":
        raise UserError("The imitate stage needs --config.start=imitate.")
    is_tied = initializer.get_head_kind(config.network.head) == tying.TIED_HEAD
    if has_stage(config, "crops") and (not is_tied or config.cached_views):
        raise UserError(f"The crops stage needs --config.network.head={tying.TIED_HEAD} and --config.cached_views=0.")
    if sum(config.stages[name].share for name in INITIAL_STAGES) >= 1:
        raise UserError("config.stages.imitate.share and config.stages.crops.share must sum to less than 1.")
    cell_size = initializer.trunk_info.tied_cell_size
    for name in INITIAL_STAGES:
        input_size = config.stages[name].input_size
        if has_stage(config, name) and input_size % cell_size:
            raise UserError(
                f"config.stages.{name}.input_size is {input_size}; it must be a multiple of {cell_size}, the cell size."
            )


def _validate_freezing(config: ConfigDict, stage_count: int) -> None:
    for name in ("freeze", "stages.crops.freeze", "stages.whole.freeze"):
        if config[name] != ALL and config[name] > stage_count:
            raise UserError(f"config.{name} is {config[name]}, but the trunk's stage count is {stage_count}.")
    is_trunk_frozen = config.freeze in (ALL, stage_count)
    if config.cached_views and not is_trunk_frozen:
        raise UserError("config.cached_views needs a frozen trunk. Add --config.freeze=all.")
    if config.start == "imitate" and config.freeze:
        raise UserError(
            f"config.freeze={config.freeze} would freeze random weights, because config.start=imitate. "
            "Pass a pretrained trunk as --config.start."
        )
    if config.distil.imitate and is_trunk_frozen:
        raise UserError("config.distil.imitate needs a trainable trunk. Set it to false, or lower --config.freeze.")


def validate_stage_steps(config: ConfigDict) -> None:
    """Raises `UserError` if the initial stages leave no step for the final one."""
    initial_steps = sum(config.stages[name].steps for name in INITIAL_STAGES)
    if initial_steps >= config.steps:
        raise UserError(
            f"The imitate and crops stages take {initial_steps} steps, which leaves none of the run's {config.steps} "
            "for the final stage. Shorten them."
        )


def validate_overrides(overrides: Mapping[str, Any], config: ConfigDict, initializer: Initializer) -> None:
    """Raises `UserError` if the user set an option that the resolved `config` does not use."""
    unused_options = find_unused_options(config, initializer)
    errors = [
        f"config.{name} would have no effect: {unused_options[name]}." for name in overrides if name in unused_options
    ]
    if errors:
        raise UserError(*errors, f"Remove {'that option' if len(errors) == 1 else 'those options'}.")


def find_unused_options(config: ConfigDict, initializer: Initializer) -> dict[str, str]:
    """Returns each option of a resolved config that has no effect, with the reason.

    An option that is 0, false or empty is never listed, since such a value disables its feature.
    """
    enabled_options = [name for name, value in get_options(config).items() if value]
    unused_options: dict[str, str] = {}
    for reason, prefixes in _list_unused_prefixes(config, initializer):
        dotted_prefixes = tuple(f"{prefix}." for prefix in prefixes)
        unused_options |= {name: reason for name in enabled_options if f"{name}.".startswith(dotted_prefixes)}
    return unused_options


def _list_unused_prefixes(config: ConfigDict, initializer: Initializer) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields reasons, each with the options or sections that it makes unused."""
    if not config.augment.enabled:
        yield "augment.enabled is false", tuple(name for name in OPTIONS if name.startswith("augment."))
    if config.task == "distil" or not config.eval_split:
        yield "the run has no evaluation", ("eval_split", "evaluations")
    if config.task != "detect":
        yield "it applies only to task=detect", DETECTION_OPTIONS
        if config.task == "classify":
            yield "classification uses no teacher, mosaic or mixup", ("distil", "augment.mosaic", "augment.blend")
        return
    if not config.distil.imitate:
        yield "distil.imitate is false", ("distil",)
    if config.cached_views:
        yield "the trunk's features are cached", ("canvas_size",)
    if config.start in START_KEYWORDS:
        yield "config.start is not a Darknet file", ("start_classes",)
    if not initializer.has_head:
        yield "config.start has no head", ("new_head",)
    for name in INITIAL_STAGES:
        if not has_stage(config, name):
            yield f"the run has no {name} stage", (f"stages.{name}",)
    if config.freeze in (ALL, initializer.trunk_info.stage_count):
        yield "the trunk is frozen", ("optimizer.trunk_rate", "stages.crops.freeze", "stages.whole.freeze")
    if not any(isinstance(layer, Dropout) for layer in HEADS[config.network.head]):
        yield f"the {config.network.head} head has no dropout", ("network.dropout",)
    if not config.loss.radius:
        yield "loss.radius is 0", ("loss.core", "loss.balance")
    if not config.neighbours.weight:
        yield "neighbours.weight is 0", ("neighbours",)
