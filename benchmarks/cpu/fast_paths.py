"""Measures the default detector's mAP with and without the CPU fast paths, on the first images of VOC 2007 test."""

from unittest import mock

import jax

import yolo_jax as yj
from benchmarks.cpu.context import Context
from benchmarks.tables import Rows
from yolo_jax.evaluation.report import evaluate_detections
from yolo_jax.evaluation.split_detection import detect_split
from yolo_jax.models import layers, prepare
from yolo_jax.ops.convolution import plain_conv2d

PACKAGES = ("jax",)


def generate_rows(context: Context) -> Rows:
    image_count = 2 if context.dry_run else 200
    yield "Code path", f"mAP on {image_count} images, 11-point", "All-point (`area`)"
    split = yj.open_dataset(context.voc_directory).split(f"test[:{image_count}]")
    detector = yj.load("voc_realtime" if context.dry_run else "voc_accurate")

    def compute_map_cells(detector: yj.Detector) -> list[str]:
        jax.clear_caches()  # A cached trace would ignore the patches below.
        report = evaluate_detections(detect_split(detector, split), split)  # `yj.evaluate` would prepare it.
        return [f"{100 * report.with_metric(metric).map:.2f}" for metric in ("voc07", "area")]

    with mock.patch.object(layers, "conv2d", plain_conv2d), mock.patch.object(prepare, "MAX_PER_IMAGE_STAGES", 0):
        reference_cells = compute_map_cells(detector)
    yield "Reference: XLA's convolution, full batches, unprepared", *reference_cells
    yield "All fast paths, float32", *compute_map_cells(yj.prepare(detector))
