"""Wraps the training step of yolo_jax as a workload, with the paper's loss and SGD.

It starts from the same weights and batch as baselines/torch_training.py, so the first losses must agree. It also
augments, clips the gradient and checks for non-finite values, which the baseline does not.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

import yolo_jax as yj
from benchmarks.timing import Workload
from benchmarks.workloads import ARCHITECTURES, create_benchmark_model, create_random_images, create_random_objects
from yolo_jax.runtime import devices
from yolo_jax.runtime.workspace import add_workspace
from yolo_jax.training.config import load_config
from yolo_jax.training.config.resolve import resolve_config
from yolo_jax.training.custom_components import CustomComponents
from yolo_jax.training.initialization import Initializer
from yolo_jax.training.step import create_train_state, make_train_step
from yolo_jax.training.tasks.base import Task
from yolo_jax.training.tasks.feature_cache import QuantizedFeatures
from yolo_jax.training.train import build_task
from yolo_jax.training.training_data import TrainingData

SGD_OVERRIDES = {"start": "random", "eval_split": "", "optimizer.learning_rate": 5e-3, "optimizer.clip_norm": 20}
# Every augmentation is computed, but leaves the pixels unchanged.
IDENTITY_AUGMENTATION = {
    "augment.jitter": 1e-9,
    "augment.mirror": False,
    "augment.saturation": 1 + 1e-9,
    "augment.exposure": 1 + 1e-9,
}


class TrainingCase(NamedTuple):
    """A training step to time.

    `model_name` is a key of `ARCHITECTURES`. With `head_only`, the input is cached features of a frozen trunk.
    """

    model_name: str
    batch_size: int
    dtype: str = "float32"
    head_only: bool = False


def create_random_features(detector: yj.Detector, batch_size: int) -> QuantizedFeatures:
    """Returns a batch in the format of the feature cache. It is the same on every call."""
    shape = (batch_size, *detector.network.trunk.get_feature_shape(detector.input_size))
    values = np.random.default_rng(0).integers(-127, 128, shape, np.int8)
    return QuantizedFeatures(values, np.full((batch_size, 1, 1, shape[-1]), 0.02, np.float32))


def create_train_step_workload(case: TrainingCase) -> Workload:
    """Returns a function that runs one step on one device, and returns the loss."""
    detector = create_benchmark_model(case.model_name)
    task = _create_task(case, detector)
    (stage,) = task.stages
    mesh = devices.create_batch_mesh(jax.devices()[:1])
    train_step = add_workspace(make_train_step(task, stage, mesh), mesh)
    state = jax.device_put(create_train_state(task, stage, detector.variables), devices.get_replicated_sharding(mesh))

    if case.head_only:
        inputs: object = create_random_features(detector, case.batch_size)
    else:
        inputs = create_random_images(case.batch_size, detector.input_size)
    batch = jax.device_put((inputs, create_random_objects(case.batch_size)), devices.get_batch_sharding(mesh))

    def run_step() -> float:
        nonlocal state
        state, metrics = jax.block_until_ready(train_step(state, task.constants, batch, np.int32(0)))
        return float(metrics["loss"])

    return run_step


def _create_task(case: TrainingCase, detector: yj.Detector) -> Task:
    overrides = ARCHITECTURES[case.model_name].get_config_overrides() | SGD_OVERRIDES | IDENTITY_AUGMENTATION
    overrides |= {"batch_size": case.batch_size, "steps": 1000, "precision": case.dtype, "network.dropout": 0}
    if case.head_only:
        overrides |= {"freeze": "all", "cached_views": 1}
    config = load_config("voc_paper", overrides)
    # A task needs a split, although the step never reads it.
    split = dataclasses.replace(yj.open_dataset("demo").split("train[:8]"), class_names=detector.class_names)
    initializer = Initializer(config, detector)
    return build_task(
        resolve_config(config, split, initializer), TrainingData([split]), initializer, CustomComponents()
    )
