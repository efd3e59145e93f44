"""The loss on a detector's output: the paper's with an optional neighbor term, or a caller's `loss_fn`."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from ml_collections import ConfigDict

from yolo_jax.errors import UserError
from yolo_jax.ops.boxes import Objects
from yolo_jax.ops.grid import Grid
from yolo_jax.ops.loss import yolo_loss
from yolo_jax.ops.loss_variants import LossRule
from yolo_jax.training.custom_components import LossFunction
from yolo_jax.training.tasks.base import Metrics

# The loop and the step write these into the same log row as the loss terms.
RESERVED_METRIC_NAMES = {
    "step", "epoch", "finite", "learning_rate", "gradient_norm", "skipped", "images_per_second", "data_wait", "map",
    "val_loss", "imitation", "extents", "interpolation",
}  # fmt: skip


class DetectionLoss:
    """Maps a batch's raw output and objects to the mean of each loss term.

    Args:
      config: a resolved config.
      grid: the detector's grid on a full-size input.
      loss_fn: replaces `config.loss` and `config.neighbours`.

    Raises:
      UserError: if `config.loss` does not fit `grid`, or `loss_fn` does not return a valid dictionary.
    """

    def __init__(self, config: ConfigDict, grid: Grid, loss_fn: LossFunction | None = None) -> None:
        self._grid = grid
        self._loss_fn = loss_fn
        self._rule = LossRule(**config.loss)
        self._neighbor_options = config.neighbours
        if loss_fn is None:
            self._rule.validate_grid(grid)
        else:
            _validate_loss_fn(loss_fn, grid)

    def __call__(self, output: Float[Array, "N s s depth"], objects: Objects) -> Metrics:
        """`output` may be that of a crop, with fewer cells than the grid. `objects` are then relative to the crop."""
        grid, rule = dataclasses.replace(self._grid, size=output.shape[1]), self._rule
        crop_extent = grid.size / self._grid.size
        if crop_extent != 1 and grid.encoding == "root":
            # The network predicts sqrt(w) and sqrt(h) as fractions of the full input, even when it sees a crop.
            box_scales = [1, 1, crop_extent**-0.5, crop_extent**-0.5, 1]
            output = output * np.array([[[box_scales * grid.boxes + [1] * grid.classes]]], np.float32)
            # Undo that factor's effect on the squared size error, so that the term keeps its weight.
            exponent = {"squared": 1, "squared_no_root": 2}.get(rule.box_error, 0)
            rule = dataclasses.replace(rule, size=rule.size * crop_extent**exponent)

        if self._loss_fn is not None:
            return {name: jnp.mean(jnp.float32(value)) for name, value in self._loss_fn(output, objects, grid).items()}
        metrics = {name: term.mean() for name, term in yolo_loss(output, objects, grid, rule)._asdict().items()}
        metrics["loss"] = metrics.pop("total")
        if self._neighbor_options.weight:
            metrics["neighbours"] = yolo_loss(output, objects, grid, self._create_neighbor_rule()).total.mean()
            metrics["loss"] += self._neighbor_options.weight * metrics["neighbours"]
        return metrics

    def _create_neighbor_rule(self) -> LossRule:
        """The paper's loss trains the box and class only in the cell that contains an object's center. This rule
        trains them in the surrounding cells too, and leaves the confidences to the paper's loss."""
        options = self._neighbor_options
        return LossRule(
            centre=options.centre,
            size=options.size,
            object=0,
            no_object=0,
            classes=options.classes,
            box_error="diou",
            score_error=self._rule.score_error,
            radius=options.radius,
            core=1.0,
            balance=0.5,
        )


def _validate_loss_fn(loss_fn: LossFunction, grid: Grid) -> None:
    """Traces `loss_fn` once, so that a mistake is reported before the run directory is written."""
    objects = Objects(np.zeros((2, 3, 4), np.float32), np.zeros((2, 3), np.int32), np.ones((2, 3), bool))
    output = np.zeros((2, *grid.shape), np.float32)
    terms = jax.eval_shape(lambda output, objects: loss_fn(output, objects, grid), output, objects)
    is_flat_mapping = isinstance(terms, Mapping) and all(hasattr(term, "shape") for term in terms.values())
    if not is_flat_mapping or "loss" not in terms or not all(isinstance(name, str) for name in terms):
        raise UserError(f'loss_fn must return a dict of arrays, such as {{"loss": total}}, but returned {terms}.')
    reserved_names = sorted(RESERVED_METRIC_NAMES & terms.keys())
    if reserved_names:
        raise UserError(f"loss_fn returns {reserved_names}, which the log already uses. Rename those entries.")
