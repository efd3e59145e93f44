"""The YOLOv1 loss: equation 3 of Redmon et al. 2016. Details that the paper omits follow Darknet."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from yolo_jax.errors import UserError
from yolo_jax.ops.boxes import Objects, box_center, box_iou, box_size
from yolo_jax.ops.grid import Grid, compute_probabilities, decode_boxes, encode_boxes, split_predictions
from yolo_jax.ops.loss_variants import ElementwiseLosses, LossRule, apply_loss_variants
from yolo_jax.ops.sharding import with_auto_axes
from yolo_jax.ops.targets import grid_targets, validate_objects

PAPER_LOSS_RULE = LossRule()


class Loss(NamedTuple):
    """The five unweighted loss terms of each image, and their weighted sum. The field names are keys of log.jsonl."""

    centre: Float[Array, "*batch"]
    size: Float[Array, "*batch"]
    object: Float[Array, "*batch"]
    no_object: Float[Array, "*batch"]
    classes: Float[Array, "*batch"]
    total: Float[Array, "*batch"]


def yolo_loss(
    output: Float[ArrayLike, "*batch S S depth"], objects: Objects, grid: Grid, rule: LossRule = PAPER_LOSS_RULE
) -> Loss:
    """Computes the YOLOv1 loss of each image, in float32.

    Args:
      output: the network's output, [..., S, S, 5B + C].
      objects: the ground truth, with boxes [..., N, 4] as xyxy in 0..1.
      grid: the layout of `output`.
      rule: the weights and variants of the terms. The default is the paper's loss.

    Returns:
      The five unweighted terms and their weighted sum `total`, each of shape [...].

    Raises:
      UserError: if the shapes of `output`, `objects` and `grid` are inconsistent, or, outside `jit`, if a box is in
        pixels or a label is out of range.
    """
    validate_objects(objects, grid)
    grid.validate_output_shape(jnp.shape(output))
    if objects.valid.shape[:-1] != jnp.shape(output)[:-3]:
        raise UserError(
            f"objects.boxes has shape {objects.boxes.shape} and output has shape {jnp.shape(output)}; "
            "their batch dimensions must be equal."
        )
    return _compute_yolo_loss(output, objects, grid, rule)


@jax.jit
@with_auto_axes("output", "objects", example_rank=3)
def _compute_yolo_loss(
    output: Float[ArrayLike, "*batch S S depth"], objects: Objects, grid: Grid, rule: LossRule
) -> Loss:
    predictions = split_predictions(output, grid)
    targets = grid_targets(objects, grid, rule.radius, rule.core)

    # No gradient flows through the IoU, which selects the responsible predictor and is its confidence target.
    boxes = jax.lax.stop_gradient(decode_boxes(predictions, grid))
    iou = box_iou(boxes, targets.boxes[..., None, :])
    is_responsible = targets.occupied[..., None] & _select_best_predictor(boxes, targets.boxes[..., None, :], iou)
    target_confidence = jnp.where(is_responsible, iou, 0)

    box_error = (predictions.box - encode_boxes(targets.boxes, grid)[..., None, :]) ** 2  # x, y, sqrt w, sqrt h
    confidence, class_probabilities = compute_probabilities(predictions, grid)
    losses = ElementwiseLosses(
        center=box_error[..., :2].sum(-1),
        size=box_error[..., 2:].sum(-1),
        confidence=(confidence - target_confidence) ** 2,
        classes=((class_probabilities - jax.nn.one_hot(targets.labels, grid.classes)) ** 2).sum(-1),
    )
    losses = apply_loss_variants(losses, predictions, targets, target_confidence, grid, rule)  # Default: identity.

    center = _masked_sum(losses.center, is_responsible)
    size = _masked_sum(losses.size, is_responsible)
    object_ = _masked_sum(losses.confidence, is_responsible)
    no_object = _masked_sum(losses.confidence, ~is_responsible)  # Includes an occupied cell's other predictors.
    classes = _masked_sum(losses.classes[..., None], targets.occupied[..., None])

    total = rule.centre * center + rule.size * size  # Both weights are lambda_coord = 5.
    total += rule.object * object_ + rule.no_object * no_object + rule.classes * classes  # lambda_noobj = 0.5.
    return Loss(center, size, object_, no_object, classes, total)


def _select_best_predictor(
    boxes: Float[Array, "*cell B 4"], target: Float[Array, "*cell 1 4"], iou: Float[Array, "*cell B"]
) -> Bool[Array, "*cell B"]:
    """Returns a one-hot mask of the highest IoU, or of the nearest box if all IoUs are 0. Ties go to the first."""
    distance = ((box_center(boxes) - box_center(target)) ** 2 + (box_size(boxes) - box_size(target)) ** 2).sum(-1)
    match_score = jnp.where((iou > 0).any(-1, keepdims=True), iou, -distance)
    return jax.nn.one_hot(match_score.argmax(-1), iou.shape[-1], dtype=bool)


def _masked_sum(losses: Float[Array, "*batch S S B"], mask: Bool[Array, "*batch S S B"]) -> Float[Array, "*batch"]:
    return jnp.where(mask, losses, 0).sum((-3, -2, -1))
