"""Converts a config.json written by an earlier release to the current options, so that its run resumes unchanged."""

from collections.abc import Mapping
from typing import Any

from yolo_jax.training.config.schema import OPTIONS, flatten_config, unflatten_config

DERIVED_KEY = "derived"  # The section of config.json that holds computed values, not options.
CONFIG_VERSION = 2  # Stored as derived.config_version. Releases 0.1.0 and 0.2.0 stored none.


def migrate_config(saved_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the content of a config.json as this release would have written it for the same run.

    Args:
      saved_config: the parsed file. Options that it lacks get their defaults.

    Raises:
      KeyError: if it has no `DERIVED_KEY` section.
    """
    derived = saved_config[DERIVED_KEY]
    options = {name: option.default for name, option in OPTIONS.items()} | dict(flatten_config(saved_config))
    if "config_version" not in derived:
        if "minutes" not in saved_config and options["optimizer.name"] == "muon":
            options["optimizer.momentum"] = 0.95  # 0.1.0 ignored the option for Muon.
        if "head" in derived.get("model", {}):
            options |= get_network_options(derived["model"])  # 0.1.0 stored the requested layers, not those that ran.
        # 0.2.0 always distilled with start=imitate, and had constant weights in the neighbour loss.
        options["distil.imitate"] = options["start"] == "imitate" or options["distil.imitate"] is True
        options |= {"neighbours.centre": 6.0, "neighbours.size": 6.0, "neighbours.classes": 1.0}
        options.pop("distil.share", None)  # The length of start=distil's nested run, which has its own config.json.
    return unflatten_config(options)


def get_network_options(description: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `network.*` options that build the layers in a model file's description."""
    trunk, head = description["trunk"], description.get("head")
    options = {"network.trunk": trunk["kind"]}
    if "width" in trunk:  # A custom trunk has none.
        options["network.trunk_width"] = trunk["width"]
    if head:
        options["network.head"] = head["kind"]
        options["network.head_width"] = head["width"]
        options["network.batch_norm"] = head["batch_norm"]
    return options
