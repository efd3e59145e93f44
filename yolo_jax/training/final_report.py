"""What follows the training loop: the evaluation report, the training curves, and the saved model."""

import dataclasses
import logging
import shlex
from typing import Any

import flax.linen as nn

from yolo_jax.detector import Detector, prepare
from yolo_jax.evaluation.report import Report, evaluate_detections
from yolo_jax.evaluation.split_detection import detect_split
from yolo_jax.reports import charts
from yolo_jax.reports.evaluation_report import log_ap_table, log_report_location, write_report
from yolo_jax.runtime import distributed
from yolo_jax.runtime.console import format_command
from yolo_jax.training.run.directory import RunDirectory
from yolo_jax.training.run.metrics import read_log
from yolo_jax.training.tasks.base import EvalResult
from yolo_jax.training.tasks.detection import DetectionTask
from yolo_jax.weights import model_file
from yolo_jax.weights.loading import load_model
from yolo_jax.weights.model_file import Model

logger = logging.getLogger(__name__)

CURVES_NAME = "curves.png"
REPORT_DIRECTORY_NAME = "report"


def write_final_report(task: DetectionTask, run_directory: RunDirectory, result: EvalResult | None) -> None:
    """Writes the report and the curves, unless they are up to date.

    Args:
      task: the finished task.
      run_directory: its run directory.
      result: the evaluation of the saved model. If it is None, the saved model is evaluated here.
    """
    if result is None and not distributed.broadcast_object(lambda: _is_report_stale(run_directory)):
        return
    report = result.report if result else None
    if report is None and task.eval_split:
        custom_trunk = task.trunk_info.module if task.trunk_info.is_custom else None
        detector = load_saved_model(run_directory, custom_trunk)
        assert isinstance(detector, Detector)
        report = evaluate_detections(detect_split(prepare(detector), task.eval_split), task.eval_split)
    _write_files(run_directory, report)


def _is_report_stale(run_directory: RunDirectory) -> bool:
    curves_path = run_directory.path / CURVES_NAME
    return not curves_path.exists() or curves_path.stat().st_mtime < run_directory.log_path.stat().st_mtime


@distributed.primary_only
def _write_files(run_directory: RunDirectory, report: Report | None) -> None:
    if report:
        summary = write_report(report, run_directory.path / REPORT_DIRECTORY_NAME)
        log_ap_table(report, summary.get("coco"))
        log_report_location(report, f"{run_directory}/{REPORT_DIRECTORY_NAME}")
    charts.plot_training_curves(read_log(run_directory.log_path), run_directory.path / CURVES_NAME)
    run_directory.sync_to_bucket()


def load_saved_model(run_directory: RunDirectory, custom_trunk: nn.Module | None = None) -> Model:
    """Reads the run's model file on the primary process, and returns it on every process. A tied head stays tied."""
    model: Any = distributed.primary_only(load_model)(run_directory.model_path, trunk=custom_trunk, untie=False)
    description = distributed.broadcast_object(lambda: model_file.describe_model(model))
    template = model_file.create_model_template(description, custom_trunk)
    variables = distributed.broadcast_arrays(model.variables if model else None, model_file.get_model_shapes(template))
    return dataclasses.replace(template, variables=variables)


def log_next_steps(task_name: str, run_directory: RunDirectory, has_custom_trunk: bool) -> None:
    """Logs where the model is, and the commands that use it."""
    if task_name != "detect":
        start = shlex.quote(str(run_directory))
        logger.info("The trunk is in %s. Train a detector on it with --config.start=%s", run_directory, start)
        return
    logger.info("The model is %s/%s. Next:", run_directory, run_directory.model_path.name)
    if has_custom_trunk:
        logger.info("  yolo_jax.load(%r, trunk=...)", str(run_directory.path))
        return
    model = shlex.quote(str(run_directory.path))
    logger.info("  %s --model=%s YOUR_IMAGES", format_command("predict"), model)
    logger.info("  %s --model=%s --split=all --report=review  # Finds label errors", format_command("evaluate"), model)
    logger.info("  %s --model=%s --output=detector.onnx", format_command("export"), model)
