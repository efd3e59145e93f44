"""Compiles training steps for several CPU devices from abstract shapes, and counts each device's work. Nothing runs."""

import contextlib
import dataclasses
import itertools
import math
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np

import yolo_jax as yj
from yolo_jax.data.batches import stack_examples
from yolo_jax.runtime import devices
from yolo_jax.training.config import load_config
from yolo_jax.training.config.resolve import resolve_config
from yolo_jax.training.custom_components import CustomComponents
from yolo_jax.training.initialization import Initializer
from yolo_jax.training.step import get_train_state_shapes, make_train_step
from yolo_jax.training.tasks.base import Stage, Task
from yolo_jax.training.train import build_task
from yolo_jax.training.training_data import TrainingData

# Of VOC 2007 + 2012 trainval.
IMAGE_COUNT = 16_551
CLASS_COUNT = 20
MAX_OBJECT_COUNT = 56

COLLECTIVE_PATTERN = re.compile(r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)\((.*)")
ARRAY_PATTERN = re.compile(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


class Collective(NamedTuple):
    """An HLO collective, with the size of its result on one device, and the number of devices in each of its groups."""

    kind: str
    result_bytes: int
    group_size: int

    def get_sent_bytes(self) -> float:
        """Returns the bytes that each device sends, in a ring algorithm."""
        if self.kind == "collective-permute":
            return self.result_bytes
        factor = {"all-reduce": 2, "reduce-scatter": self.group_size}.get(self.kind, 1)
        return factor * self.result_bytes * (self.group_size - 1) / self.group_size


class StepCost(NamedTuple):
    """One device's floating-point operations and collectives in a step, and the bytes of its arguments."""

    flops: float
    collectives: list[Collective]
    argument_bytes: int


def create_voc_task(config_name: str, overrides: Mapping[str, Any]) -> Task:
    """Returns a recipe's task on a synthetic split of VOC's size, so that `auto` options resolve as on VOC."""
    config = load_config(config_name, {"eval_split": "", **overrides})
    split = yj.open_dataset("demo").split("train[:8]")
    samples = tuple(itertools.islice(itertools.cycle(split.samples), IMAGE_COUNT))
    split = dataclasses.replace(split, samples=samples, class_names=tuple(map(str, range(CLASS_COUNT))))
    initializer = Initializer(config, None)
    return build_task(
        resolve_config(config, split, initializer), TrainingData([split]), initializer, CustomComponents()
    )


@contextlib.contextmanager
def use_accelerator_lowerings() -> Iterator[None]:
    """Makes the CPU compile what an accelerator runs: XLA's convolution, and Muon's direct iteration."""

    def call_default(*args: Any, default: Callable[..., Any], **_: Any) -> Any:
        return default(*args)

    jax.clear_caches()
    with mock.patch.object(jax.lax, "platform_dependent", call_default):
        yield
    jax.clear_caches()


def compute_step_cost(task: Task, stage: Stage, device_count: int) -> StepCost:
    """Compiles the step of `stage` for `device_count` devices."""
    example = stack_examples([task.load_dummy_examples(stage)[0]], MAX_OBJECT_COUNT)
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((task.config.batch_size, *x.shape[1:]), x.dtype), example)
    train_step = make_train_step(task, stage, devices.create_batch_mesh(jax.devices()[:device_count]))
    lowered = train_step.lower(get_train_state_shapes(task, stage), task.constants, batch, np.int32(0))  # type: ignore[attr-defined]
    with tempfile.TemporaryDirectory() as directory:
        # Collectives are read directly after partitioning, because the CPU backend later widens bfloat16 to float32.
        dump_options = {"xla_dump_to": directory, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        compiled = lowered.compile({"xla_backend_optimization_level": 0, **dump_options})
        hlo = "".join(path.read_text() for path in Path(directory).glob("*after_spmd-partitioning*.txt"))
    argument_bytes = compiled.memory_analysis().argument_size_in_bytes
    return StepCost(compiled.cost_analysis()["flops"], parse_collectives(hlo, device_count), argument_bytes)


def parse_collectives(hlo: str, device_count: int) -> list[Collective]:
    """Returns the collectives in the text of a partitioned HLO module."""
    collectives = []
    for result_type, kind, attributes in COLLECTIVE_PATTERN.findall(hlo):
        result_bytes = sum(
            int(bits or 8) // 8 * math.prod(int(size) for size in shape.split(",") if size)
            for bits, shape in ARRAY_PATTERN.findall(result_type)
        )
        explicit_group = re.search(r"replica_groups=\{\{([\d,]+)\}", attributes)  # Only `DeviceGroup` makes subgroups.
        group_size = len(explicit_group[1].split(",")) if explicit_group else device_count
        collectives.append(Collective(kind, result_bytes, group_size))
    return collectives
