"""Builds a run's network and initial weights from `config.start`."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
from ml_collections import ConfigDict

from yolo_jax.data.classes import parse_class_names_option
from yolo_jax.detector import Detector, get_builtin_trunk
from yolo_jax.errors import UserError
from yolo_jax.models import tying
from yolo_jax.models.near_identity import initialize_near_identity
from yolo_jax.models.network import Head, Network, Trunk, Variables, initialize_variables
from yolo_jax.models.trunks import TRUNKS
from yolo_jax.ops.class_names import match_class_names
from yolo_jax.ops.grid import Grid
from yolo_jax.ops.preprocessing import Preprocessing
from yolo_jax.ops.split_membership import SplitMembership
from yolo_jax.runtime import bucket
from yolo_jax.runtime.paths import parse_path
from yolo_jax.training.config.migrate import get_network_options
from yolo_jax.training.config.schema import AUTO, OPTIONS
from yolo_jax.training.run.directory import RunDirectory
from yolo_jax.training.trunk_info import TrunkInfo
from yolo_jax.weights import model_file
from yolo_jax.weights.hub import load_hub_trunk
from yolo_jax.weights.loading import (
    BUNDLED_MODELS,
    DEFAULT_MODEL,
    is_safetensors,
    load_model,
    resolve_model_path,
)
from yolo_jax.weights.model_file import Model
from yolo_jax.weights.run_directory import MODEL_FILENAME
from yolo_jax.weights.tied_heads import tie_head
from yolo_jax.weights.transfer import count_background_classes, replace_trunk_kind, transfer_weights

logger = logging.getLogger(__name__)

# The values of `config.start` that load no weights. "imitate" is near-identity initialization with distillation.
RANDOM_INITIALIZATIONS = ("random", "imitate")
START_KEYWORDS = (*RANDOM_INITIALIZATIONS, "hub", "shipped")  # Any other value names a bundled detector or a path.


def create_trunk(config: ConfigDict) -> Trunk:
    """Returns the built-in trunk that `config.network` describes."""
    return Trunk(config.network.trunk, config.network.batch_norm, config.network.trunk_width)


@dataclasses.dataclass(frozen=True)
class Initializer:
    """Builds the detector that a run starts with: its architecture, and its variables at step 0.

    The initial model is the one that `config.start` names. Its layers and preprocessing take precedence over
    `config.network`. The grid, the input size and the dropout rate always come from the config.

    Attributes:
      config: the config before its "auto" values are resolved. Methods that need the resolved config take it as a
        parameter.
      model: the detector or trunk to start from, or None for random weights.
      custom_trunk: a module that replaces `config.network.trunk`.
    """

    config: ConfigDict
    model: Model | None = None
    custom_trunk: nn.Module | None = None

    @functools.cached_property
    def trunk_info(self) -> TrunkInfo:
        if self.custom_trunk is None:
            return TrunkInfo(create_trunk(self.config) if self.model is None else get_builtin_trunk(self.model))
        input_size = self.config.input_size
        return TrunkInfo(self.custom_trunk, OPTIONS["input_size"].default if input_size == AUTO else input_size)

    @property
    def has_head(self) -> bool:
        return isinstance(self.model, Detector)

    @property
    def initial_detector(self) -> Detector | None:
        """The initial model, if the run inherits its head."""
        return self.model if isinstance(self.model, Detector) and not self.config.new_head else None

    @property
    def head_width(self) -> float:
        return (
            self.initial_detector.network.head.width if self.initial_detector else float(self.config.network.head_width)
        )

    def get_detector_of_shared_classes(self, class_names: Sequence[str]) -> Detector | None:
        """Returns `initial_detector` if it has any of `class_names`."""
        detector = self.initial_detector
        labels = match_class_names(class_names, detector.class_names) if detector else []
        return detector if any(label is not None for label in labels) else None

    def get_head_kind(self, configured_kind: str) -> str:
        """Returns the inherited head's kind, or `configured_kind` if no head is inherited.

        If the inherited kind is "dense_tied" and `configured_kind` is "dense", returns "dense".
        """
        if self.initial_detector is None:
            return configured_kind
        inherited_kind = self.initial_detector.network.head.kind
        unties_head = inherited_kind == tying.TIED_HEAD and configured_kind == tying.DENSE_HEAD
        return configured_kind if unties_head else inherited_kind

    def get_inherited_options(self, config: ConfigDict) -> dict[str, Any]:
        """Returns the `network.*` options that the initial model determines."""
        if self.model is None or config.start in (*RANDOM_INITIALIZATIONS, "hub"):
            return {}
        description = model_file.describe_model(self.model)
        if self.initial_detector is None:
            return get_network_options(description | {"head": None})
        return get_network_options(description) | {"network.head": self.get_head_kind(config.network.head)}

    def create_detector_template(self, config: ConfigDict, class_names: tuple[str, ...]) -> Detector:
        """Returns the detector that a resolved `config` trains, without variables."""
        grid = Grid(classes=len(class_names), **config.grid)
        batch_norm = (
            self.initial_detector.network.head.batch_norm if self.initial_detector else config.network.batch_norm
        )
        head = Head(self.get_head_kind(config.network.head), batch_norm, self.head_width, config.network.dropout, grid)
        if self.initial_detector and grid.activation == "logistic":
            head = head.copy(
                background_classes=count_background_classes(self.initial_detector, class_names), parent=None
            )
        self.trunk_info.get_feature_shape(config.input_size)  # Validates the trunk and the input size.
        preprocessing = self.model.preprocessing if self.model else Preprocessing()
        return Detector({}, Network(self.trunk_info.module, head), config.input_size, class_names, preprocessing)

    def initialize_variables(self, template: Detector) -> Variables:
        """Returns random variables for `template`, with every compatible layer of the initial model copied in."""
        variables = initialize_variables(template.network, jax.random.key(self.config.seed), template.input_size)
        if self.model is None:
            logger.info("start: random weights")
            is_near_identity = self.config.start == "imitate" and self.custom_trunk is None
            return initialize_near_identity(variables) if is_near_identity else variables
        detector, summary = transfer_weights(self.model, dataclasses.replace(template, variables=variables))
        logger.info("start: %s: %s", self.config.start, summary)
        return detector.variables


def load_initial_model(config: ConfigDict, custom_trunk: nn.Module | None = None) -> Model | None:
    """Loads the model that `config.start` names.

    Args:
      config: the requested config.
      custom_trunk: the trunk module of that model, if it is not built in.

    Returns:
      A detector or a trunk, or None for random weights. A "dense" head whose weights are identical across cells is
      converted to "dense_tied".

    Raises:
      UserError: if `config.start` names nothing that can be loaded.
    """
    if config.start in RANDOM_INITIALIZATIONS:
        return None
    if not config.start:
        raise UserError(
            "config.start is empty: this config needs a pretrained trunk. Pass Darknet's ImageNet trunk as "
            "--config.start=extraction.conv.weights, or a run of `yolo-jax pretrain`. --config=voc needs neither."
        )
    if config.start == "hub":
        return load_hub_trunk(config.network.trunk)

    path = _get_initial_model_path(config.start)
    if is_safetensors(path) and not model_file.is_model_file(path):
        return load_hub_trunk(config.network.trunk, path)
    model = load_model(path, parse_class_names_option(config.start_classes), trunk=custom_trunk, untie=False)
    if not isinstance(model, Detector):
        return model
    if custom_trunk is None and get_builtin_trunk(model).kind == TRUNKS[create_trunk(config).kind].extends:
        model = replace_trunk_kind(model, config.network.trunk)
    return tie_head(model)


def _get_initial_model_path(start: str) -> Path:
    if start == "shipped":
        return BUNDLED_MODELS[DEFAULT_MODEL]
    path = RunDirectory(start).fetch_model() if start.startswith(bucket.URL_PREFIX) else parse_path(start)
    if not path.exists() and start not in BUNDLED_MODELS:
        names = ", ".join([*START_KEYWORDS, *BUNDLED_MODELS])
        raise UserError(f"config.start is {start!r}, which is neither an existing path nor one of: {names}.")
    return resolve_model_path(path)


def get_initial_model_split_membership(start: str, model: Model | None) -> SplitMembership | None:
    """Returns the images that the initial model was trained and evaluated on, if that is recorded."""
    if isinstance(model, Detector) and model.split_membership:
        return model.split_membership
    if start in START_KEYWORDS:
        return None
    return RunDirectory(start.removesuffix(MODEL_FILENAME) or ".").read_split_membership()
