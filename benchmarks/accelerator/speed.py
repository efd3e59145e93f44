"""Times the paper's network in bfloat16, against PyTorch with autocast, channels last and `torch.compile`."""

import functools
import time
from typing import Any

import jax
import numpy as np

import yolo_jax as yj
from benchmarks.accelerator.context import AcceleratorContext
from benchmarks.cli import run_train_command
from benchmarks.tables import Rows
from benchmarks.timing import Workload, WorkloadFactory, compare_timings, run_in_subprocess
from benchmarks.train_step import SGD_OVERRIDES, create_train_step_workload
from benchmarks.workloads import ARCHITECTURES, create_benchmark_model, create_random_images, normalize_to_nchw
from yolo_jax.data.batches import ResizedImageDataset
from yolo_jax.training.run.metrics import read_log

MAX_DETECTIONS = 10  # Random weights would give 100 detections in every image; 10 is closer to a real image.


def create_predict_workload(model_name: str, batch_size: int) -> Workload:
    detector = yj.prepare(create_benchmark_model(model_name), "bfloat16")
    images = jax.device_put(create_random_images(batch_size, detector.input_size))
    return lambda: jax.device_get(yj.predict(detector, images, -np.inf, max_detections=MAX_DETECTIONS))


def create_torch_forward_workload(model_name: str, batch_size: int, device: str) -> Workload:
    import torch

    from benchmarks.baselines.torch_model import TorchModel

    torch.backends.cudnn.benchmark = True
    detector = create_benchmark_model(model_name)
    tensor_options: Any = {"device": device, "dtype": torch.bfloat16, "memory_format": torch.channels_last}
    model = TorchModel(detector).eval().requires_grad_(False).to(**tensor_options)
    compiled_model = torch.compile(model, mode="reduce-overhead")
    images = create_random_images(batch_size, detector.input_size)
    inputs = torch.tensor(normalize_to_nchw(images, detector.preprocessing)).to(**tensor_options)
    return lambda: compiled_model(inputs).cpu().numpy()


def generate_speed_rows(context: AcceleratorContext) -> Rows:
    from benchmarks.baselines import torch_training

    yield "Operation", "Batch", "yolo_jax, ms", "Images per second", "`torch.compile`, ms", "Speedup"
    case = context.training_case
    # The keys are (operation, batch_size, library).
    factories: dict[tuple[str, int, str], WorkloadFactory] = {
        ("Training step", case.batch_size, "jax"): functools.partial(create_train_step_workload, case),
        ("Training step", case.batch_size, "torch"): functools.partial(
            torch_training.create_train_step_workload, case, compiled=True, device=context.torch_device
        ),
    }
    for batch_size in (2 * case.batch_size, 1):
        factories["`predict`", batch_size, "jax"] = functools.partial(
            create_predict_workload, case.model_name, batch_size
        )
        factories["`predict`", batch_size, "torch"] = functools.partial(
            create_torch_forward_workload, case.model_name, batch_size, context.torch_device
        )
    timings = compare_timings(factories, compile_in_parallel=True)

    for operation, batch_size in dict.fromkeys(key[:2] for key in factories):
        jax_seconds = timings[operation, batch_size, "jax"].seconds
        torch_seconds = timings[operation, batch_size, "torch"].seconds
        yield (
            operation,
            str(batch_size),
            f"{1000 * jax_seconds:.2f}",
            f"{batch_size / jax_seconds:,.0f}",
            f"{1000 * torch_seconds:.2f}",
            f"{torch_seconds / jax_seconds:.2f}",
        )


def measure_torch_throughput(context: AcceleratorContext, timed_step_count: int) -> float:
    """Returns the images per second of `timed_step_count` training steps, after as many warm-up steps."""
    from benchmarks.baselines.torch_loader import load_batches
    from benchmarks.baselines.torch_training import create_train_step

    case = context.training_case
    split = yj.open_dataset(context.voc_directory).split("trainval")
    dataset = ResizedImageDataset(split, ARCHITECTURES[case.model_name].input_size, "antialiased")
    train_step = create_train_step(case, compiled=True, device=context.torch_device)
    timestamps = []
    for step, batch in enumerate(load_batches(dataset, case.batch_size, 2 * timed_step_count, context.torch_device), 1):
        loss = train_step(*batch)
        if step % timed_step_count == 0:
            loss.item()  # Synchronizes with the device.
            timestamps.append(time.perf_counter())
    start_time, end_time = timestamps
    return timed_step_count * case.batch_size / (end_time - start_time)


def generate_end_to_end_rows(context: AcceleratorContext) -> Rows:
    yield "Training from JPEG files, second half of a run", "Images per second", "Time waiting for data", "Target"
    case = context.training_case
    timed_step_count = 4 if context.dry_run else 100
    overrides = ARCHITECTURES[case.model_name].get_config_overrides() | SGD_OVERRIDES
    overrides |= {"batch_size": case.batch_size, "precision": case.dtype, "report": False}
    overrides |= {"steps": 2 * timed_step_count, "log_every": timed_step_count}
    run_directory = context.work_directory / "run"
    run_train_command("voc_paper", context.voc_directory, run_directory, overrides)
    last_log_row = read_log(run_directory / "log.jsonl")[-1]
    yield "`train`", f"{last_log_row['images_per_second']:,.0f}", f"{last_log_row['data_wait']:.1%}", "3,000; under 5%"

    torch_throughput = run_in_subprocess(measure_torch_throughput, context, timed_step_count)
    yield "PyTorch with a DataLoader", f"{torch_throughput:,.0f}", "", "At most half of `train`"
