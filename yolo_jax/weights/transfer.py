"""Transfer learning: initializes a detector with the compatible layers of another model."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from yolo_jax.detector import Detector, get_builtin_trunk
from yolo_jax.models.network import Network, flatten_variables, unflatten_variables
from yolo_jax.models.tying import DENSE_HEAD, TIED_HEAD
from yolo_jax.ops.class_names import match_class_names
from yolo_jax.weights.model_file import Model, get_model_shapes, nest_trunk_variables
from yolo_jax.weights.stored_arrays import build_variables, get_named_leaves
from yolo_jax.weights.tied_heads import tie_head, untie_head

OUTPUT_LAYER_NAME = "head/output1"
OUTPUT_KERNEL = f"params/{OUTPUT_LAYER_NAME}/kernel"
OUTPUT_BIAS = f"params/{OUTPUT_LAYER_NAME}/bias"
FIRST_HEAD_KERNEL_PATTERN = re.compile("params/head/(conv1|quarters1/conv)/kernel")


def transfer_weights(source: Model, target: Detector) -> tuple[Detector, str]:
    """Copies each layer of `source` whose name and shapes match a layer of `target`.

    The output layer is copied only if all other layers are. Its box outputs are kept, and so are the outputs of classes
    that both models have, matched by name. The background classes of `target`, if any, get the outputs of all other
    classes of `source`. Tied dense layers are first converted to the form that `target` has.

    Args:
      source: a detector or a pretrained trunk.
      target: an initialized detector. It keeps its own weights wherever `source` has none.

    Returns:
      `target` with the copied weights, and a one-line summary that names the layers and classes that are new.
    """
    if target.network.head.kind == TIED_HEAD:
        source = tie_head(source)
    elif target.network.head.kind == DENSE_HEAD:
        source = untie_head(source)
    source_variables = source.variables if isinstance(source, Detector) else nest_trunk_variables(source.variables)
    source_arrays = get_named_leaves(source_variables)
    arrays = get_named_leaves(target.variables)

    paths_by_layer = collections.defaultdict(list)
    for path in arrays:
        layer = "/".join(path.split("/")[1:3])  # As in "trunk/conv1".
        paths_by_layer[layer].append(path)
    new_layers = []
    for layer, paths in paths_by_layer.items():
        if layer == OUTPUT_LAYER_NAME:
            continue
        if all(path in source_arrays and source_arrays[path].shape == arrays[path].shape for path in paths):
            arrays |= {path: source_arrays[path] for path in paths}
        else:
            new_layers.append(layer)

    new_classes: list[str] = []
    if isinstance(source, Detector) and not new_layers and _has_compatible_output(source, target):
        output_arrays, new_classes = _transfer_output_layer(source, target)
        arrays |= output_arrays
    else:
        new_layers.append(OUTPUT_LAYER_NAME)

    summary = f"kept {len(paths_by_layer) - len(new_layers)} of {len(paths_by_layer)} layers"
    if new_classes:
        summary += f", with new outputs in {OUTPUT_LAYER_NAME} for {', '.join(new_classes)}"
    if new_layers:
        summary += f"; new: {', '.join(sorted(new_layers, key=_get_natural_sort_key))}"
    return dataclasses.replace(target, variables=build_variables(target.variables, arrays)), summary


def count_background_classes(source: Detector, class_names: Sequence[str]) -> int:
    """Returns the `Head.background_classes` with which a detector of `class_names` keeps the scores of `source`.

    It is 0 if they have no class in common, or if `source` has linear class outputs, which are independent.
    """
    shared_labels = set(match_class_names(class_names, source.class_names)) - {None}
    if not shared_labels or source.grid.activation != "logistic":
        return 0
    return source.network.head.output_layer_grid.classes - len(shared_labels)


def select_classes(detector: Detector, class_names: Sequence[str]) -> Detector:
    """Returns a detector of `class_names` that gives them the boxes and scores that `detector` does.

    The outputs of a class that `detector` lacks have zero weights.
    """
    head = detector.network.head.copy(
        grid=dataclasses.replace(detector.grid, classes=len(class_names)),
        background_classes=count_background_classes(detector, class_names),
        parent=None,
    )
    template = dataclasses.replace(
        detector, network=Network(detector.network.trunk, head), class_names=tuple(class_names)
    )
    zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), get_model_shapes(template))
    selected, _ = transfer_weights(detector, dataclasses.replace(template, variables=zeros))
    return selected


def replace_trunk_kind(detector: Detector, kind: str) -> Detector:
    """Returns a detector that computes the same function on the trunk `kind`.

    Args:
      detector: a detector with a built-in trunk.
      kind: a trunk that has the same weights and prepends feature channels, as "dinov2_small_fine" does to
        "dinov2_small". The head's weights for the added channels are zero.
    """
    trunk = get_builtin_trunk(detector).copy(kind=kind, parent=None)
    arrays = flatten_variables(detector.variables)
    (kernel_path,) = filter(FIRST_HEAD_KERNEL_PATTERN.fullmatch, arrays)
    added_channels = trunk.get_feature_shape(detector.input_size)[-1] - arrays[kernel_path].shape[2]
    arrays[kernel_path] = jnp.pad(arrays[kernel_path], ((0, 0), (0, 0), (added_channels, 0), (0, 0)))
    network = Network(trunk, detector.network.head)
    return dataclasses.replace(detector, variables=unflatten_variables(arrays), network=network)


def _get_natural_sort_key(layer: str) -> list[int | str]:
    """Orders "conv2" before "conv10"."""
    return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", layer)]


def _count_box_outputs(detector: Detector) -> int:
    """Returns the number of a cell's outputs that precede its class outputs: coordinates and confidences."""
    box_count = 1 if detector.network.head.kind == TIED_HEAD else detector.grid.boxes
    return 4 * box_count + detector.grid.boxes


def _has_compatible_output(source: Detector, target: Detector) -> bool:
    """Returns whether the two output layers differ at most in their classes."""

    def get_layout(detector: Detector) -> tuple[Any, ...]:
        grid = detector.network.head.output_layer_grid
        input_count, output_count = flatten_variables(detector.variables)[OUTPUT_KERNEL].shape
        box_outputs = _count_box_outputs(detector)
        cell_count = output_count // (box_outputs + grid.classes)
        return input_count, cell_count, box_outputs, grid.boxes, grid.encoding, grid.activation

    return get_layout(source) == get_layout(target)


def _transfer_output_layer(source: Detector, target: Detector) -> tuple[dict[str, Any], list[str]]:
    """Returns the arrays of the target's output layer, and the names of the classes that `source` lacks."""
    box_outputs = _count_box_outputs(target)
    source_columns = list(range(box_outputs))
    target_columns = list(range(box_outputs))
    new_classes = []
    for target_index, source_index in enumerate(match_class_names(target.class_names, source.class_names)):
        if source_index is None:
            new_classes.append(target.class_names[target_index])
        else:
            source_columns.append(box_outputs + source_index)
            target_columns.append(box_outputs + target_index)
    source_depth = box_outputs + source.network.head.output_layer_grid.classes
    target_depth = box_outputs + target.network.head.output_layer_grid.classes
    if target.network.head.background_classes:
        source_columns += sorted(set(range(source_depth)) - set(source_columns))
        target_columns += range(box_outputs + target.grid.classes, target_depth)

    source_arrays = flatten_variables(source.variables)
    target_arrays = flatten_variables(target.variables)
    arrays = {}
    for path in (OUTPUT_KERNEL, OUTPUT_BIAS):
        source_cells = np.asarray(source_arrays[path]).reshape(-1, source_depth)
        target_cells = np.array(target_arrays[path]).reshape(-1, target_depth)
        target_cells[:, target_columns] = source_cells[:, source_columns]
        arrays[path] = jnp.asarray(target_cells.reshape(target_arrays[path].shape))
    return arrays, new_classes
