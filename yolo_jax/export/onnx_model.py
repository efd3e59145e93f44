"""Writes a detector as an ONNX model.

The resize and NMS are built from ONNX operators here. The network and the decoding are translated from their jaxpr.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from onnx import TensorProto, helper

from yolo_jax.detector import Detector, NmsOptions
from yolo_jax.export.onnx_graph import GraphBuilder
from yolo_jax.export.onnx_layers import apply_network
from yolo_jax.export.onnx_translation import translate_function
from yolo_jax.ops.grid import decode_bounded_scores
from yolo_jax.runtime.storage import atomic_write

OPSET_VERSION = 17  # OpenCV 4 cannot read the reduction operators of later opsets.
IR_VERSION = 8
FLOAT = TensorProto.FLOAT
ZERO = np.float32(0)
HALF = np.float32(0.5)
ONE = np.float32(1)


class GraphOutput(NamedTuple):
    """A tensor of the graph, with the ONNX element type and the shape that the model declares for it."""

    tensor: Any
    element_type: int
    shape: list[int | str]


GraphInterface = tuple[onnx.ValueInfoProto, dict[str, GraphOutput]]  # The input, and the outputs by name.


def export_onnx(detector: Detector, nms_options: NmsOptions, path: Path, form: str = "image") -> None:
    """Writes the ONNX model. docs/deploying.md lists the inputs and outputs of each `form`."""
    graph = GraphBuilder()
    if form == "raw":
        input_info, outputs = _build_raw_graph(graph, detector)
    else:
        input_info, outputs = _build_detection_graph(graph, detector, nms_options, is_batched=form == "batch")
    output_infos = []
    for name, output in outputs.items():
        graph.nodes.append(helper.make_node("Identity", [output.tensor], [name]))
        output_infos.append(helper.make_tensor_value_info(name, output.element_type, output.shape))
    graph.remove_unused(outputs)
    model = helper.make_model(
        helper.make_graph(graph.nodes, "yolo_jax", [input_info], output_infos, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET_VERSION)],
        ir_version=IR_VERSION,
        producer_name="yolo_jax",
    )
    metadata = {
        "class_names": detector.class_names,
        "score_threshold": nms_options.score_threshold,
        "iou_threshold": nms_options.iou_threshold,
    }
    helper.set_model_props(model, {name: json.dumps(value) for name, value in metadata.items()})
    with atomic_write(path) as temporary_path:
        onnx.save_model(model, temporary_path, format="protobuf")


def _build_raw_graph(graph: GraphBuilder, detector: Detector) -> GraphInterface:
    boxes, scores = _add_network(graph, detector, "pixels", 1)
    box_count = detector.grid.size**2 * detector.grid.boxes
    outputs = {
        "boxes": GraphOutput(boxes, FLOAT, [1, box_count, 4]),
        "scores": GraphOutput(scores, FLOAT, [1, box_count, detector.grid.classes]),
    }
    return helper.make_tensor_value_info("pixels", FLOAT, [1, 3, detector.input_size, detector.input_size]), outputs


def _build_detection_graph(
    graph: GraphBuilder, detector: Detector, nms_options: NmsOptions, is_batched: bool
) -> GraphInterface:
    add = graph.add
    input_name = "images" if is_batched else "image"
    images = input_name if is_batched else add("Unsqueeze", input_name, [0])
    image_shape = add("Shape", images)
    height = add("Cast", add("Gather", image_shape, 1), to=FLOAT)
    width = add("Cast", add("Gather", image_shape, 2), to=FLOAT)

    pixels = add("Transpose", add("Cast", images, to=FLOAT), perm=(0, 3, 1, 2))
    pixels = add("MatMul", pixels, add("Transpose", _add_resize_matrix(graph, width, detector), perm=(1, 0)))
    pixels = add("MatMul", _add_resize_matrix(graph, height, detector), pixels)
    pixels = add("Div", pixels, np.float32(255))

    (symbolic_batch_size,) = jax.export.symbolic_shape("batch")
    boxes, scores = _add_network(graph, detector, pixels, symbolic_batch_size if is_batched else 1)
    boxes, scores, labels, valid = _add_nms(graph, boxes, scores, nms_options, detector.grid.classes)
    box_scale = add("Cast", add("Gather", image_shape, [2, 1, 2, 1]), to=FLOAT)
    boxes = add("Mul", add("Clip", boxes, ZERO, ONE), box_scale)

    batch_axes = ["batch"] if is_batched else []
    shape = [*batch_axes, nms_options.max_detections]
    outputs = {
        "boxes": GraphOutput(boxes, FLOAT, [*shape, 4]),
        "scores": GraphOutput(scores, FLOAT, shape),
        "labels": GraphOutput(labels, TensorProto.INT64, shape),
        "valid": GraphOutput(valid, TensorProto.BOOL, shape),
    }
    if not is_batched:
        outputs = {name: output._replace(tensor=add("Squeeze", output.tensor, [0])) for name, output in outputs.items()}
    return helper.make_tensor_value_info(input_name, TensorProto.UINT8, [*batch_axes, "height", "width", 3]), outputs


def _add_network(graph: GraphBuilder, detector: Detector, pixels: str, batch_size: Any) -> list[Any]:
    """Returns boxes [batch, N, 4] and scores [batch, N, C] for `pixels` [batch, 3, size, size] in 0..1."""
    input_shape = jax.ShapeDtypeStruct((batch_size, detector.input_size, detector.input_size, 3), np.float32)
    images = graph.add("Transpose", pixels, perm=(0, 2, 3, 1))
    return translate_function(
        graph, lambda x: decode_bounded_scores(apply_network(detector, x), detector.grid), input_shape, images
    )


def _add_resize_matrix(graph: GraphBuilder, source_size: str, detector: Detector) -> str:
    """Returns the matrix [input_size, source_size] that resizes one axis as `ops.resize` does.

    The Resize operator is not used, because some runtimes ignore its `antialias` attribute.
    """
    add = graph.add
    target_indices = np.arange(detector.input_size, dtype=np.float32)[:, None]
    if detector.preprocessing.resize == "darknet":
        centers = add("Mul", target_indices / np.float32(detector.input_size - 1), add("Sub", source_size, ONE))
        kernel_radius: Any = ONE
    else:
        scale = add("Div", source_size, np.float32(detector.input_size))
        centers = add("Sub", add("Mul", target_indices + HALF, scale), HALF)
        kernel_radius = add("Max", scale, ONE)
    distances = add("Abs", add("Sub", add("Range", ZERO, source_size, ONE), centers))
    weights = add("Relu", add("Sub", ONE, add("Div", distances, kernel_radius)))
    return add("Div", weights, add("ReduceSum", weights, [1]))


def _add_nms(graph: GraphBuilder, boxes: str, scores: str, options: NmsOptions, class_count: int) -> list[str]:
    """Returns the boxes, scores, labels and valid mask that `ops.nms` would."""
    add = graph.add
    max_detections = options.max_detections
    group_count = 1 if options.across_classes else class_count  # Suppression is independent in each group.
    candidate_scores = add("ReduceMax", scores, axes=[2]) if options.across_classes else scores
    selected_indices = add(
        "NonMaxSuppression",
        boxes,
        add("Transpose", candidate_scores, perm=(0, 2, 1)),
        [max_detections],
        np.array([options.iou_threshold], np.float32),
        np.array([options.score_threshold], np.float32),
    )
    selected_indices = add("Gather", selected_indices, [0, 2, 1], axis=1)  # To (image, box, group).
    selected_scores = add("GatherND", candidate_scores, selected_indices)
    masked_scores = add("ScatterND", add("Mul", candidate_scores, ZERO), selected_indices, selected_scores)

    # The padding lets TopK return max_detections entries even if there are fewer candidates.
    padded_scores = add("Pad", add("Reshape", masked_scores, [0, -1]), [0, 0, 0, max_detections])
    top_scores, top_indices = graph.add_multi_output("TopK", 2, padded_scores, [max_detections])
    valid = add("Greater", top_scores, ZERO)
    top_indices = add("Where", valid, top_indices, 0)
    box_indices = add("Div", top_indices, group_count)
    if options.across_classes:
        best_classes = add("ArgMax", scores, axis=2, keepdims=0)
        labels = add("Where", valid, add("GatherElements", best_classes, box_indices, axis=1), 0)
    else:
        labels = add("Mod", top_indices, group_count)
    top_boxes = add("GatherND", boxes, add("Unsqueeze", box_indices, [2]), batch_dims=1)
    return [add("Where", add("Unsqueeze", valid, [2]), top_boxes, ZERO), top_scores, labels, valid]
