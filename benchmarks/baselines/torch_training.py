"""Implements the training step in PyTorch, with channels last, fused SGD, and autocast for bfloat16."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks.baselines import torch_ops
from benchmarks.baselines.torch_model import TorchModel
from benchmarks.timing import Workload
from benchmarks.train_step import TrainingCase, create_random_features
from benchmarks.workloads import create_benchmark_model, create_random_images, create_random_objects, normalize_to_nchw


def create_train_step(case: TrainingCase, compiled: bool, device: str) -> Callable[..., Tensor]:
    """Returns `train_step(inputs, boxes, labels, valid)`, which updates the model and returns the loss."""
    torch.backends.cudnn.benchmark = True
    model = TorchModel(create_benchmark_model(case.model_name), case.head_only)
    model = model.to(device).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=5e-5, momentum=0.9, weight_decay=5e-4, fused=True)

    def compute_loss(inputs: Tensor, *objects: Tensor) -> Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=case.dtype == "bfloat16"):
            output = model(inputs.contiguous(memory_format=torch.channels_last))
        return torch_ops.compute_yolo_loss(output, *objects)

    loss_fn = torch.compile(compute_loss) if compiled else compute_loss

    def train_step(*batch: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = loss_fn(*batch)
        (loss / 2).backward()  # Darknet's gradient is that of half the loss.
        optimizer.step()
        return loss.detach()

    return train_step


def create_train_step_workload(case: TrainingCase, compiled: bool, device: str = "cpu") -> Workload:
    """Returns a function that runs one step on a batch that is already on `device`, and returns the loss."""
    inputs = torch.tensor(_create_inputs(case), device=device).contiguous(memory_format=torch.channels_last)
    objects = [torch.tensor(field, device=device) for field in create_random_objects(case.batch_size)]
    train_step = create_train_step(case, compiled, device)
    return lambda: float(train_step(inputs, *objects))


def _create_inputs(case: TrainingCase) -> np.ndarray:
    detector = create_benchmark_model(case.model_name)
    if case.head_only:
        features = create_random_features(detector, case.batch_size).dequantize("float32")
        return np.asarray(features).transpose(0, 3, 1, 2)
    return normalize_to_nchw(create_random_images(case.batch_size, detector.input_size), detector.preprocessing)
