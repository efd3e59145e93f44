"""YOLOv1 in JAX. Public names are imported on first use, so importing the package initializes no device."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from yolo_jax.data.check import DatasetSummary, check_dataset
    from yolo_jax.data.dataset import Dataset, open_dataset
    from yolo_jax.data.images import read_image
    from yolo_jax.detector import Detector, features, forward, predict, prepare
    from yolo_jax.errors import UserError
    from yolo_jax.evaluation.evaluate import evaluate
    from yolo_jax.evaluation.report import Report
    from yolo_jax.export.exporter import export_model
    from yolo_jax.inference.detect import detect
    from yolo_jax.inference.result import Result
    from yolo_jax.models.network import Head, Network, Trunk
    from yolo_jax.ops.augment import Augmentation, augment
    from yolo_jax.ops.boxes import Objects, box_iou
    from yolo_jax.ops.grid import Grid, decode
    from yolo_jax.ops.loss import Loss, yolo_loss
    from yolo_jax.ops.loss_variants import LossRule
    from yolo_jax.ops.nms import Detections, nms
    from yolo_jax.ops.preprocessing import Preprocessing
    from yolo_jax.ops.targets import grid_targets
    from yolo_jax.reports.drawing import draw
    from yolo_jax.training.config import get_config
    from yolo_jax.training.input_pipeline import create_batches
    from yolo_jax.training.train import train
    from yolo_jax.weights.loading import load
    from yolo_jax.weights.model_file import save
    from yolo_jax.weights.resizing import with_input_size

__version__ = "0.3.0"
__all__ = [
    "Augmentation", "Dataset", "DatasetSummary", "Detections", "Detector", "Grid", "Head", "Loss", "LossRule",
    "Network", "Objects", "Preprocessing", "Report", "Result", "Trunk", "UserError", "augment", "box_iou",
    "check_dataset", "create_batches", "decode", "detect", "draw", "evaluate", "export_model", "features", "forward",
    "get_config", "grid_targets", "load", "nms", "open_dataset", "predict", "prepare", "read_image", "save", "train",
    "with_input_size", "yolo_loss",
]  # fmt: skip

_NAMES_BY_MODULE = {
    "data.check": ("DatasetSummary", "check_dataset"),
    "data.dataset": ("Dataset", "open_dataset"),
    "data.images": ("read_image",),
    "detector": ("Detector", "features", "forward", "predict", "prepare"),
    "errors": ("UserError",),
    "evaluation.evaluate": ("evaluate",),
    "evaluation.report": ("Report",),
    "export.exporter": ("export_model",),
    "inference.detect": ("detect",),
    "inference.result": ("Result",),
    "models.network": ("Head", "Network", "Trunk"),
    "ops.augment": ("Augmentation", "augment"),
    "ops.boxes": ("Objects", "box_iou"),
    "ops.grid": ("Grid", "decode"),
    "ops.loss": ("Loss", "yolo_loss"),
    "ops.loss_variants": ("LossRule",),
    "ops.nms": ("Detections", "nms"),
    "ops.preprocessing": ("Preprocessing",),
    "ops.targets": ("grid_targets",),
    "reports.drawing": ("draw",),
    "training.config": ("get_config",),
    "training.input_pipeline": ("create_batches",),
    "training.train": ("train",),
    "weights.loading": ("load",),
    "weights.model_file": ("save",),
    "weights.resizing": ("with_input_size",),
}


def __getattr__(name: str) -> Any:
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module_name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
