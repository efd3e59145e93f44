"""Assignment of ground-truth objects to grid cells."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Integer

from yolo_jax.errors import UserError
from yolo_jax.ops.boxes import Objects, box_area, box_center, box_size
from yolo_jax.ops.grid import Grid, get_cell_corners
from yolo_jax.ops.sharding import is_readable_on_host, with_auto_axes

MAX_COORDINATE = 2.0  # A box may extend beyond its image, but a larger magnitude indicates pixel coordinates.


class Targets(NamedTuple):
    """The object assigned to each cell.

    Attributes:
      boxes: its box, xyxy in 0..1.
      labels: its class index.
      occupied: whether the cell has an object. The other fields are 0 where it does not.
      cells: the number of cells that the object is assigned to.
    """

    boxes: Float[Array, "*batch S S 4"]
    labels: Integer[Array, "*batch S S"]
    occupied: Bool[Array, "*batch S S"]
    cells: Integer[Array, "*batch S S"]


def grid_targets(objects: Objects, grid: Grid, radius: float = 0.0, core: float = 0.8) -> Targets:
    """Assigns each object to the cell that contains its center. The first valid object in a cell has priority.

    Args:
      objects: the ground truth, with boxes [..., N, 4] as xyxy in 0..1.
      grid: the output layout.
      radius: if positive, enables center sampling: an object is also assigned to the unoccupied cells within `radius`
        cells of its center. Where several objects qualify for a cell, the smallest has priority.
      core: those additional cells must lie inside the object's box scaled by `core`.

    Returns:
      The targets, with shapes [..., S, S] and, for the boxes, [..., S, S, 4].

    Raises:
      UserError: as `validate_objects` does.
    """
    validate_objects(objects, grid)
    return _compute_grid_targets(objects, grid, radius, core)


def validate_objects(objects: Objects, grid: Grid | None = None) -> None:
    """Checks the shapes of `objects` and, for concrete arrays, the values of its valid rows.

    Raises:
      UserError: if the shapes are inconsistent, a box is in pixels, or a label is not a class of a given `grid`.
    """
    boxes, labels, valid = objects
    if boxes.ndim < 2 or boxes.shape != (*labels.shape, 4) or valid.shape != labels.shape:
        raise UserError(
            f"Objects requires boxes [..., N, 4], labels [..., N] and valid [..., N]; "
            f"got {boxes.shape}, {labels.shape} and {valid.shape}."
        )
    if not is_readable_on_host(valid):
        return
    is_valid = np.asarray(valid, bool)
    if is_readable_on_host(boxes):
        coordinates = np.asarray(boxes)[is_valid]
        if not (np.abs(coordinates) <= MAX_COORDINATE).all():
            extreme = coordinates.flat[np.abs(coordinates).argmax()]
            raise UserError(
                f"Boxes must be xyxy in 0..1, but objects.boxes contains {extreme:g}. "
                "Divide pixels by the image's width and height."
            )
    if grid is not None and is_readable_on_host(labels):
        unknown_labels = np.setdiff1d(np.asarray(labels)[is_valid], np.arange(grid.classes))
        if len(unknown_labels):
            raise UserError(
                f"objects.labels contains the label {unknown_labels[0]}; with grid.classes={grid.classes}, "
                f"labels must be from 0 to {grid.classes - 1}."
            )


@functools.partial(jax.jit, static_argnames=("radius", "core"))
@with_auto_axes("objects", example_rank=2)
def _compute_grid_targets(objects: Objects, grid: Grid, radius: float, core: float) -> Targets:
    boxes, labels, valid = objects
    assign_objects = jnp.vectorize(
        functools.partial(_assign_objects, grid=grid, radius=radius, core=core),
        signature="(n,4),(n),(n)->(s,s,4),(s,s),(s,s),(s,s)",
    )
    return Targets(*assign_objects(boxes.astype(jnp.float32), labels, valid.astype(bool)))


def _assign_objects(
    boxes: Float[Array, "n 4"],
    labels: Integer[Array, " n"],
    valid: Bool[Array, " n"],
    grid: Grid,
    radius: float,
    core: float,
) -> tuple[Array, ...]:
    """Returns the fields of `Targets` for one image."""
    # Append an invalid sentinel object for empty cells to index. It also makes n = 0 work.
    boxes = jnp.pad(jnp.where(valid[:, None], boxes, 0), ((0, 1), (0, 0)))
    labels = jnp.pad(jnp.where(valid, labels, 0), (0, 1))
    valid = jnp.pad(valid, (0, 1))
    sentinel_index = len(valid) - 1

    corners = get_cell_corners(grid)[:, :, None]
    centers = box_center(boxes)[None, None] * grid.size
    contains_center = (jnp.floor(centers).clip(0, grid.size - 1) == corners).all(-1) & valid[None, None]
    object_index = jnp.where(contains_center.any(-1), contains_center.argmax(-1), sentinel_index)
    if radius > 0:
        offset = jnp.abs(corners + 0.5 - centers)
        is_in_core = (offset < box_size(boxes)[None, None] * (core * grid.size / 2)).all(-1)
        is_near = is_in_core & ((offset**2).sum(-1) <= radius**2) & valid[None, None]
        smallest_index = jnp.where(is_near, box_area(boxes)[None, None], jnp.inf).argmin(-1)
        object_index = jnp.where(is_near.any(-1) & ~contains_center.any(-1), smallest_index, object_index)
    cell_counts = jnp.bincount(object_index.ravel(), length=len(valid)) * valid
    return boxes[object_index], labels[object_index], valid[object_index], cell_counts[object_index]
