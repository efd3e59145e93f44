"""Builds the detector and the precision that a command's flags specify."""

import argparse

from yolo_jax.data.classes import parse_class_names_option
from yolo_jax.detector import Detector
from yolo_jax.models.prepare import get_fastest_precision
from yolo_jax.weights.loading import BUNDLED_MODELS, load_detector, resolve_model_path
from yolo_jax.weights.resizing import with_input_size

REDUCED_PRECISION_MODELS = ("voc_accurate", "voc_realtime")  # Their mAP has been measured in int8.


def load_detector_from_flags(flags: argparse.Namespace) -> Detector:
    """Returns the detector that --model, --classes and --input-size specify."""
    detector = load_detector(flags.model, parse_class_names_option(flags.classes), untie=False)
    return with_input_size(detector, flags.input_size or detector.input_size)


def get_precision_from_flags(flags: argparse.Namespace) -> str:
    """Returns --precision, with "auto" resolved: the fastest for `REDUCED_PRECISION_MODELS`, else float32."""
    if flags.precision != "auto":
        return str(flags.precision)
    model_paths = [BUNDLED_MODELS[name] for name in REDUCED_PRECISION_MODELS]
    if resolve_model_path(flags.model) in model_paths:
        return get_fastest_precision()
    return "float32"
