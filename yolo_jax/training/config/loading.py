"""Loads a config file, applies overrides, and records which options the user set.

In this package, the "recipe" is the config as its file defines it, before any override.
"""

import json
import os
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from yolo_jax.errors import UserError
from yolo_jax.runtime.paths import parse_path
from yolo_jax.training.config.migrate import DERIVED_KEY, migrate_config
from yolo_jax.training.config.schema import (
    OPTIONS,
    flatten_config,
    format_unknown_option,
    parse_option,
    unflatten_config,
)

LENGTH_OPTIONS = {"steps", "epochs", "minutes"}


class TrackedConfig(ConfigDict):
    """A `ConfigDict` that records every assignment to an existing key, even of an equal value.

    Attributes:
      recipe_values: for each key of this section that was assigned, its value before the first assignment.
      prefix: the section's dotted name with a trailing dot, or "" for the root.
    """

    recipe_values: dict[str, Any]
    prefix: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # ConfigDict.__setattr__ would make options of these.
        self.__dict__.update(recipe_values={}, prefix="")
        super().__init__(*args, **kwargs)

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self:
            if self.is_locked:
                raise KeyError(format_unknown_option(f"{self.prefix}{key}"))
            super().__setitem__(key, value)
        elif isinstance(self[key], ConfigDict) and isinstance(value, ConfigDict | Mapping):
            self[key].update(value)
        else:
            self.recipe_values.setdefault(key, self[key])
            super().__setitem__(key, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Keeps the record in `copy.deepcopy`."""
        super().__setstate__(state)
        self.__dict__.update(recipe_values=dict(state["recipe_values"]), prefix=state["prefix"])


def defaults() -> ConfigDict:
    """Returns every option at its default: the paper's hyperparameters, with batch norm and random initial weights.

    The result is locked, so setting an unknown option raises an error.
    """
    return create_config({name: option.default for name, option in OPTIONS.items()}, {})


def get_config(name: str | os.PathLike[str]) -> ConfigDict:
    """Loads a config for `train`.

    Args:
      name: a packaged config's name, such as "finetune"; a config file; or a run's config.json.

    Returns:
      A locked `ConfigDict`. Options that are assigned to it are overrides: `train` rejects any that has no effect.

    Raises:
      UserError: if the config does not exist or is invalid.
    """
    return load_config(os.fspath(name))


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a config as `get_config` does, and applies `overrides` such as {"grid.size": "14"}."""
    path = parse_path(name)
    if path.is_file():
        name = str(path.resolve())
    elif name in list_recipes():
        path = list_recipes()[name]
    else:
        raise UserError(f"--config={name} is neither a file nor one of: {', '.join(list_recipes())}.")

    config = _read_saved_config(path) if path.suffix == ".json" else _run_config_file(path)
    # If the file modifies `defaults()`, its assignments define the recipe. If it modifies the result of
    # `get_config(...)`, which has `recipe` set, its assignments count as the user's overrides.
    file_overrides = get_overrides(config) if config.get("recipe") else {}
    config = create_config(get_options(config) | {"recipe": name}, file_overrides)
    return apply_overrides(config, overrides or {})


def list_recipes() -> dict[str, Path]:
    """Returns the packaged configs by name. They are inside the package in a wheel, and beside it in a checkout."""
    package_directory = Path(__file__).parents[2]
    directory = package_directory / "configs"
    if not directory.is_dir():
        directory = package_directory.parent / "configs"
    return {path.stem: path for path in sorted(directory.glob("*.py"))}


def apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a validated copy of `config` with `overrides` applied and recorded.

    Args:
      config: is not modified. Options that it lacks get their defaults.
      overrides: values or command-line text, by dotted name.

    Raises:
      UserError: if an option is unknown or invalid, or `overrides` give more than one run length.
    """
    lengths = sorted(name for name in LENGTH_OPTIONS if str(overrides.get(name, 0)) != "0")
    if len(lengths) > 1:
        raise UserError(f"config.{lengths[0]} and config.{lengths[1]} both set the run's length. Give one of them.")

    options = {name: option.default for name, option in OPTIONS.items()} | get_options(config)
    recipe_values = {name: options.get(name) for name in overrides} | get_overrides(config)
    options |= overrides

    # `minutes` takes precedence over `steps`, and `steps` over `epochs`. Clear the recipe's higher-precedence options,
    # so that the length that the user set applies.
    overridden_lengths = (LENGTH_OPTIONS & overrides.keys()) or (LENGTH_OPTIONS & recipe_values.keys())
    if overridden_lengths and "minutes" not in overridden_lengths:
        options["minutes"] = 0
    if "epochs" in overridden_lengths and "steps" not in overridden_lengths:
        options["steps"] = 0
    return create_config({name: parse_option(name, value) for name, value in options.items()}, recipe_values)


def get_options(config: ConfigDict) -> dict[str, Any]:
    """Returns every option's value by its dotted name."""
    return dict(flatten_config(config.to_dict()))


def get_overrides(config: ConfigDict) -> dict[str, Any]:
    """Returns the dotted name of each option that the user set, with the value that the recipe had for it."""
    if not isinstance(config, TrackedConfig):
        return {}
    overrides = {config.prefix + key: value for key, value in config.recipe_values.items()}
    for section in config.values():
        overrides |= get_overrides(section)
    return overrides


def create_config(options: Mapping[str, Any], recipe_values: Mapping[str, Any]) -> ConfigDict:
    """Returns a locked config, for which `get_options` gives `options` and `get_overrides` gives `recipe_values`."""

    def create_section(values: Mapping[str, Any], prefix: str) -> TrackedConfig:
        section = TrackedConfig(type_safe=False)
        section.__dict__["prefix"] = prefix
        for key, value in values.items():
            section[key] = create_section(value, f"{prefix}{key}.") if isinstance(value, dict) else value
            if prefix + key in recipe_values:
                section.recipe_values[key] = recipe_values[prefix + key]
        return section

    return create_section(unflatten_config(options), "").lock()


def _run_config_file(path: Path) -> ConfigDict:
    try:
        config = runpy.run_path(str(path))["get_config"]()
    except (AttributeError, KeyError, SyntaxError) as error:
        raise UserError(f"{path} must define get_config() and set only known options: {error}") from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config() in {path} must return a ConfigDict, such as the one from defaults().")
    return config


def _read_saved_config(path: Path) -> ConfigDict:
    try:
        saved_config = migrate_config(json.loads(path.read_bytes()))
        del saved_config[DERIVED_KEY]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is not the config.json of a run.") from error
    return ConfigDict(saved_config)
