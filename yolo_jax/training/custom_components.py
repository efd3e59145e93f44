"""The components of training that a caller of `train` can replace, and how they take precedence over the config."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import optax
from jaxtyping import Array
from ml_collections import ConfigDict

from yolo_jax.errors import UserError
from yolo_jax.ops.boxes import Objects
from yolo_jax.ops.grid import Grid
from yolo_jax.training.config.loading import create_config, get_options, get_overrides
from yolo_jax.training.config.schema import AUTO, OPTIONS
from yolo_jax.training.initialization import RANDOM_INITIALIZATIONS
from yolo_jax.weights.loading import BUNDLED_MODELS
from yolo_jax.weights.model_file import CUSTOM_TRUNK

logger = logging.getLogger(__name__)

LossFunction = Callable[[Array, Objects, Grid], Mapping[str, Any]]
Callback = Callable[[int, dict[str, float]], object]
BUILTIN_TRUNK_STARTS = ("", "hub", "shipped", *BUNDLED_MODELS)


@dataclasses.dataclass(frozen=True)
class CustomComponents:
    """The keyword arguments of `train`, which documents them."""

    trunk: nn.Module | None = None
    loss_fn: LossFunction | None = None
    optimizer: optax.GradientTransformation | None = None
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        if self.trunk is not None and not isinstance(self.trunk, nn.Module):
            raise UserError(f"trunk must be an instance of a Linen module, but is {self.trunk!r}.")
        if self.loss_fn is not None and not callable(self.loss_fn):
            raise UserError(f"loss_fn must be a function of (output, objects, grid), but is {self.loss_fn!r}.")
        if self.optimizer is not None and not isinstance(self.optimizer, optax.GradientTransformation):
            raise UserError(
                f"optimizer must be an optax transformation, such as optax.sgd(0.1), not {self.optimizer!r}."
            )
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise UserError(f"callbacks must be a list of functions of (step, metrics), but is {self.callbacks!r}.")

    def describe(self) -> dict[str, bool]:
        """Returns which of the components that affect the weights are replaced. It is stored in config.json."""
        return {name: getattr(self, name) is not None for name in ("trunk", "loss_fn", "optimizer")}

    def validate_same_components(self, previous_components: Mapping[str, bool], workdir: str) -> None:
        """Raises `UserError` unless `previous_components`, of the run in `workdir`, equals `self.describe()`."""
        for name, is_replaced in self.describe().items():
            if is_replaced != previous_components.get(name, False):
                preposition = "without" if is_replaced else "with"
                raise UserError(
                    f"The run in {workdir} was started {preposition} the {name}= argument of yolo_jax.train. "
                    f"Resume it {preposition} that argument, or choose another workdir."
                )

    def list_replaced_options(self) -> list[str]:
        """Returns the options that have no effect because a component is replaced."""
        prefixes: tuple[str, ...] = ()
        if self.trunk is not None:
            prefixes += ("network.trunk_width",)
        if self.loss_fn is not None:
            prefixes += ("loss.", "neighbours.")
        if self.optimizer is not None:
            prefixes += ("optimizer.",)
        return [name for name in OPTIONS if name.startswith(prefixes) and name != "optimizer.average"]

    def apply_to_config(self, config: ConfigDict) -> ConfigDict:
        """Returns `config` without the settings that a replaced component supersedes.

        Raises:
          UserError: if the config's task cannot use a component, or the config needs a trunk that was not given.
        """
        if config.task != "detect" and (self.trunk is not None or self.loss_fn is not None):
            raise UserError(f"trunk= and loss_fn= apply only to config.task=detect, but it is {config.task}.")
        if self.trunk is None and config.network.trunk == CUSTOM_TRUNK:
            raise UserError(f"config.network.trunk={CUSTOM_TRUNK} needs the module: call yolo_jax.train(..., trunk=).")

        options, overrides = get_options(config), get_overrides(config)
        new_values = {} if self.trunk is None else _get_custom_trunk_options(config)
        changes = [f"{name}={value}" for name, value in new_values.items() if options[name] not in (value, AUTO)]
        if changes:
            logger.info("trunk=%s sets %s", type(self.trunk).__name__, ", ".join(changes))
        superseded_options = {*new_values, *self.list_replaced_options()}
        remaining_overrides = {name: value for name, value in overrides.items() if name not in superseded_options}
        return create_config(options | new_values, remaining_overrides)


def _get_custom_trunk_options(config: ConfigDict) -> dict[str, Any]:
    """Returns replacements for the options that assume the recipe's own trunk and its pretrained weights."""
    if config.network.trunk == CUSTOM_TRUNK:  # The config.json of such a run.
        return {}
    start = "random" if config.start in BUILTIN_TRUNK_STARTS else config.start
    values = {"network.trunk": CUSTOM_TRUNK, "start": start, "cached_views": 0}
    recipe_replacements = {"freeze": 0} | ({"optimizer.trunk_rate": 1.0} if start in RANDOM_INITIALIZATIONS else {})
    overrides = get_overrides(config)
    return values | {name: value for name, value in recipe_replacements.items() if name not in overrides}
