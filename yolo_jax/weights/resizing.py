"""Changes the input size of a trained detector."""

import dataclasses

import numpy as np

from yolo_jax.detector import Detector
from yolo_jax.errors import UserError
from yolo_jax.models.architectures import CELLS_PER_FEATURE
from yolo_jax.models.network import Network, flatten_variables, unflatten_variables
from yolo_jax.weights.model_file import validate_input_size


def with_input_size(detector: Detector, size: int) -> Detector:
    """Returns `detector` for another input size. A smaller one is faster, and a larger one resolves smaller objects.

    Args:
      detector: an unprepared detector with a convolutional head. Other heads have separate weights for each cell.
      size: the new side of the input, in pixels. The grid is scaled with it, so a cell keeps its size in pixels.

    Returns:
      A detector with the same weights, apart from a rescaled output layer under the "root" box encoding.

    Raises:
      UserError: if the head is not convolutional, the detector is prepared, or the trunk cannot take `size`.
    """
    if size == detector.input_size:
        return detector
    head = detector.network.head
    if head.kind not in CELLS_PER_FEATURE:
        raise UserError(
            f"The input size {size} needs a convolutional head. "
            f"A {head.kind} head takes only the input size that it was trained at, {detector.input_size}."
        )
    if detector.is_prepared:
        raise UserError("Change a detector's input size before you prepare it.")
    validate_input_size(detector.network.trunk, size)

    scale = size / detector.input_size
    grid = dataclasses.replace(detector.grid, size=max(1, round(detector.grid.size * scale)))
    arrays = flatten_variables(detector.variables)
    if grid.encoding == "root":  # The outputs sqrt(w) and sqrt(h) are relative to the input size of training.
        box_factors = [1, 1, scale**-0.5, scale**-0.5, 1]
        factors = np.array(box_factors * grid.boxes + [1] * head.output_layer_grid.classes, np.float32)
        for path in ("params/head/output1/kernel", "params/head/output1/bias"):
            arrays[path] = arrays[path] * np.broadcast_to(factors, arrays[path].shape)
    network = Network(detector.network.trunk, head.copy(grid=grid, parent=None))
    return dataclasses.replace(detector, variables=unflatten_variables(arrays), network=network, input_size=size)
