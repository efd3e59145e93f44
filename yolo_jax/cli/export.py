"""The `export` command."""

import argparse
import logging

from yolo_jax.cli.model_flags import load_detector_from_flags
from yolo_jax.export.exporter import export_model, validate_export_path
from yolo_jax.weights.loading import resolve_model_path

logger = logging.getLogger(__name__)


def run(flags: argparse.Namespace) -> None:
    """Exports --model to --output."""
    validate_export_path(flags.output, inputs=[resolve_model_path(flags.model)])
    detector = load_detector_from_flags(flags)
    export_model(
        detector,
        flags.output,
        score_threshold=flags.score_threshold,
        iou_threshold=flags.iou_threshold,
        max_detections=flags.max_detections,
        across_classes=flags.across_classes,
        form=flags.form,
        bits=flags.bits,
        trunk_from_hub=flags.trunk_from_hub,
    )
    logger.info(f"wrote {flags.output} ({flags.output.stat().st_size / 1e6:.1f} MB)")
    logger.info(f"labels 0, 1, ... are: {', '.join(detector.class_names)}")
