"""Measures how each command's time and peak memory change when one dimension of its input is multiplied by 10."""

import contextlib
import functools
import io
import time
from pathlib import Path

import numpy as np
from PIL import Image

import yolo_jax as yj
from benchmarks.cpu.context import Context
from benchmarks.tables import Rows
from benchmarks.timing import get_peak_gigabytes, run_in_subprocess
from benchmarks.workloads import Architecture, create_random_detector, write_panning_video
from yolo_jax.cli.main import main

PACKAGES = ("jax", "pillow")
SCALE_FACTOR = 10
BASE_COUNTS = {"images": 200, "objects": 10, "classes": 20, "frames": 200}  # "objects" is per image.
DRY_RUN_COUNTS = {"images": 2, "objects": 1, "classes": 2, "frames": 2}
IMAGE_SIZE = (320, 240)
DEMO_ARCHITECTURE = Architecture("demo", "conv", batch_norm=True, input_size=112, head_width=0.5)
DATASET_DIMENSIONS = ("images", "objects", "classes")
CASES = [  # (command, dimension)
    *(("check", dimension) for dimension in DATASET_DIMENSIONS),
    *(("evaluate", dimension) for dimension in DATASET_DIMENSIONS),
    ("predict", "images"),
    ("predict", "frames"),
]
DRY_RUN_CASES = [("check", "objects"), ("evaluate", "images"), ("predict", "frames")]


@functools.cache
def write_dataset_and_model(parent: Path, image_count: int, object_count: int, class_count: int) -> tuple[Path, Path]:
    """Writes a random dataset in YOLO format and a model with its classes, and returns the paths of both."""
    data_directory = parent / f"data_{image_count}_{object_count}_{class_count}"
    data_directory.mkdir()
    class_names = tuple(f"class {index}" for index in range(class_count))
    (data_directory / "classes.txt").write_text("\n".join(class_names))
    rng = np.random.default_rng(0)
    for index in range(image_count):
        image = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize(IMAGE_SIZE)
        image.save(data_directory / f"{index}.jpg")
        labels = rng.integers(0, class_count, object_count)
        boxes = rng.uniform(0.25, 0.5, (object_count, 4))
        np.savetxt(data_directory / f"{index}.txt", np.column_stack([labels, boxes]), "%g")
    model_path = data_directory.with_suffix(".safetensors")
    yj.save(create_random_detector(DEMO_ARCHITECTURE, class_names), model_path)
    return data_directory, model_path


def write_inputs_and_build_arguments(
    context: Context, command: str, dimension: str, counts: dict[str, int]
) -> tuple[str, ...]:
    """Writes inputs of the size `counts`, and returns the command line that processes them."""
    directory = context.work_directory
    data_directory, model_path = write_dataset_and_model(directory, *(counts[name] for name in DATASET_DIMENSIONS))
    if command == "check":
        return command, f"--data={data_directory}", f"--sheet={directory / 'sheet.jpg'}"
    arguments = command, f"--model={model_path}", f"--json={directory / command}.json"
    if command == "evaluate":
        return *arguments, f"--data={data_directory}"
    if dimension == "images":
        return *arguments, str(data_directory)
    video_path = directory / f"{counts['frames']}.mp4"
    write_panning_video(video_path, context.list_image_paths(1)[0], counts["frames"], IMAGE_SIZE)
    return *arguments, str(video_path)


def measure_second_run(arguments: tuple[str, ...]) -> tuple[float, float]:
    """Runs a command twice. Returns the seconds of the second run, which excludes start-up, and the peak gigabytes."""
    with contextlib.redirect_stdout(io.StringIO()):
        main(arguments)
        start_time = time.perf_counter()
        main(arguments)
    return time.perf_counter() - start_time, get_peak_gigabytes()


def generate_rows(context: Context) -> Rows:
    yield "Command", "Dimension", "Base size", "Seconds: base, 10x", "Time ratio", "Peak GB: base, 10x"
    base_counts = DRY_RUN_COUNTS if context.dry_run else BASE_COUNTS
    measure = functools.cache(functools.partial(run_in_subprocess, measure_second_run))  # Cases share base runs.
    for command, dimension in DRY_RUN_CASES if context.dry_run else CASES:
        scaled_counts = base_counts | {dimension: SCALE_FACTOR * base_counts[dimension]}
        base_arguments = write_inputs_and_build_arguments(context, command, dimension, base_counts)
        base_seconds, base_gigabytes = measure(base_arguments)
        scaled_arguments = write_inputs_and_build_arguments(context, command, dimension, scaled_counts)
        scaled_seconds, scaled_gigabytes = measure(scaled_arguments)
        yield (
            f"`{command}`",
            dimension,
            str(base_counts[dimension]),
            f"{base_seconds:.2f}, {scaled_seconds:.2f}",
            f"**{scaled_seconds / base_seconds:.1f}**",
            f"{base_gigabytes:.2f}, {scaled_gigabytes:.2f}",
        )
