"""Times one training step against PyTorch's, eager and compiled."""

import functools

from benchmarks.cpu.context import Context
from benchmarks.tables import Rows
from benchmarks.timing import WorkloadFactory, compare_timings
from benchmarks.train_step import TrainingCase, create_train_step_workload

PACKAGES = ("jax", "torch")
CASES = [
    TrainingCase("YOLOv1 with batch norm", 8),
    TrainingCase("ResNet-18", 8),
    TrainingCase("DINOv2-S", 16, head_only=True),
]
DRY_RUN_CASES = [TrainingCase("Tiny", 2, head_only=True)]


def generate_rows(context: Context) -> Rows:
    from benchmarks.baselines import torch_training

    yield (
        "Network", "Batch", "yolo_jax, ms per image", "PyTorch eager", "`torch.compile`", "Speedup",
        "First step, s: yolo_jax, `torch.compile`", "Peak GB: yolo_jax, baseline", "First loss: yolo_jax, baseline",
    )  # fmt: skip
    for case in DRY_RUN_CASES if context.dry_run else CASES:
        factories: dict[str, WorkloadFactory] = {
            "yolo_jax": functools.partial(create_train_step_workload, case),
            "eager": functools.partial(torch_training.create_train_step_workload, case, compiled=False),
            "compiled": functools.partial(torch_training.create_train_step_workload, case, compiled=True),
        }
        timings = compare_timings(factories, round_count=3)
        jax_timing = timings["yolo_jax"]
        best_baseline = min(timings["eager"], timings["compiled"], key=lambda timing: timing.seconds)
        yield (
            f"{case.model_name}, head only" if case.head_only else case.model_name,
            str(case.batch_size),
            *(f"{1000 * timing.seconds / case.batch_size:.4g}" for timing in timings.values()),
            f"**{best_baseline.seconds / jax_timing.seconds:.2f}**",
            f"{jax_timing.first_call_seconds:.0f}, {timings['compiled'].first_call_seconds:.0f}",
            f"{jax_timing.peak_gigabytes:.1f}, {best_baseline.peak_gigabytes:.1f}",
            f"{jax_timing.result:.4f}, {best_baseline.result:.4f}",
        )
