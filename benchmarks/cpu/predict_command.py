"""Compares the throughput of the `predict` command, on images and video, with `yj.predict` on preloaded batches."""

import functools
import itertools
import math
from pathlib import Path

import jax

import yolo_jax as yj
from benchmarks.cpu.context import Context
from benchmarks.tables import Rows
from benchmarks.timing import Workload, measure_best_seconds
from benchmarks.workloads import create_benchmark_model, create_random_images, write_panning_video
from yolo_jax.cli.flags import parse_flags
from yolo_jax.cli.predict import predict_files
from yolo_jax.inference.batching import choose_batch_size

PACKAGES = ("jax", "pillow", "av")
MODEL_NAMES = ("voc_realtime", "voc_accurate", "YOLOv1")
VIDEO_SIZE = (1280, 720)
NETWORK_ONLY = ("", "")  # The key of the workload that has no input files and no output.


def run_network(detector: yj.Detector, image_count: int) -> None:
    batch_size = choose_batch_size(None)
    images = create_random_images(batch_size, detector.input_size)
    jax.block_until_ready([yj.predict(detector, images) for _ in range(math.ceil(image_count / batch_size))])


def run_predict_command(detector: yj.Detector, input_paths: list[Path], output_flag: str) -> None:
    """Runs the part of the command that follows loading the model."""
    flags = parse_flags(["predict", *map(str, input_paths), "--precision=float32", output_flag])
    predict_files(detector, input_paths, flags)


def generate_rows(context: Context) -> Rows:
    yield "Network", "Input", "Output", "Images per second", "Network only", "Ratio"
    image_count = 2 if context.dry_run else 48
    image_paths = context.list_image_paths(image_count)
    video_path = context.work_directory / "video.mp4"
    write_panning_video(video_path, image_paths[0], image_count, VIDEO_SIZE)
    inputs = {"VOC images": image_paths, "720p video": [video_path]}
    output_flags = {
        "JSON": f"--json={context.work_directory / 'detections.json'}",
        "Annotated": f"--output={context.work_directory / 'annotated'}",
    }

    for model_name in ["Tiny"] if context.dry_run else MODEL_NAMES:
        detector = yj.prepare(create_benchmark_model(model_name))
        workloads: dict[tuple[str, str], Workload] = {
            NETWORK_ONLY: functools.partial(run_network, detector, image_count)
        }
        for input_name, output_name in itertools.product(inputs, output_flags):
            workloads[input_name, output_name] = functools.partial(
                run_predict_command, detector, inputs[input_name], output_flags[output_name]
            )
        rates = {key: image_count / seconds for key, seconds in measure_best_seconds(workloads).items()}
        network_rate = rates.pop(NETWORK_ONLY)
        for key, rate in rates.items():
            yield model_name, *key, f"{rate:.1f}", f"{network_rate:.1f}", f"**{rate / network_rate:.0%}**"
