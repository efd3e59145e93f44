"""Times `predict` on a prepared detector, including NMS for 100 detections, against the baselines' forward pass."""

import functools
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

import yolo_jax as yj
from benchmarks.baselines.onnx_runtimes import create_onnx_runtime_workload, create_openvino_workload
from benchmarks.cpu.context import Context
from benchmarks.tables import Rows
from benchmarks.timing import Workload, WorkloadFactory, compare_timings, run_in_subprocess
from benchmarks.workloads import create_benchmark_model, create_random_images, normalize_to_nchw
from yolo_jax.models import layers
from yolo_jax.ops.convolution import plain_conv2d
from yolo_jax.runtime.devices import has_native_bfloat16
from yolo_jax.runtime.threads import CPU_COUNT

PACKAGES = ("jax", "openvino", "onnxruntime")
REFERENCE_FILENAME = "reference_output.npy"


class Case(NamedTuple):
    model_name: str
    dtype: str
    batch_size: int


CASES = [
    *(Case("YOLOv1", "float32", batch_size) for batch_size in (1, 8, 13, 32)),
    Case("voc_yolov1", "float32", 1),
    *(Case("YOLOv1", "bfloat16", batch_size) for batch_size in (1, 8)),
    Case("Fast YOLO", "float32", 8),
    Case("VGG-16", "float32", 8),
    *(Case("ResNet-50", "float32", batch_size) for batch_size in (1, 8)),
    *(Case("voc_accurate", "float32", batch_size) for batch_size in (1, 8)),
    *(Case("voc_realtime", "float32", batch_size) for batch_size in (1, 8)),
]
DRY_RUN_CASES = [Case("Tiny", "float32", 2)]
MAX_BATCH_SIZE = max(case.batch_size for case in CASES)


def write_models(model_directory: Path, model_name: str) -> None:
    """Writes the model for each implementation, and the first image's output with XLA's own convolution."""
    from benchmarks.baselines.torch_export import export_onnx
    from benchmarks.baselines.torch_model import TorchModel

    model_directory.mkdir()
    detector = create_benchmark_model(model_name)
    images = create_random_images(MAX_BATCH_SIZE, detector.input_size)
    yj.save(detector, model_directory / "model.safetensors")
    export_onnx(TorchModel(detector).eval(), normalize_to_nchw(images, detector.preprocessing), model_directory)
    with mock.patch.object(layers, "conv2d", plain_conv2d):
        np.save(model_directory / REFERENCE_FILENAME, yj.forward(detector, images[0]))


def load_case(model_directory: Path, case: Case) -> tuple[yj.Detector, np.ndarray]:
    """Returns the prepared detector, and the images from which the baselines' inputs were computed."""
    detector = yj.prepare(yj.load(model_directory), case.dtype)
    return detector, create_random_images(MAX_BATCH_SIZE, detector.input_size)[: case.batch_size]


def create_predict_workload(model_directory: Path, case: Case) -> Workload:
    detector, images = load_case(model_directory, case)
    return lambda: jax.device_get(yj.predict(detector, images, score_threshold=-np.inf))


def compute_output(model_directory: Path, case: Case) -> np.ndarray:
    return np.asarray(yj.forward(*load_case(model_directory, case)))


def measure_case(model_directory: Path, case: Case) -> list[str]:
    """Returns the table row of one case."""
    factories: dict[str, WorkloadFactory] = {
        "yolo_jax": functools.partial(create_predict_workload, model_directory, case)
    }
    stream_counts = {1, CPU_COUNT} if case.batch_size % CPU_COUNT == 0 else {1}
    for stream_count in stream_counts:
        factories[f"openvino_{stream_count}"] = functools.partial(
            create_openvino_workload, model_directory, case.batch_size, case.dtype, stream_count
        )
    if case.dtype == "float32":
        factories["onnx_runtime"] = functools.partial(create_onnx_runtime_workload, model_directory, case.batch_size)
    timings = compare_timings(factories, round_count=3 if case.batch_size >= 8 else 5)

    jax_timing = timings.pop("yolo_jax")
    best_baseline = min(timings.values(), key=lambda timing: timing.seconds)
    reference = np.load(model_directory / REFERENCE_FILENAME)

    def format_milliseconds(seconds: float) -> str:
        return f"{1000 * seconds / case.batch_size:.1f}"

    def format_error(output: np.ndarray) -> str:
        return f"{np.abs(output[0] - reference).max() / np.abs(reference).max():.0e}"

    jax_output = run_in_subprocess(compute_output, model_directory, case)
    return [
        *map(str, case),
        format_milliseconds(jax_timing.seconds),
        format_milliseconds(min(timings[f"openvino_{count}"].seconds for count in stream_counts)),
        format_milliseconds(timings["onnx_runtime"].seconds) if "onnx_runtime" in timings else "",
        f"**{best_baseline.seconds / jax_timing.seconds:.2f}**",
        f"{jax_timing.first_call_seconds:.1f}",
        f"{jax_timing.peak_gigabytes:.1f}, {best_baseline.peak_gigabytes:.1f}",
        f"{format_error(jax_output)}, {format_error(best_baseline.result)}",
    ]


def generate_rows(context: Context) -> Rows:
    yield (
        "Network", "Precision", "Batch", "yolo_jax, ms per image", "OpenVINO", "ONNX Runtime", "Speedup",
        "First call, s", "Peak GB: yolo_jax, baseline", "Error: yolo_jax, baseline",
    )  # fmt: skip
    for case in DRY_RUN_CASES if context.dry_run else CASES:
        if case.dtype == "bfloat16" and not has_native_bfloat16():
            continue
        model_directory = context.work_directory / case.model_name
        if not model_directory.exists():
            run_in_subprocess(write_models, model_directory, case.model_name)
        yield measure_case(model_directory, case)
