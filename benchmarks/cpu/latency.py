"""Measures the wall time of the commands, from process start to exit."""

import gc
import os
import statistics
import tempfile
import time

import yolo_jax as yj
from benchmarks.cli import run_command
from benchmarks.cpu.context import Context
from benchmarks.tables import Rows
from benchmarks.timing import run_in_subprocess
from yolo_jax.cli.runner import GC_THRESHOLD

PACKAGES = ("jax", "pillow")


def time_command(*arguments: object) -> float:
    start_time = time.perf_counter()
    run_command(*arguments)
    return time.perf_counter() - start_time


def time_audit(context: Context) -> float:
    """Returns the seconds to read and audit VOC 2007 with an empty cache. Call it in a new process."""
    os.environ["YOLO_JAX_CACHE"] = tempfile.mkdtemp(dir=context.work_directory)
    gc.set_threshold(GC_THRESHOLD)  # As in the commands.
    open_dataset = yj.open_dataset  # Triggers the lazy import, which is not timed.
    start_time = time.perf_counter()
    dataset = open_dataset(context.voc_directory)
    for split_name in ["test[:2]"] if context.dry_run else ["trainval", "test"]:
        dataset.split(split_name)
    return time.perf_counter() - start_time


def generate_rows(context: Context) -> Rows:
    run_count = 1 if context.dry_run else 3
    yield "Operation", f"Seconds, median of {run_count}"

    def measure_median(*arguments: object) -> float:
        return statistics.median(time_command(*arguments) for _ in range(run_count))

    predict = ["predict", *context.list_image_paths(1), f"--output={context.work_directory / 'annotated'}"]
    os.environ["YOLO_JAX_CACHE"] = str(context.work_directory / "cache")
    yield "`predict photo.jpg`, empty cache (one run)", f"{time_command(*predict):.1f}"
    yield "`predict photo.jpg`, warm cache", f"{measure_median(*predict):.1f}"
    predict.append("--model=voc_realtime")
    run_command(*predict)  # Fills the cache.
    yield "The same with `--model=voc_realtime`", f"{measure_median(*predict):.1f}"
    yield "`--help`", f"{measure_median('--help'):.2f}"
    audit_seconds = statistics.median(run_in_subprocess(time_audit, context) for _ in range(run_count))
    yield "Auditing VOC 2007: reading all labels and decoding all images", f"{audit_seconds:.1f}"
