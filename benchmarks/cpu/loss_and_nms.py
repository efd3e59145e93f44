"""Times the loss with its targets and gradient, and decoding with NMS, against PyTorch and torchvision."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

import yolo_jax as yj
from benchmarks.cpu.context import Context
from benchmarks.tables import Rows
from benchmarks.timing import Workload, WorkloadFactory, compare_timings
from benchmarks.workloads import create_random_objects

PACKAGES = ("jax", "torch", "torchvision")
LOSS = "Loss"
PREDICTION_NMS = "NMS for prediction"
EVALUATION_NMS = "NMS for evaluation"
# (score_threshold, iou_threshold, max_detections)
NMS_OPTIONS = {PREDICTION_NMS: (0.2, 0.4, 100), EVALUATION_NMS: (0.001, 0.5, 300)}


class Case(NamedTuple):
    operation: str
    grid_size: int
    batch_size: int


CASES = [
    Case(LOSS, 7, 64),
    Case(LOSS, 28, 64),
    Case(PREDICTION_NMS, 7, 8),
    Case(PREDICTION_NMS, 28, 8),
    Case(EVALUATION_NMS, 7, 8),
    Case(EVALUATION_NMS, 28, 8),
    Case(PREDICTION_NMS, 7, 1),
]
DRY_RUN_CASES = [Case(LOSS, 7, 2), Case(PREDICTION_NMS, 7, 2)]


def create_network_output(case: Case) -> Float[np.ndarray, "N S S 30"]:
    """Returns an output like a trained network's: most confidences are low, and most cells favor one class."""
    rng = np.random.default_rng(0)
    shape = (case.batch_size, case.grid_size, case.grid_size)
    predictors = rng.uniform((0, 0, 0.2, 0.2, 0), (1, 1, 0.8, 0.8, 1), (*shape, 2, 5))
    predictors[..., 4] **= 6
    class_probabilities = rng.dirichlet(np.full(20, 0.05), shape)
    return np.concatenate([predictors.reshape(*shape, 10), class_probabilities], -1).astype(np.float32)


def create_jax_workload(case: Case) -> Workload:
    """Returns a function that returns the loss gradient, or the scores of the first image's detections."""
    grid = yj.Grid(case.grid_size)
    output, objects = jax.device_put((create_network_output(case), create_random_objects(case.batch_size)))
    if case.operation == LOSS:
        gradient_fn = jax.jit(
            jax.value_and_grad(lambda output, objects: yj.yolo_loss(output, objects, grid).total.mean())
        )
        return lambda: np.asarray(jax.block_until_ready(gradient_fn(output, objects))[1])
    detection_fn = jax.jit(lambda output: yj.nms(*yj.decode(output, grid), *NMS_OPTIONS[case.operation]))
    return lambda: np.asarray(detection_fn(output).scores)[0]


def create_torch_workload(case: Case) -> Workload:
    """Returns the PyTorch equivalent of `create_jax_workload(case)`. Its scores are not padded."""
    import torch

    from benchmarks.baselines import torch_ops

    output = torch.tensor(create_network_output(case), requires_grad=case.operation == LOSS)
    if case.operation == LOSS:
        objects = [torch.tensor(field) for field in create_random_objects(case.batch_size)]
        return lambda: torch.autograd.grad(torch_ops.compute_yolo_loss(output, *objects), output)[0].numpy()

    def compute_first_scores() -> np.ndarray:
        _, scores, _ = torch_ops.compute_detections(output, *NMS_OPTIONS[case.operation])[0]
        return scores.numpy()

    return compute_first_scores


def generate_rows(context: Context) -> Rows:
    yield "Operation", "S", "Batch", "yolo_jax, ms", "PyTorch", "Speedup", "First call, s", "Max difference"
    for case in DRY_RUN_CASES if context.dry_run else CASES:
        factories: dict[str, WorkloadFactory] = {
            "yolo_jax": functools.partial(create_jax_workload, case),
            "torch": functools.partial(create_torch_workload, case),
        }
        jax_timing, torch_timing = compare_timings(factories).values()
        padded_torch_result = np.zeros_like(jax_timing.result)
        padded_torch_result[: len(torch_timing.result)] = torch_timing.result
        yield (
            *map(str, case),
            f"{1000 * jax_timing.seconds:.3g}",
            f"{1000 * torch_timing.seconds:.3g}",
            f"**{torch_timing.seconds / jax_timing.seconds:.2f}**",
            f"{jax_timing.first_call_seconds:.1f}",
            f"{np.abs(jax_timing.result - padded_torch_result).max():.0e}",
        )
