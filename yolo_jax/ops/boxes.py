"""Geometry of xyxy boxes. Areas and IoUs also accept NumPy arrays, so that the metrics use the same code."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer

ArrayT = TypeVar("ArrayT", Array, np.ndarray)


class Objects(NamedTuple):
    """Ground-truth objects of each image, padded to a fixed count.

    Attributes:
      boxes: [..., N, 4], xyxy in 0..1.
      labels: [..., N], class indices.
      valid: [..., N], False for padding rows.
    """

    boxes: Float[Array | np.ndarray, "*batch objects 4"]
    labels: Integer[Array | np.ndarray, "*batch objects"]
    valid: Bool[Array | np.ndarray, "*batch objects"]


def box_center(boxes: Float[Array, "*batch 4"]) -> Float[Array, "*batch 2"]:
    """Returns the (x, y) center of each box."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def box_size(boxes: Float[ArrayT, "*batch 4"]) -> Float[ArrayT, "*batch 2"]:
    """Returns the (width, height) of each box, with 0 for a side whose maximum is below its minimum."""
    return (boxes[..., 2:] - boxes[..., :2]).clip(0)


def box_area(boxes: Float[ArrayT, "*batch 4"]) -> Float[ArrayT, "*batch"]:
    """Returns the area of each box."""
    return _compute_area(*unstack_coordinates(boxes))


def center_size_to_xyxy(center: Float[Array, "*batch 2"], size: Float[Array, "*batch 2"]) -> Float[Array, "*batch 4"]:
    """Returns the xyxy boxes with the given (x, y) `center` and (width, height) `size`."""
    return jnp.concatenate([center - size / 2, center + size / 2], axis=-1)


def box_intersection_area(a: Float[ArrayT, "*#batch 4"], b: Float[ArrayT, "*#batch 4"]) -> Float[ArrayT, "*batch"]:
    """Returns the area of the intersection of boxes `a` and `b`."""
    return _compute_intersection_area(unstack_coordinates(a), unstack_coordinates(b))


def box_iou(a: Float[ArrayT, "*#batch 4"], b: Float[ArrayT, "*#batch 4"]) -> Float[ArrayT, "*batch"]:
    """Computes the elementwise intersection over union (IoU) of xyxy boxes.

    Args:
      a: boxes [..., 4], as a JAX or NumPy array.
      b: boxes [..., 4] that broadcast against `a`. `box_iou(a[:, None], b[None])` gives all pairs.

    Returns:
      The IoU, [...]. It is 0, with a finite gradient, where both boxes have zero area.
    """
    return compute_unstacked_iou(unstack_coordinates(a), unstack_coordinates(b))


def unstack_coordinates(boxes: Float[ArrayT, "*batch 4"]) -> list[Float[ArrayT, "*batch"]]:
    """Returns left, top, right and bottom as separate arrays. XLA vectorizes CPU loops over this layout."""
    return [boxes[..., index] for index in range(4)]


def compute_unstacked_iou(a: Sequence[ArrayT], b: Sequence[ArrayT]) -> ArrayT:
    """Returns the IoU of boxes `a` and `b`, each in the layout of `unstack_coordinates`."""
    intersection_area = _compute_intersection_area(a, b)
    union_area = _compute_area(*a) + _compute_area(*b) - intersection_area
    return intersection_area / (union_area + (union_area < 1e-18))  # The denominator is 1 if the union is empty.


def _compute_intersection_area(a: Sequence[ArrayT], b: Sequence[ArrayT]) -> ArrayT:
    # `clip` is a maximum or minimum that both JAX and NumPy arrays have as a method.
    return _compute_area(a[0].clip(b[0]), a[1].clip(b[1]), a[2].clip(None, b[2]), a[3].clip(None, b[3]))


def _compute_area(left: ArrayT, top: ArrayT, right: ArrayT, bottom: ArrayT) -> ArrayT:
    return (right - left).clip(0) * (bottom - top).clip(0)
