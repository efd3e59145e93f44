"""Exact greedy non-maximum suppression (NMS) with static output shapes."""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Integer, ScalarLike

from yolo_jax.errors import UserError
from yolo_jax.ops.boxes import compute_unstacked_iou, unstack_coordinates
from yolo_jax.ops.sharding import match_varying_axes, with_auto_axes

SUPPRESSED_RANK = -(2**31)  # The rank of a candidate that is selected, suppressed or below the score threshold.


class _DetectionArrays(NamedTuple):
    boxes: Float[Array, "*batch detections 4"]
    scores: Float[Array, "*batch detections"]
    labels: Integer[Array, "*batch detections"]
    valid: Bool[Array, "*batch detections"]


@jax.tree_util.register_pytree_with_keys_class
class Detections(_DetectionArrays):
    """Detections in descending score order, padded to a fixed count D.

    This is the named tuple (boxes, scores, labels, valid), whose arrays have one row per detection. `truncated` has one
    value per image, so it is an attribute and a pytree leaf, but not an element of the tuple.

    Attributes:
      boxes: [..., D, 4], xyxy.
      scores, labels: [..., D].
      valid: [..., D], False for padding rows.
      truncated: [...], True where more than D detections survived NMS, so that the lowest scores were dropped. It is
        None unless the detections are a result of `nms` or `predict`.
    """

    truncated: Any = None

    def __new__(cls, boxes: Any, scores: Any, labels: Any, valid: Any, truncated: Any = None) -> Self:
        detections = super().__new__(cls, boxes, scores, labels, valid)
        detections.truncated = truncated
        return detections

    def _replace(self, **changes: Any) -> Self:  # type: ignore[override]
        return type(self)(**self._asdict() | {"truncated": self.truncated} | changes)

    __replace__ = _replace  # type: ignore[assignment]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in (*self._fields, "truncated")], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> Self:
        return cls(*children)


jax.export.register_pytree_node_serialization(
    Detections,
    serialized_name="yolo_jax.Detections",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)


class _NmsState(NamedTuple):
    """The loop carry. Boxes suppress each other within a group: one group per class, or one for all classes."""

    iteration: Integer[Array, ""]
    ranks: Integer[Array, "images groups boxes"]  # Integers with the same order as the scores.
    max_ranks: Integer[Array, "images groups"]
    selected: Integer[Array, "images detections"]  # group_index * box_count + box_index, or -1 for padding.


@functools.partial(jax.jit, static_argnames=("max_detections", "across_classes"))
@with_auto_axes("scores", "boxes", example_rank=2)
def nms(
    boxes: Float[ArrayLike, "*batch boxes 4"],
    scores: Float[ArrayLike, "*batch boxes C"],
    score_threshold: ScalarLike = 0.001,
    iou_threshold: ScalarLike = 0.5,
    max_detections: int = 100,
    across_classes: bool = False,
) -> Detections:
    """Applies greedy non-maximum suppression, in float32. Gradients flow to the selected boxes and scores.

    Args:
      boxes: [..., N, 4], xyxy.
      scores: [..., N, C], the score of each box for each class.
      score_threshold: each (box, class) pair with a score above this is a candidate.
      iou_threshold: a selected box suppresses the candidates of its class whose IoU with it is above this.
      max_detections: the static output length. It applies after suppression, and keeps the highest scores.
      across_classes: selects class-agnostic NMS. Each box is then a candidate only for its best class, and suppresses
        boxes of any class.

    Returns:
      Detections in descending score order, padded to `max_detections`. Their `truncated` is True for each image in
      which more than `max_detections` survived.

    Raises:
      UserError: if the shapes of `boxes` and `scores` are inconsistent, or `max_detections` is below 1.
    """
    boxes = jnp.asarray(boxes, jnp.float32)
    scores = jnp.asarray(scores, jnp.float32)
    if scores.ndim < 2 or boxes.shape != (*scores.shape[:-1], 4):
        raise UserError(f"nms requires boxes [..., N, 4] and scores [..., N, C]; got {boxes.shape} and {scores.shape}.")
    if max_detections < 1:
        raise UserError(f"max_detections is {max_detections}; it must be at least 1.")
    *batch_shape, box_count, class_count = scores.shape
    if box_count == 0:  # The reductions below need at least one box, so add one that is never a candidate.
        box_count = 1
        boxes = jnp.zeros((*batch_shape, 1, 4))
        scores = jnp.full((*batch_shape, 1, class_count), -jnp.inf)
    image_count = math.prod(batch_shape)
    boxes = boxes.reshape(image_count, box_count, 4)
    scores = scores.reshape(image_count, box_count, class_count)

    group_scores = scores.max(-1)[:, None] if across_classes else scores.swapaxes(1, 2)
    group_scores = jnp.where(group_scores > score_threshold, group_scores, -jnp.inf)
    state = _select_greedily(*jax.lax.stop_gradient((boxes, group_scores, iou_threshold)), max_detections)

    valid = state.selected >= 0
    labels, box_index = jnp.divmod(jnp.maximum(state.selected, 0), box_count)
    gather_per_image = jax.vmap(lambda array, *indices: array[indices])
    if across_classes:
        labels = gather_per_image(scores, box_index).argmax(-1)
    detections = Detections(
        boxes=jnp.where(valid[..., None], gather_per_image(boxes, box_index), 0),
        scores=jnp.where(valid, gather_per_image(scores, box_index, labels), 0),
        labels=jnp.where(valid, labels, 0),
        valid=valid,
        truncated=(state.max_ranks > SUPPRESSED_RANK).any(-1),  # The best remaining candidate would be selected next.
    )
    return jax.tree.map(lambda array: array.reshape(*batch_shape, *array.shape[1:]), detections)


def _select_greedily(
    boxes: Float[Array, "images boxes 4"],
    group_scores: Float[Array, "images groups boxes"],
    iou_threshold: ScalarLike,
    max_detections: int,
) -> _NmsState:
    """Selects the best remaining candidate of any group, at most `max_detections` times, and returns the final state.

    Each group is visited in descending score order, so the result equals per-group greedy NMS. An iteration updates
    only one group, and the loop ends when no candidate remains or the output is full.
    """
    image_count, _, box_count = group_scores.shape
    coordinates = unstack_coordinates(boxes)
    ranks = _convert_to_ranks(group_scores)

    def select_next(state: _NmsState) -> _NmsState:
        best_rank = state.max_ranks.max(-1)
        group_index = _find_first_index(state.max_ranks, best_rank)
        group_ranks = _get_per_image(state.ranks, group_index)
        box_index = _find_first_index(group_ranks, best_rank)
        best_box = _get_per_image(boxes, box_index)
        is_overlapping = compute_unstacked_iou(coordinates, unstack_coordinates(best_box[:, None])) > iou_threshold
        is_best_box = jnp.arange(box_count)[None] == box_index[:, None]
        group_ranks = jnp.where(is_overlapping | is_best_box, SUPPRESSED_RANK, group_ranks)
        flat_index = jnp.where(best_rank > SUPPRESSED_RANK, group_index * box_count + box_index, -1)
        return _NmsState(
            selected=state.selected.at[:, state.iteration].set(flat_index),
            iteration=state.iteration + 1,
            ranks=_set_per_image(state.ranks, group_ranks, group_index),
            max_ranks=_set_per_image(state.max_ranks, group_ranks.max(-1), group_index),
        )

    def should_continue(state: _NmsState) -> Bool[Array, ""]:
        return (state.iteration < max_detections) & (state.max_ranks > SUPPRESSED_RANK).any()

    initial_state = _NmsState(jnp.array(0), ranks, ranks.max(-1), jnp.full((image_count, max_detections), -1))
    initial_state = match_varying_axes(initial_state, (boxes, group_scores, iou_threshold))
    return jax.lax.while_loop(should_continue, select_next, initial_state)


def _convert_to_ranks(scores: Float[Array, "*shape"]) -> Integer[Array, "*shape"]:
    """Maps float32 scores monotonically to int32. On a CPU, XLA vectorizes only an integer maximum."""
    bits = jax.lax.bitcast_convert_type(scores, jnp.int32)
    is_candidate = scores > -jnp.inf
    ranks = jnp.where(bits < 0, bits ^ ~SUPPRESSED_RANK, bits)  # Reverses the order of the negative floats' bits.
    return jnp.where(is_candidate, ranks, SUPPRESSED_RANK)


def _find_first_index(rows: Integer[Array, "images n"], values: Integer[Array, " images"]) -> Integer[Array, " images"]:
    """Returns the first index of `values[i]` in each `rows[i]`. Unlike `argmax`, this is vectorized on a CPU."""
    length = rows.shape[1]
    return jnp.where(rows == values[:, None], jnp.arange(length)[None], length - 1).min(-1)


# `array[i, indices[i]]` for each image i, and the corresponding update.
_get_per_image = jax.vmap(functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False))
_set_per_image = jax.vmap(functools.partial(jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False))
