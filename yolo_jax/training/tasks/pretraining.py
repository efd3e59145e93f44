"""The base of the two pretraining tasks: a trunk with a linear probe, trained on augmented images."""

import abc
from collections.abc import Mapping
from typing import Any

import jax
import optax
from jaxtyping import Array, Float, Integer, PRNGKeyArray
from ml_collections import ConfigDict

from yolo_jax.data.audit import compute_fingerprint
from yolo_jax.data.batches import RandomAccessDataset, ResizedImageDataset
from yolo_jax.detector import PretrainedTrunk
from yolo_jax.models.network import (
    LinearProbe,
    Variables,
    get_submodule_variables,
    get_variable_shapes,
    initialize_variables,
)
from yolo_jax.ops.augment import Augmentation, augment
from yolo_jax.ops.preprocessing import Preprocessing
from yolo_jax.training.initialization import create_trunk
from yolo_jax.training.tasks.base import DUMMY_EXAMPLE_COUNT, Metrics, Stage, Task
from yolo_jax.training.training_data import TrainingData

PREPROCESSING = Preprocessing()


class PretrainingTask(Task):
    """Trains a trunk through a linear probe with `output_channels` outputs per position. Only the trunk is saved."""

    def __init__(
        self,
        config: ConfigDict,
        data: TrainingData,
        optimizer: optax.GradientTransformation | None,
        output_channels: int,
    ) -> None:
        trunk = create_trunk(config)
        trunk.validate_input_size(config.input_size)
        super().__init__(config, data, optimizer)
        self.network = LinearProbe(trunk, output_channels)
        self.template = PretrainedTrunk({}, trunk, PREPROCESSING)
        self.stages = (Stage(config.task, 0, config.steps, config.input_size),)
        self.augmentation = Augmentation(**config.augment)

    @abc.abstractmethod
    def compute_output_loss(
        self,
        output: Float[Array, "N h w C"],
        pixels: Float[Array, "N H W 3"],
        labels: Integer[Array, " N"],
        constants: Any,
    ) -> Float[Array, ""]:
        """Returns the mean loss of the probe's `output` on the augmented `pixels`."""

    def compute_loss(
        self, stage: Stage, variables: Variables, constants: Any, batch: Any, key: PRNGKeyArray
    ) -> tuple[Metrics, Variables]:
        images, objects = batch
        pixels, _ = augment(key, images, objects, self.augmentation)
        inputs = PREPROCESSING.normalize(pixels).astype(self.dtype)
        output, updated_variables = self.network.apply(variables, inputs, train=True, mutable=["batch_stats"])
        loss = self.compute_output_loss(output, pixels, objects.labels[:, 0], constants)
        return {"loss": loss}, dict(updated_variables)

    def get_variable_shapes(self) -> Variables:
        return get_variable_shapes(self.network, self.config.input_size)

    def initialize_variables(self) -> Variables:
        return initialize_variables(self.network, jax.random.key(self.config.seed), self.config.input_size)

    def load_examples(self, stage: Stage) -> RandomAccessDataset:
        return ResizedImageDataset(self.data.train_split, stage.input_size, PREPROCESSING.resize)

    def load_dummy_examples(self, stage: Stage) -> RandomAccessDataset:
        split = self.data.train_split.take(DUMMY_EXAMPLE_COUNT)
        return ResizedImageDataset(split, stage.input_size, PREPROCESSING.resize)

    def build_model(self, variables: Variables, thresholds: Mapping[str, float]) -> PretrainedTrunk:
        return PretrainedTrunk(get_submodule_variables(variables, "trunk"), self.network.trunk, PREPROCESSING)

    def compute_data_fingerprint(self) -> str:
        """Pretraining runs store the fingerprint of the concatenated splits, not of their parts."""
        return compute_fingerprint([split for split in (self.data.train_split, self.data.eval_split) if split])
