"""Measures the rate at which the host assembles training batches, and extrapolates it to 16 cores."""

import math
import time

import yolo_jax as yj
from benchmarks.cpu.context import Context
from benchmarks.tables import Rows
from yolo_jax.data.batches import ResizedImageDataset, get_batch_indices, stack_examples
from yolo_jax.runtime.threads import CPU_COUNT, prefetch_map

PACKAGES = ("pillow",)
BATCH_SIZE = 64
INPUT_SIZE = 448
TARGET_CORE_COUNT = 16


def measure_images_per_second(dataset: ResizedImageDataset, thread_count: int, epoch_count: int) -> float:
    """Times the work of `yj.create_batches`, which has no options for the thread count and the cache size."""

    def load_batch(step: int) -> None:
        indices = get_batch_indices(len(dataset), BATCH_SIZE, seed=0, step=step)
        stack_examples([dataset[index] for index in indices])

    step_count = math.ceil(epoch_count * len(dataset) / BATCH_SIZE)
    start_time = time.perf_counter()
    for _ in prefetch_map(load_batch, range(step_count), buffer_size=thread_count, thread_count=thread_count):
        pass
    return step_count * BATCH_SIZE / (time.perf_counter() - start_time)


def extrapolate_rate(serial_rate: float, parallel_rate: float) -> float:
    """Returns the rate on `TARGET_CORE_COUNT` cores by Amdahl's law, given those on 1 and on `CPU_COUNT` threads."""
    serial_fraction = (CPU_COUNT * serial_rate / parallel_rate - 1) / max(1, CPU_COUNT - 1)
    serial_fraction = min(1, max(0, serial_fraction))
    return serial_rate / (serial_fraction + (1 - serial_fraction) / TARGET_CORE_COUNT)


def generate_rows(context: Context) -> Rows:
    yield "Images per second", "1 thread", f"{CPU_COUNT} threads", f"Extrapolated to {TARGET_CORE_COUNT}"
    image_count = 8 if context.dry_run else 1024
    split = yj.open_dataset(context.voc_directory).split(f"trainval[:{image_count}]")
    uncached_dataset = ResizedImageDataset(split, INPUT_SIZE, "antialiased", cache_bytes=0)
    cached_dataset = ResizedImageDataset(split, INPUT_SIZE, "antialiased")
    measure_images_per_second(cached_dataset, CPU_COUNT, epoch_count=1)  # Fills the cache.

    cases = [("Decoded from JPEG (first epoch)", uncached_dataset, 1), ("Cached (later epochs)", cached_dataset, 8)]
    for description, dataset, epoch_count in cases:
        serial_rate = max(measure_images_per_second(dataset, 1, epoch_count) for _ in range(2))
        parallel_rate = max(measure_images_per_second(dataset, CPU_COUNT, epoch_count) for _ in range(2))
        rates = serial_rate, parallel_rate, extrapolate_rate(serial_rate, parallel_rate)
        yield description, *(f"{rate:,.0f}" for rate in rates)
