"""Calculates the time of configs/voc.py on 1, 8 and 64 accelerators from its compiled steps. It needs no accelerator.

    python -m benchmarks.device_scaling

It prints the tables of docs/scaling.md, which explains the model. Compiling takes several minutes.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.compiled_steps import StepCost, compute_step_cost, create_voc_task, use_accelerator_lowerings
from benchmarks.tables import Rows, print_table
from yolo_jax.training.config.resolve import ACCELERATOR_BATCH_SIZE, MIN_BATCH_SIZE_PER_DEVICE
from yolo_jax.training.tasks.base import Task

DEVICE_COUNTS = (1, 8, 64)
STAGE_NAMES = ("imitate", "crops", "whole")
RECIPE_OVERRIDES: dict[str, dict[str, object]] = {
    "voc": {},
    "voc_paper": {"start": "random", "network.batch_norm": True},
}
# On one H200 at batch size 64, from docs/accelerators.md, by recipe and stage.
MEASURED_IMAGES_PER_SECOND = {("voc", "imitate"): 7000, ("voc", "crops"): 5200, ("voc_paper", "whole"): 2860}


class Interconnect(NamedTuple):
    bytes_per_second: float
    seconds_per_collective: float


# Assumed, not measured: two thirds of the nominal rate of NVLink 4, and of a host's eight 400 Gbit/s network links.
DEVICES_PER_HOST = 8
WITHIN_HOST = Interconnect(300e9, 10e-6)
BETWEEN_HOSTS = Interconnect(270e9, 30e-6)


@functools.cache
def get_task(recipe: str, batch_size: int) -> Task:
    return create_voc_task(recipe, RECIPE_OVERRIDES[recipe] | {"batch_size": batch_size, "precision": "bfloat16"})


@functools.cache
def get_cost(recipe: str, stage_name: str, batch_size: int, device_count: int) -> StepCost:
    task = get_task(recipe, batch_size)
    (stage,) = (stage for stage in task.stages if stage.name == stage_name)
    return compute_step_cost(task, stage, device_count)


def get_default_batch_size(device_count: int) -> int:
    return max(ACCELERATOR_BATCH_SIZE, MIN_BATCH_SIZE_PER_DEVICE * device_count)


def fit_compute_seconds() -> np.poly1d:
    """Returns the least-squares line from a device's FLOPs to its step time, through the measured steps."""
    flops = [get_cost(*key, ACCELERATOR_BATCH_SIZE, 1).flops for key in MEASURED_IMAGES_PER_SECOND]
    seconds = [ACCELERATOR_BATCH_SIZE / rate for rate in MEASURED_IMAGES_PER_SECOND.values()]
    return np.poly1d(np.polyfit(flops, seconds, 1))


def estimate_step_seconds(cost: StepCost) -> tuple[float, float]:
    """Returns the step time without and with the latency of every collective. No transfer overlaps any computation."""
    seconds, latency_seconds = float(fit_compute_seconds()(cost.flops)), 0.0
    for collective in cost.collectives:
        link = WITHIN_HOST if collective.group_size <= DEVICES_PER_HOST else BETWEEN_HOSTS
        seconds += collective.get_sent_bytes() / link.bytes_per_second
        latency_seconds += link.seconds_per_collective
    return seconds, seconds + latency_seconds


def generate_calibration_rows() -> Rows:
    line = fit_compute_seconds()
    yield "Step on one H200", "GFLOP", "Measured, ms", f"{1e3 * line[0]:.1f} ms + {1e15 * line[1]:.2f} ms per TFLOP"
    for (recipe, stage_name), rate in MEASURED_IMAGES_PER_SECOND.items():
        flops = get_cost(recipe, stage_name, ACCELERATOR_BATCH_SIZE, 1).flops
        milliseconds = 1e3 * ACCELERATOR_BATCH_SIZE / rate, 1e3 * line(flops)
        yield f"`{recipe}.py`, `{stage_name}`", f"{flops / 1e9:,.0f}", *(f"{value:.1f}" for value in milliseconds)


def generate_balance_rows(device_count: int = 8) -> Rows:
    batch_size = get_default_batch_size(device_count)
    yield "Stage", "GFLOP on one device", f"On each of {device_count}", "Ratio to an even split", "Arguments, MB"
    for stage_name in STAGE_NAMES:
        single, sharded = (get_cost("voc", stage_name, batch_size, count) for count in (1, device_count))
        yield (
            f"`{stage_name}`",
            f"{single.flops / 1e9:,.0f}",
            f"{sharded.flops / 1e9:,.0f}",
            f"**{device_count * sharded.flops / single.flops:.2f}**",
            f"{single.argument_bytes / 1e6:,.0f} to {sharded.argument_bytes / 1e6:,.0f}",
        )


def generate_time_rows() -> Rows:
    yield "Devices", "Batch", "Stage", "Steps", "GFLOP", "MB sent", "Collectives", "Step, ms", "Minutes"
    for device_count in DEVICE_COUNTS:
        batch_size, total_minutes = get_default_batch_size(device_count), np.zeros(2)
        for stage in get_task("voc", batch_size).stages:
            cost = get_cost("voc", stage.name, batch_size, device_count)
            step_seconds = np.array(estimate_step_seconds(cost))
            minutes = stage.step_count * step_seconds / 60
            total_minutes += minutes
            sent_bytes = sum(collective.get_sent_bytes() for collective in cost.collectives)
            counts = stage.step_count, cost.flops / 1e9, sent_bytes / 1e6, len(cost.collectives)
            yield (
                *(str(device_count), f"{batch_size:,}", f"`{stage.name}`"),
                *(f"{count:,.0f}" for count in counts),
                *map(format_range, (1e3 * step_seconds, minutes)),
            )
        yield f"**{device_count}**", "", "**Total**", *[""] * 5, f"**{format_range(total_minutes)}**"


def format_range(bounds: np.ndarray) -> str:
    return " to ".join(dict.fromkeys(f"{bound:.1f}" for bound in bounds))


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(DEVICE_COUNTS))
    jax.config.update("jax_enable_compilation_cache", False)  # A cache hit would write no HLO to count.
    with use_accelerator_lowerings():
        for generate_rows in (generate_balance_rows, generate_calibration_rows, generate_time_rows):
            print_table(generate_rows)
            print()


if __name__ == "__main__":
    main()
