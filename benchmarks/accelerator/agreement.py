"""Checks that results on the accelerator match their references, and that the documented commands run on it."""

import runpy
from pathlib import Path

import jax
import numpy as np

import yolo_jax as yj
from benchmarks.accelerator.context import AcceleratorContext
from benchmarks.cli import run_command, run_evaluate_command
from benchmarks.tables import Rows
from yolo_jax.weights.darknet import get_output_permutation
from yolo_jax.weights.loading import BUNDLED_MODELS

REPOSITORY_ROOT = Path(__file__).parents[2]
REFERENCE_DIRECTORY = REPOSITORY_ROOT / "tests" / "reference"
SAMPLE_IMAGE_PATH = REPOSITORY_ROOT / "docs" / "detections.jpg"
DARKNET_NETWORKS = ("tiny_v1_1", "fast", "small", "v1_1", "paper")
PRECISIONS = ("float32", "bfloat16")


def compute_gradient_error(boxes_per_cell: int) -> float:
    """Returns the largest absolute difference between the loss gradient and Darknet's."""
    reference = np.load(REFERENCE_DIRECTORY / f"loss_b{boxes_per_cell}.npz")
    grid = yj.Grid(boxes=boxes_per_cell)
    permutation = get_output_permutation(grid)
    output = reference["output"][:, permutation].reshape(-1, *grid.shape)
    expected = reference["gradient"][:, permutation].reshape(-1, *grid.shape)
    objects = yj.Objects(reference["boxes"], reference["labels"], reference["valid"])
    actual = jax.grad(lambda output: yj.yolo_loss(output, objects, grid).total.sum() / 2)(output)
    return float(np.abs(actual - expected).max())


def compute_output_error(network_name: str, weights_path: Path) -> float:
    """Returns the largest difference from Darknet's output, relative to its largest value."""
    generator = runpy.run_path(str(REFERENCE_DIRECTORY / "random_weights.py"))  # It produced the reference's inputs.
    generator["write"](network_name, weights_path)
    detector = yj.load(weights_path)
    weights_path.unlink()
    darknet_output = np.load(REFERENCE_DIRECTORY / "forward.npz")[network_name]
    expected = darknet_output.ravel()[get_output_permutation(detector.grid)]
    actual = yj.forward(detector, generator["picture"]()).ravel()
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def generate_darknet_rows(context: AcceleratorContext) -> Rows:
    yield "Against Darknet, in float32", "Error", "Tolerance"
    for boxes_per_cell in (2, 3):
        yield f"Loss gradient, B = {boxes_per_cell}", f"{compute_gradient_error(boxes_per_cell):.0e}", "1e-05"
    for network_name in DARKNET_NETWORKS[:1] if context.dry_run else DARKNET_NETWORKS:
        error = compute_output_error(network_name, context.work_directory / "random.weights")
        yield f"Output of `{network_name}`", f"{error:.0e}", "1e-04"


def generate_command_rows(context: AcceleratorContext) -> Rows:
    yield "Command", "Result"
    run_directory = context.work_directory / "demo"
    step_count = 2 if context.dry_run else 600
    train_arguments = ["train", "--config=demo", f"--workdir={run_directory}"]
    run_command(*train_arguments, f"--config.steps={step_count}")
    stdout = run_command(*train_arguments, f"--config.steps={step_count + 10}", "--config.report=false")
    yield "`train` on the demo, resumed", next(line for line in stdout.splitlines() if line.startswith("resumed"))

    model_flag = f"--model={run_directory}"
    mean_ap = run_evaluate_command(context.work_directory / "demo.json", model_flag, "--split=test")
    yield "`evaluate`", f"{mean_ap} mAP"
    stdout = run_command("predict", model_flag, SAMPLE_IMAGE_PATH, f"--output={context.work_directory / 'annotated'}")
    yield "`predict`", stdout.splitlines()[-2]  # The summary. The last line names the output directory.


def generate_precision_rows(context: AcceleratorContext) -> Rows:
    yield "mAP on VOC 2007 test", *PRECISIONS
    split_name = "test[:4]" if context.dry_run else "test"
    for model_name in ["voc_realtime"] if context.dry_run else BUNDLED_MODELS:
        flags = f"--model={model_name}", f"--data={context.voc_directory}", f"--split={split_name}"
        report_path = context.work_directory / "report.json"
        yield model_name, *(run_evaluate_command(report_path, *flags, f"--precision={name}") for name in PRECISIONS)
