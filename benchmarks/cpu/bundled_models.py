"""Times the DINOv2 detectors in each precision, against YOLO11n's forward pass in OpenVINO."""

import functools
from pathlib import Path

import jax
import numpy as np

import yolo_jax as yj
from benchmarks.baselines.onnx_runtimes import create_openvino_workload
from benchmarks.cpu.context import Context
from benchmarks.tables import Rows
from benchmarks.timing import Workload, WorkloadFactory, compare_timings, run_in_subprocess

PACKAGES = ("jax", "openvino", "ultralytics")
UNPREPARED = "unprepared"
VARIANTS = (UNPREPARED, "float32", "bfloat16", "int8")
CASES = [("voc_realtime", 1), ("voc_realtime", 8), ("voc_accurate", 1)]  # (model_name, batch_size)


def create_predict_workload(model_name: str, variant: str, image_path: Path, batch_size: int) -> Workload:
    """Returns a function that runs `predict` on copies of an image at its original size."""
    detector = yj.load(model_name)
    if variant != UNPREPARED:
        detector = yj.prepare(detector, variant)
    images = np.stack([yj.read_image(image_path)] * batch_size)
    return lambda: jax.device_get(yj.predict(detector, images))


def generate_rows(context: Context) -> Rows:
    from benchmarks.baselines.torch_export import export_yolo11n

    yield "Detector", "Batch", "Unprepared, ms per image", *VARIANTS[1:], "YOLO11n", "float32 / YOLO11n"
    run_in_subprocess(export_yolo11n, context.work_directory)
    (image_path,) = context.list_image_paths(1)
    for model_name, batch_size in CASES[:1] if context.dry_run else CASES:
        factories: dict[str, WorkloadFactory] = {
            variant: functools.partial(create_predict_workload, model_name, variant, image_path, batch_size)
            for variant in VARIANTS
        }
        factories["yolo11n"] = functools.partial(
            create_openvino_workload, context.work_directory, batch_size=1, dtype="float32", stream_count=1
        )
        timings = compare_timings(factories, round_count=1 if context.dry_run else 7)
        seconds_per_image = {variant: timings[variant].seconds / batch_size for variant in VARIANTS}
        seconds_per_image["yolo11n"] = timings["yolo11n"].seconds
        yield (
            model_name,
            str(batch_size),
            *(f"{1000 * seconds:.1f}" for seconds in seconds_per_image.values()),
            f"**{seconds_per_image['float32'] / seconds_per_image['yolo11n']:.2f}**",
        )
