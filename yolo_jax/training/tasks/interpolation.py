"""Interpolation between a run's initial and trained weights (WiSE-FT, Wortsman et al. 2022).

A few images overfit a detector that already has their classes. A point between the two sets of weights keeps most of
what the initial ones learned, and usually scores above both.
"""

import copy
import math

import jax
import optax

from yolo_jax.models.network import STORED_COLLECTIONS, Variables, flatten_variables, unflatten_variables

INITIAL_COLLECTION = "initial"  # A frozen copy of the variables that are trained, which checkpoints store too.
LARGER_COEFFICIENTS = (0.5, 1.0)
# The mAP by which the trained weights must exceed the default coefficient's on one held-out image. The sampling error
# of that difference, and so the margin, falls with the square root of the image count.
SINGLE_IMAGE_MARGIN = 0.5

_compute_weighted_mean = jax.jit(optax.incremental_update)


def add_initial_copy(variables: Variables, frozen_prefixes: tuple[str, ...]) -> Variables:
    """Returns `variables`, which may be shapes, with `INITIAL_COLLECTION`. It omits those that are never trained."""
    arrays = flatten_variables({name: variables[name] for name in STORED_COLLECTIONS if name in variables})
    # The train step donates its buffers, so none may be shared.
    copies = {path: copy.copy(array) for path, array in arrays.items() if not path.startswith(frozen_prefixes)}
    return variables | {INITIAL_COLLECTION: unflatten_variables(copies)}


def interpolate_variables(variables: Variables, coefficient: float) -> Variables:
    """Returns initial + `coefficient` x (trained - initial), without `INITIAL_COLLECTION`, if `variables` has it."""
    if INITIAL_COLLECTION not in variables:
        return variables
    initial_arrays = flatten_variables(variables[INITIAL_COLLECTION])
    arrays = flatten_variables({name: tree for name, tree in variables.items() if name != INITIAL_COLLECTION})
    trained_arrays = {path: arrays[path] for path in initial_arrays}
    return unflatten_variables(arrays | _compute_weighted_mean(trained_arrays, initial_arrays, coefficient))


def compute_selection_margins(default_coefficient: float, image_count: int) -> dict[float, float]:
    """Returns the coefficients to evaluate, each with the margin that is subtracted from its mAP to select one.

    The default is the best guess without held-out images. A larger coefficient is better if the images differ from
    those that the initial model learned from, but on a few images it often has the higher mAP by chance. Half
    of the default needs no margin, because it is closer to the initial model.
    """
    margin = SINGLE_IMAGE_MARGIN / math.sqrt(image_count)
    larger_coefficients = [value for value in LARGER_COEFFICIENTS if value > default_coefficient]
    margins = {default_coefficient: 0.0, default_coefficient / 2: 0.0}
    return margins | {value: margin * (value - default_coefficient) for value in larger_coefficients}
