"""Exports PyTorch models to ONNX, with example inputs, for onnx_runtimes.py."""

import os
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float

from benchmarks.baselines.onnx_runtimes import BATCH_AXIS_NAME, INPUT_NAME, INPUTS_FILENAME, MODEL_FILENAME

YOLO11N_INPUT_SIZE = 512


def export_onnx(model: torch.nn.Module, inputs: Float[np.ndarray, "N 3 H W"], model_directory: Path) -> None:
    """Writes `model`, with a dynamic batch size, and `inputs` into `model_directory`."""
    torch.onnx.export(
        model,
        (torch.tensor(inputs[:2]),),
        model_directory / MODEL_FILENAME,
        input_names=[INPUT_NAME],
        dynamic_axes={INPUT_NAME: {0: BATCH_AXIS_NAME}},
        dynamo=False,
    )
    np.save(model_directory / INPUTS_FILENAME, inputs)


def export_yolo11n(model_directory: Path) -> None:
    """Writes YOLO11n with 20 classes and random weights, and one input, into `model_directory`."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_CONFIG_DIR=str(model_directory))  # Ultralytics reads these on import.
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo11n.yaml", nc=20, verbose=False).eval().fuse(verbose=False)
    detection_head = model.model[-1]
    detection_head.export = True
    detection_head.format = "onnx"
    inputs = np.random.default_rng(0).random((1, 3, YOLO11N_INPUT_SIZE, YOLO11N_INPUT_SIZE), np.float32)
    torch.onnx.export(model, (torch.tensor(inputs),), model_directory / MODEL_FILENAME, dynamo=False)
    np.save(model_directory / INPUTS_FILENAME, inputs)
