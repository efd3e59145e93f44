"""The `evaluate` command."""

import argparse
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolo_jax.data.audit import merge_duplicate_labels, report_problems
from yolo_jax.data.dataset import Dataset, open_dataset
from yolo_jax.data.holdout import needs_holdout
from yolo_jax.data.labels import MissingImage
from yolo_jax.data.samples import DatasetIndex, Split
from yolo_jax.data.sources import make_source_absolute
from yolo_jax.data.split_spec import parse_split_spec
from yolo_jax.errors import UserError
from yolo_jax.evaluation import coco
from yolo_jax.evaluation.average_precision import choose_default_metric
from yolo_jax.evaluation.class_mapping import align_classes, parse_class_map
from yolo_jax.evaluation.coco_ap import compute_coco_ap
from yolo_jax.evaluation.report import Report, evaluate_detections
from yolo_jax.ops.class_names import VOC_CLASSES
from yolo_jax.reports import comp4, evaluation_report
from yolo_jax.reports.output_signatures import COCO_RESULTS_PATTERN, EVALUATION_REPORT_PATTERN
from yolo_jax.reports.result_files import write_coco_results
from yolo_jax.runtime import distributed
from yolo_jax.runtime.overwrite_guard import Signature, validate_outputs
from yolo_jax.runtime.storage import write_text

logger = logging.getLogger(__name__)

BUNDLED_MODEL_DATA = "voc/2007"


def run(flags: argparse.Namespace) -> None:
    """Evaluates `flags.model` or `flags.detections`, writes the requested files, and logs the AP table.

    Raises:
      UserError: if the flags, the model or the data are invalid, or an output would overwrite an unrelated file.
    """
    class_map = parse_class_map(flags.class_map)
    if flags.detections:
        _validate_detections_flags(flags)
        _write_outputs(flags, _evaluate_result_files(flags, class_map), settings={})
    else:
        _write_outputs(flags, *_evaluate_model(flags, class_map))
    distributed.barrier()


def _evaluate_model(flags: argparse.Namespace, class_map: dict[str, str]) -> tuple[Report, dict[str, Any]]:
    """Returns the report, and the settings that --json records with it."""
    # Flax is slow to import, and --detections does not need it.
    from yolo_jax.cli.model_flags import get_precision_from_flags, load_detector_from_flags
    from yolo_jax.evaluation.evaluate import evaluate
    from yolo_jax.evaluation.split_detection import EVAL_THRESHOLDS

    distributed.initialize_distributed(flags.coordinator, flags.processes, flags.process_id)
    detector = load_detector_from_flags(flags)
    precision = get_precision_from_flags(flags)
    # Every process must select the same images, even if only the primary has the run directory.
    run_config = distributed.broadcast_object(lambda: _read_model_run_config(flags.model))
    membership = distributed.broadcast_object(lambda: detector.split_membership)
    source = flags.data or run_config.get("data")
    if not source:
        raise UserError(f"{flags.model} is not in a run directory, so it has no default dataset. Pass --data.")
    spec = flags.split
    if not spec and membership is None and run_config.get("data") == make_source_absolute(source):
        spec = run_config.get("eval_split")  # The run has no splits.json to recognize its images by.
    dataset = open_dataset(source)
    split = dataset.load_eval_split(spec, membership)
    _validate_outputs(flags, dataset.index, split, [*detector.class_names, *split.class_names])
    report = evaluate(
        detector,
        split,
        metric=flags.metric,
        dtype=precision,
        earlier=membership,
        iou=flags.iou,
        tiles=flags.tiles,
        class_map=class_map,
        across_classes=flags.across_classes,
        review_labels=bool(flags.report),
    )
    settings = {"precision": precision, "tiles": flags.tiles, "input_size": detector.input_size}
    return report, EVAL_THRESHOLDS._replace(across_classes=flags.across_classes)._asdict() | settings


def _read_model_run_config(model_path: Path | None) -> dict[str, Any]:
    """Returns the config.json of the model's run. For a bundled model it has only "data"; for any other it is empty."""
    from yolo_jax.weights.loading import find_run_directory, is_bundled_model
    from yolo_jax.weights.run_directory import read_run_config

    if model_path is None or is_bundled_model(model_path):
        return {"data": BUNDLED_MODEL_DATA}
    run_directory = find_run_directory(model_path)
    return (run_directory and read_run_config(run_directory)) or {}


def _validate_detections_flags(flags: argparse.Namespace) -> None:
    if flags.model or not flags.data:
        raise UserError("--detections needs --data, and cannot be combined with --model.")
    if flags.classes or flags.input_size or flags.tiles != "auto" or flags.precision not in ("auto", "float32"):
        raise UserError("--classes, --input-size, --tiles and --precision are for a model, not for --detections.")
    if flags.across_classes:
        raise UserError("--across-classes is for a model, not for --detections, which are scored without further NMS.")
    if flags.comp4 and flags.comp4.resolve() == flags.detections.resolve():
        raise UserError(f"--comp4={flags.comp4} would overwrite the --detections. Pass another directory.")


def _evaluate_result_files(flags: argparse.Namespace, class_map: dict[str, str]) -> Report:
    dataset = open_dataset(flags.data)
    spec = flags.split or dataset.index.default_eval_split
    if _can_skip_images(dataset, spec):
        split, problems = merge_duplicate_labels(dataset.index.split(spec))
        report_problems(problems)
    else:
        split = dataset.split(spec)
    metric = flags.metric or choose_default_metric(split)
    if class_map:
        detected_names = dict.fromkeys(name for name, _ in comp4.find_comp4_files(flags.detections, split.name))
        split = align_classes(split, list(detected_names), class_map)
    _validate_outputs(flags, dataset.index, split, split.class_names)

    skipped_images = []
    if any(selector.is_sliced for selector in parse_split_spec(spec)):
        skipped_images = [sample.name for samples in dataset.index.splits.values() for sample in samples]
    return evaluate_detections(comp4.read_comp4(flags.detections, split, skipped_images), split, metric, flags.iou)


def _can_skip_images(dataset: Dataset, spec: str) -> bool:
    """Returns whether the labels can be used without opening the images.

    The labels must be in pixels and record the image sizes. In addition, either the dataset has VOC's classes, or all
    of its images are missing, so that there is nothing to validate the labels against.
    """
    samples = [sample for samples in dataset.index.splits.values() for sample in samples]
    if needs_holdout(dataset.index, spec) or not all(sample.size and not sample.relative for sample in samples):
        return False
    return dataset.class_names == VOC_CLASSES or all(isinstance(sample.image, MissingImage) for sample in samples)


def _get_ground_truth_path(flags: argparse.Namespace, split: Split) -> Path | None:
    """Returns where --coco also writes the labels, which it does only if they have no COCO ids of their own."""
    if not flags.coco or coco.has_coco_ids(split):
        return None
    results_path: Path = flags.coco
    return results_path.with_name(f"{results_path.stem}_truth.json")


def _validate_outputs(flags: argparse.Namespace, index: DatasetIndex, split: Split, class_names: Sequence[str]) -> None:
    """Checks every output before the evaluation starts. `class_names` includes each class that --comp4 may write."""
    outputs: list[tuple[Path | None, Signature]] = [
        (flags.coco, COCO_RESULTS_PATTERN),
        (_get_ground_truth_path(flags, split), coco.GROUND_TRUTH_PATTERN),
    ]
    if flags.report:
        outputs += evaluation_report.list_report_outputs(flags.report)
    if not flags.report or flags.json != flags.report / evaluation_report.REPORT_NAME:  # --json has the same content.
        outputs.append((flags.json, EVALUATION_REPORT_PATTERN))
    if flags.comp4:
        comp4.validate_image_names(split)
        for name in dict.fromkeys(class_names):
            outputs.append((comp4.get_comp4_path(flags.comp4, split.name, name), comp4.COMP4_PATTERN))
    validate_outputs(outputs, index.label_files)
    if flags.coco:
        coco.validate_unique_image_ids(split)


@distributed.primary_only
def _write_outputs(flags: argparse.Namespace, report: Report, settings: dict[str, Any]) -> None:
    detections, split = report.matches.detections, report.matches.split
    document = evaluation_report.write_report(report, flags.report) if flags.report else report.to_dict()
    if flags.coco:
        if "coco" not in document:
            document["coco"] = compute_coco_ap(detections, split)
        write_coco_results(flags.coco, coco.build_coco_results(detections, split))
    ground_truth_path = _get_ground_truth_path(flags, split)
    if ground_truth_path:
        write_text(ground_truth_path, json.dumps(coco.build_coco_ground_truth(split)))
        logger.info(f"The labels that {flags.coco} refers to are in {ground_truth_path}")
    if flags.comp4:
        comp4.write_comp4(detections, split, flags.comp4)
    if flags.json:
        write_text(flags.json, json.dumps(document | settings, indent=2) + "\n")
    evaluation_report.log_ap_table(report, document.get("coco"))
    if flags.report:
        evaluation_report.log_report_location(report, str(flags.report))
