"""Training configs: `schema` declares the options, `loading` reads them, and `resolve` replaces every "auto"."""

from yolo_jax.training.config.loading import (
    apply_overrides,
    defaults,
    get_config,
    get_overrides,
    list_recipes,
    load_config,
)
from yolo_jax.training.config.migrate import DERIVED_KEY, migrate_config
from yolo_jax.training.config.schema import AUTO, flatten_config

__all__ = [
    "AUTO", "DERIVED_KEY", "apply_overrides", "defaults", "flatten_config", "get_config", "get_overrides",
    "list_recipes", "load_config", "migrate_config",
]  # fmt: skip
