"""Times the exported detectors in their runtimes against `yj.predict`, on one image, with the resize and NMS."""

import functools
from pathlib import Path

import jax
import numpy as np

import yolo_jax as yj
from benchmarks.baselines.onnx_runtimes import create_exported_workload
from benchmarks.cpu.context import Context
from benchmarks.tables import Rows
from benchmarks.timing import Workload, WorkloadFactory, compare_timings, run_in_subprocess
from benchmarks.workloads import create_benchmark_model

PACKAGES = ("jax", "openvino", "onnxruntime")
MODEL_NAMES = ("voc_yolov1", "voc_accurate", "voc_realtime")
DRY_RUN_MODEL_NAMES = ("Tiny",)


def write_exports(model_name: str, path: Path) -> None:
    """Writes `path` with each extension that `export_model` supports."""
    detector = create_benchmark_model(model_name)
    for suffix in (".safetensors", ".jax", ".onnx"):
        yj.export_model(detector, path.with_suffix(suffix))


def create_predict_workload(path: Path, image: np.ndarray) -> Workload:
    detector = yj.prepare(yj.load(path))
    return lambda: jax.device_get(yj.predict(detector, image))


def create_jax_export_workload(path: Path, image: np.ndarray) -> Workload:
    detect = jax.export.deserialize(bytearray(path.read_bytes())).call
    return lambda: jax.device_get(detect(image))


def generate_rows(context: Context) -> Rows:
    yield "Detector", "`yj.predict`, ms", "`.jax`", "`.onnx` in ONNX Runtime", "`.onnx` in OpenVINO"
    image = yj.read_image(*context.list_image_paths(1))
    path = context.work_directory / "detector"
    for model_name in DRY_RUN_MODEL_NAMES if context.dry_run else MODEL_NAMES:
        run_in_subprocess(write_exports, model_name, path)
        factories: dict[str, WorkloadFactory] = {
            "predict": functools.partial(create_predict_workload, path.with_suffix(".safetensors"), image),
            "jax": functools.partial(create_jax_export_workload, path.with_suffix(".jax"), image),
        }
        for runtime in ("onnxruntime", "openvino"):
            factories[runtime] = functools.partial(create_exported_workload, runtime, path.with_suffix(".onnx"), image)
        yield model_name, *(f"{1000 * timing.seconds:.0f}" for timing in compare_timings(factories, 3).values())
