"""The layout of the network's S x S output grid, and its conversion to boxes and scores."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Integer

from yolo_jax import limits
from yolo_jax.errors import UserError, validate_choice
from yolo_jax.ops.boxes import box_center, box_size, center_size_to_xyxy
from yolo_jax.ops.sharding import with_auto_axes

SIDE_DISTANCE_SCALE = 3.0  # In the "sides" encoding, the distance in cells that an output of 0 represents.
MAX_LOG_DISTANCE = 8.0  # Keeps exp finite for any output.
SOFT_CLIP_START = 0.99  # `decode_bounded_scores` does not change scores up to this value.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Grid:
    """The layout of a network's output. Each cell holds B x (x, y, w, h, confidence), then C class values.

    The field names are stored in model files.

    Attributes:
      size: S, the number of cells along each side.
      boxes: B, the number of box predictors per cell.
      classes: C, the number of classes.
      encoding: the box parameterization. "root" is the paper's: the center's offset within the cell, and the square
        roots of the width and height as fractions of the image. "sides" uses the log distances, in cells, to the
        box's left, top, right and bottom, each measured from the cell's opposite edge (LTRB distances, as in FCOS).
      activation: "linear" uses confidences and class values unchanged, as the paper does. "logistic" applies a
        sigmoid to the confidences and a softmax to the class values.

    Raises:
      UserError: if a field is out of range.
    """

    size: int = 7
    boxes: int = 2
    classes: int = 20
    encoding: str = "root"
    activation: str = "linear"

    def __post_init__(self) -> None:
        field_limits = {"size": limits.MAX_GRID_SIZE, "boxes": limits.MAX_GRID_BOXES, "classes": limits.MAX_CLASSES}
        for name, limit in field_limits.items():
            value = getattr(self, name)
            if not isinstance(value, int | np.integer) or not 1 <= value <= limit:
                raise UserError(f"grid.{name} is {value!r}; it must be an integer from 1 to {limit:,}.")
        limits.validate_limit(limits.MAX_GRID_SCORES, self.size**2 * self.boxes * self.classes, "S x S x B x C")
        validate_choice("grid.encoding", self.encoding, ("root", "sides"))
        validate_choice("grid.activation", self.activation, ("linear", "logistic"))

    @property
    def depth(self) -> int:
        """The number of values per cell, 5B + C."""
        return 5 * self.boxes + self.classes

    @property
    def shape(self) -> tuple[int, int, int]:
        """The output shape for one image, (S, S, 5B + C)."""
        return self.size, self.size, self.depth

    def validate_output_shape(self, shape: tuple[int, ...]) -> None:
        """Raises `UserError` unless `shape` ends in (S, S, 5B + C)."""
        if shape[-3:] != self.shape:
            raise UserError(f"output has shape {shape}, which does not fit {self}: it must end in {self.shape}.")


class RawPredictions(NamedTuple):
    """The components of a network's output, before any activation."""

    box: Float[Array, "*batch S S B 4"]
    confidence: Float[Array, "*batch S S B"]
    classes: Float[Array, "*batch S S C"]


def split_predictions(output: Float[ArrayLike, "*batch S S depth"], grid: Grid) -> RawPredictions:
    """Splits `output` into box parameters, confidences and class values, in float32.

    Raises:
      UserError: if the shape of `output` does not end in `grid.shape`.
    """
    output = jnp.asarray(output, jnp.float32)
    grid.validate_output_shape(output.shape)
    predictors = output[..., : 5 * grid.boxes].reshape(*output.shape[:-1], grid.boxes, 5)
    return RawPredictions(predictors[..., :4], predictors[..., 4], output[..., 5 * grid.boxes :])


def get_cell_corners(grid: Grid) -> Float[np.ndarray, "S S 2"]:
    """Returns the top-left corner of each cell as (column, row)."""
    indices = np.arange(grid.size, dtype=np.float32)
    return np.stack(np.meshgrid(indices, indices), axis=-1)


def decode_boxes(predictions: RawPredictions, grid: Grid) -> Float[Array, "*batch S S B 4"]:
    """Returns each predictor's box as xyxy in 0..1, without clipping."""
    first_pair, second_pair = predictions.box[..., :2], predictions.box[..., 2:]
    corner = jnp.broadcast_to(get_cell_corners(grid)[:, :, None], first_pair.shape)
    if grid.encoding == "root":
        center_offset, sqrt_size = first_pair, second_pair
        return center_size_to_xyxy((corner + center_offset) / grid.size, sqrt_size**2)
    left_top_distance = SIDE_DISTANCE_SCALE * jnp.exp(jnp.minimum(first_pair, MAX_LOG_DISTANCE))
    right_bottom_distance = SIDE_DISTANCE_SCALE * jnp.exp(jnp.minimum(second_pair, MAX_LOG_DISTANCE))
    start, end = corner + 1 - left_top_distance, corner + right_bottom_distance
    return jnp.concatenate([jnp.minimum(start, end), jnp.maximum(start, end)], axis=-1) / grid.size


def encode_boxes(boxes: Float[Array, "*batch S S 4"], grid: Grid) -> Float[Array, "*batch S S 4"]:
    """Returns the regression targets for one xyxy box per cell. This is the inverse of `decode_boxes`."""
    corner = jnp.broadcast_to(get_cell_corners(grid), boxes[..., :2].shape)
    if grid.encoding == "root":
        return jnp.concatenate([box_center(boxes) * grid.size - corner, jnp.sqrt(box_size(boxes))], axis=-1)
    distances = jnp.concatenate([corner + 1 - boxes[..., :2] * grid.size, boxes[..., 2:] * grid.size - corner], axis=-1)
    return jnp.log(jnp.maximum(distances / SIDE_DISTANCE_SCALE, np.exp(-MAX_LOG_DISTANCE)))


def compute_probabilities(
    predictions: RawPredictions, grid: Grid
) -> tuple[Float[Array, "*batch S S B"], Float[Array, "*batch S S C"]]:
    """Returns Pr(object) x IoU for each predictor, and Pr(class | object) for each cell."""
    if grid.activation == "linear":
        return predictions.confidence, predictions.classes
    return jax.nn.sigmoid(predictions.confidence), jax.nn.softmax(predictions.classes)


def get_output_bias_prior(grid: Grid) -> Float[np.ndarray, " depth"]:
    """Returns the initial output bias of one cell: medium-sized boxes centered on it, with a confidence near 0."""
    box = 0.5 if grid.encoding == "root" else 0.0
    confidence = 0.0 if grid.activation == "linear" else -5.0
    return np.array([box, box, box, box, confidence] * grid.boxes + [0.0] * grid.classes, np.float32)


def get_shared_box_columns(grid: Grid) -> tuple[Integer[np.ndarray, " unique"], Integer[np.ndarray, " depth"]]:
    """Returns the column indices for a cell whose B predictors share one box and have separate confidences.

    Returns:
      The indices of the 4 + B + C unique columns among a cell's 5B + C, and the inverse indices, which expand the
      unique columns to 5B + C again.
    """
    columns = np.arange(grid.depth)
    is_box_column = (columns < 5 * grid.boxes) & (columns % 5 < 4)
    return np.unique(np.where(is_box_column, columns % 5, columns), return_inverse=True)


@jax.jit
@with_auto_axes("output", example_rank=3)
def decode(
    output: Float[ArrayLike, "*batch S S depth"], grid: Grid
) -> tuple[Float[Array, "*batch boxes 4"], Float[Array, "*batch boxes C"]]:
    """Converts a network's output to boxes and class-specific scores (equation 1 of the paper).

    The scores are Darknet's: with linear outputs they can be negative or above 1, and a negative confidence times a
    negative class value is positive. `predict` corrects both; see `decode_bounded_scores`.

    Args:
      output: the network's output, [..., S, S, 5B + C].
      grid: the layout of `output`.

    Returns:
      Boxes [..., S*S*B, 4] as xyxy in 0..1, without clipping, and scores [..., S*S*B, C].

    Raises:
      UserError: if the shape of `output` does not end in `grid.shape`.
    """
    return _decode_predictions(split_predictions(output, grid), grid)


@jax.jit
@with_auto_axes("output", example_rank=3)
def decode_bounded_scores(
    output: Float[ArrayLike, "*batch S S depth"], grid: Grid
) -> tuple[Float[Array, "*batch boxes 4"], Float[Array, "*batch boxes C"]]:
    """Computes `decode` with the scores that `predict`, the commands and the exports report.

    Linear outputs are unbounded, so two corrections apply to them. A negative confidence counts as 0, because its
    product with a negative class value would be a positive score. Scores above `SOFT_CLIP_START` are mapped
    monotonically to below 1.
    """
    predictions = split_predictions(output, grid)
    if grid.activation != "linear":
        return _decode_predictions(predictions, grid)
    boxes, scores = _decode_predictions(predictions._replace(confidence=jnp.maximum(predictions.confidence, 0)), grid)
    headroom = 1 - SOFT_CLIP_START
    excess = jnp.maximum(scores - SOFT_CLIP_START, 0)
    return boxes, jnp.minimum(scores, SOFT_CLIP_START) + (headroom - headroom / (1 + excess / headroom))


def _decode_predictions(
    predictions: RawPredictions, grid: Grid
) -> tuple[Float[Array, "*batch boxes 4"], Float[Array, "*batch boxes C"]]:
    confidence, class_probabilities = compute_probabilities(predictions, grid)
    scores = confidence[..., None] * class_probabilities[..., None, :]  # Equation 1.
    flat_shape = (*scores.shape[:-4], grid.size**2 * grid.boxes)
    return decode_boxes(predictions, grid).reshape(*flat_shape, 4), scores.reshape(*flat_shape, grid.classes)
