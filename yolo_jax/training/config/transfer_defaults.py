"""Resolves the options that depend on what the initial model has already learned."""

import dataclasses
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from yolo_jax.data.samples import Split
from yolo_jax.data.statistics import count_objects_per_class
from yolo_jax.detector import Detector
from yolo_jax.models.architectures import CELLS_PER_FEATURE
from yolo_jax.ops.class_names import VOC_CLASSES, match_class_names, normalize_class_name
from yolo_jax.ops.grid import Grid
from yolo_jax.ops.loss_variants import LossRule
from yolo_jax.training.config.schema import AUTO
from yolo_jax.training.initialization import Initializer

OUTPUT_LAYOUT_FIELDS = ("boxes", "encoding", "activation")
DEFAULT_OUTPUT_LAYOUT = Grid(boxes=1, encoding="sides", activation="logistic")
LOSS_RULES_BY_ACTIVATION = {
    "linear": LossRule(),
    "logistic": LossRule(
        centre=36.0, size=36.0, no_object=1.0, classes=6.0, box_error="diou", score_error="cross_entropy", radius=1.5,
        core=1.2, balance=1.0,
    ),
}  # fmt: skip
# The number of training images with which the trained weights count as much as pretrained ones in their mean.
PRETRAINING_IMAGE_EQUIVALENT = 600


def infer_transfer_defaults(config: ConfigDict, train_split: Split, initializer: Initializer) -> dict[str, Any]:
    """Returns the output layout, a loss for it, and `interpolation`.

    An initial detector that has any of the data's classes determines the layout, so that its output layer is kept.
    """
    detector = initializer.get_detector_of_shared_classes(train_split.class_names)
    default_layout = detector.grid if detector else DEFAULT_OUTPUT_LAYOUT
    layout = {
        name: getattr(default_layout, name) if config.grid[name] == AUTO else config.grid[name]
        for name in OUTPUT_LAYOUT_FIELDS
    }
    loss_rule = LOSS_RULES_BY_ACTIVATION[layout["activation"]]
    values = {f"grid.{name}": value for name, value in layout.items()}
    values |= {f"loss.{name}": value for name, value in dataclasses.asdict(loss_rule).items()}
    if detector is None or not _keeps_all_layers(config, detector) or not _has_all_classes(detector, train_split):
        return values | {"interpolation": 1.0}
    is_new_scale = config.tile_size and not detector.tiling  # Objects that need tiles are unlike those it has learned.
    return values | {"interpolation": 1.0 if is_new_scale else _choose_interpolation(detector, train_split)}


def _keeps_all_layers(config: ConfigDict, detector: Detector) -> bool:
    required_values = {f"grid.{name}": getattr(detector.grid, name) for name in OUTPUT_LAYOUT_FIELDS}
    if detector.network.head.kind not in CELLS_PER_FEATURE:
        required_values |= {"grid.size": detector.grid.size, "input_size": detector.input_size}
    return all(config[name] in (AUTO, value) for name, value in required_values.items())


def _has_all_classes(detector: Detector, train_split: Split) -> bool:
    """A class without training objects is ignored, since training cannot add it."""
    initial_labels = match_class_names(train_split.class_names, detector.class_names)
    return all(initial_labels[label] is not None for label in np.flatnonzero(count_objects_per_class(train_split)))


def _choose_interpolation(detector: Detector, train_split: Split) -> float:
    """Weights the trained and the initial model by the images that each has learned from."""
    initial_image_count = PRETRAINING_IMAGE_EQUIVALENT
    # The bundled detectors do not record their images, and so neither do the models that start from them.
    has_voc_classes = any(normalize_class_name(name) in VOC_CLASSES for name in detector.class_names)
    membership = detector.split_membership
    if membership and not has_voc_classes:
        repeated_count = sum(membership.is_train(sample.checksum) for sample in train_split.samples)
        initial_image_count = int(np.clip(len(membership.train) - repeated_count, 0, initial_image_count))
    return round(len(train_split) / (len(train_split) + initial_image_count), 3)
