"""Variants of the paper's loss: other term weights, and replacements for its squared errors."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.errors import UserError, validate_choice
from yolo_jax.ops.boxes import box_center, box_iou, box_size
from yolo_jax.ops.grid import Grid, RawPredictions, decode_boxes
from yolo_jax.ops.targets import Targets

BOX_ERRORS = ("squared", "squared_no_root", "diou")
SCORE_ERRORS = ("squared", "cross_entropy")


class ElementwiseLosses(NamedTuple):
    """The losses of each predictor, and for `classes` of each cell, before masking and summation."""

    center: Float[Array, "*batch S S B"]
    size: Float[Array, "*batch S S B"]
    confidence: Float[Array, "*batch S S B"]
    classes: Float[Array, "*batch S S"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LossRule:
    """The weights and variants of the five terms of `yolo_loss`. The defaults are the paper's.

    The field names are the `loss.*` config options.

    Attributes:
      centre, size: the weights of the box center and box size terms (the paper's lambda_coord).
      object, classes: the weights of the responsible predictor's confidence term and of the class term.
      no_object: the weight of the other predictors' confidence term (the paper's lambda_noobj).
      box_error: "squared" is the paper's. "squared_no_root" compares widths and heights and not their square roots,
        for ablation. "diou" (Zheng et al. 2020) reports its normalized center distance as `centre` and 1 - IoU as
        `size`.
      score_error: "squared", or "cross_entropy" for confidences and classes, which requires a logistic grid.
      radius, core: center sampling. An object is also assigned to the cells within `radius` cells of its center that
        lie inside its box scaled by `core`.
      balance: divides an object's box and class losses by (number of cells assigned to it) ** `balance`. At 1, large
        and small objects have equal weight. It has no effect if `radius` is 0.

    Raises:
      UserError: if `box_error` or `score_error` is unknown.
    """

    centre: float = 5.0
    size: float = 5.0
    object: float = 1.0
    no_object: float = 0.5
    classes: float = 1.0
    box_error: str = "squared"
    score_error: str = "squared"
    radius: float = 0.0
    core: float = 0.8
    balance: float = 0.0

    def __post_init__(self) -> None:
        validate_choice("loss.box_error", self.box_error, BOX_ERRORS)
        validate_choice("loss.score_error", self.score_error, SCORE_ERRORS)

    def validate_grid(self, grid: Grid) -> None:
        """Raises `UserError` if `box_error` or `score_error` is not defined for the outputs of `grid`."""
        if self.box_error == "squared_no_root" and grid.encoding != "root":
            raise UserError("loss.box_error='squared_no_root' requires grid.encoding='root'.")
        if self.score_error == "cross_entropy" and grid.activation != "logistic":
            raise UserError("loss.score_error='cross_entropy' requires grid.activation='logistic'.")


def apply_loss_variants(
    losses: ElementwiseLosses,
    predictions: RawPredictions,
    targets: Targets,
    target_confidence: Float[Array, "*batch S S B"],
    grid: Grid,
    rule: LossRule,
) -> ElementwiseLosses:
    """Returns the paper's squared `losses` with the replacements and the per-object weights that `rule` selects."""
    rule.validate_grid(grid)
    if rule.box_error == "squared_no_root":
        size_error = box_size(decode_boxes(predictions, grid)) - box_size(targets.boxes[..., None, :])
        losses = losses._replace(size=(size_error**2).sum(-1))
    elif rule.box_error == "diou":
        center, size = _compute_diou_losses(decode_boxes(predictions, grid), targets.boxes[..., None, :])
        losses = losses._replace(center=center, size=size)
    if rule.score_error == "cross_entropy":
        one_hot_labels = jax.nn.one_hot(targets.labels, grid.classes)
        confidence, classes = _compute_cross_entropy_losses(predictions, target_confidence, one_hot_labels)
        losses = losses._replace(confidence=confidence, classes=classes)
    weight = jnp.maximum(targets.cells, 1)[..., None] ** -float(rule.balance)
    return losses._replace(
        center=weight * losses.center, size=weight * losses.size, classes=weight[..., 0] * losses.classes
    )


def _compute_diou_losses(
    boxes: Float[Array, "*batch B 4"], target: Float[Array, "*batch 1 4"]
) -> tuple[Float[Array, "*batch B"], Float[Array, "*batch B"]]:
    """Returns the squared center distance over the squared diagonal of the enclosing box, and 1 - IoU."""
    enclosing_size = jnp.maximum(boxes[..., 2:], target[..., 2:]) - jnp.minimum(boxes[..., :2], target[..., :2])
    squared_distance = ((box_center(boxes) - box_center(target)) ** 2).sum(-1)
    return squared_distance / ((enclosing_size**2).sum(-1) + 1e-9), 1 - box_iou(boxes, target)


def _compute_cross_entropy_losses(
    predictions: RawPredictions,
    target_confidence: Float[Array, "*batch S S B"],
    one_hot_labels: Float[Array, "*batch S S C"],
) -> tuple[Float[Array, "*batch S S B"], Float[Array, "*batch S S"]]:
    """Returns the sigmoid cross-entropy of the confidences and the softmax cross-entropy of the classes."""
    confidence_loss = jax.nn.softplus(predictions.confidence) - predictions.confidence * target_confidence
    class_loss = -(one_hot_labels * jax.nn.log_softmax(predictions.classes)).sum(-1)
    return confidence_loss, class_loss
