"""Measures each network's parameter count, FLOP count, and time for prepared `predict` in float32."""

import math
from typing import Any
from unittest import mock

import jax
import jax.extend
import numpy as np

import yolo_jax as yj
from benchmarks.cpu.context import Context
from benchmarks.tables import Rows
from benchmarks.timing import measure_best_seconds
from benchmarks.workloads import ARCHITECTURES, Architecture, create_random_detector, create_random_images
from yolo_jax.models import layers
from yolo_jax.ops.convolution import plain_conv2d

PACKAGES = ("jax",)
BATCH_SIZE = 8
CASES = [
    ARCHITECTURES["YOLOv1"],
    Architecture("paper", "dense_small"),
    Architecture("paper", "local", batch_norm=True, boxes_per_cell=3),
    Architecture("fast", "dense_fast"),
    Architecture("fast", "dense_tiny", batch_norm=True),
    ARCHITECTURES["VGG-16"],
    ARCHITECTURES["ResNet-18"],
    Architecture("resnet34", "conv", batch_norm=True, grid_size=14),
    ARCHITECTURES["ResNet-50"],
    ARCHITECTURES["DINOv2-S"],
]


def count_flops(detector: yj.Detector) -> int:
    """Returns the FLOPs of one image's convolutions and matmuls, with direct convolution and 2 per multiply-add."""
    inputs = np.zeros((1, detector.input_size, detector.input_size, 3), np.float32)
    with mock.patch.object(layers, "conv2d", plain_conv2d):
        closed_jaxpr = jax.make_jaxpr(detector.network.apply)(detector.variables, inputs)
    return 2 * _count_multiply_adds(closed_jaxpr.jaxpr)


def _count_multiply_adds(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        total += sum(map(_count_multiply_adds, jax.extend.core.jaxprs_in_params(equation.params)))
        if equation.primitive.name not in ("conv_general_dilated", "dot_general"):
            continue
        lhs_shape, rhs_shape, output_shape = (atom.aval.shape for atom in (*equation.invars, *equation.outvars))
        if equation.primitive.name == "conv_general_dilated":
            contracted_size = math.prod(rhs_shape[:3])  # The kernel is HWIO.
        else:
            (lhs_contracted_axes, _), _ = equation.params["dimension_numbers"]
            contracted_size = math.prod(lhs_shape[axis] for axis in lhs_contracted_axes)
        total += math.prod(output_shape) * contracted_size
    return total


def measure_architecture(architecture: Architecture) -> list[str]:
    """Returns the table row of one architecture."""
    detector = create_random_detector(architecture)
    parameter_count = sum(leaf.size for leaf in jax.tree.leaves(detector.variables["params"]))
    flop_count = count_flops(detector)
    detector = yj.prepare(detector)
    images = create_random_images(BATCH_SIZE, detector.input_size)
    seconds = measure_best_seconds({"predict": lambda: jax.block_until_ready(yj.predict(detector, images))})
    return [
        f"`{architecture.trunk}`",
        f"`{architecture.head}`",
        "yes" if architecture.batch_norm else "no",
        f"{architecture.grid_size}, {architecture.boxes_per_cell}",
        f"{parameter_count:,}",
        f"{flop_count / 1e9:.1f}",
        f"{1000 * seconds['predict'] / BATCH_SIZE:.0f}",
    ]


def generate_rows(context: Context) -> Rows:
    yield "Trunk", "Head", "Batch norm", "S, B", "Parameters", "GFLOP", f"ms per image, batch {BATCH_SIZE}"
    for architecture in [ARCHITECTURES["Tiny"]] if context.dry_run else CASES:
        yield measure_architecture(architecture)
