"""The interface between the training loop and what it trains."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from ml_collections import ConfigDict

from yolo_jax.data.audit import compute_fingerprint
from yolo_jax.data.batches import RandomAccessDataset
from yolo_jax.evaluation.report import Report
from yolo_jax.inference.batching import choose_batch_size, map_batches
from yolo_jax.models.network import Variables
from yolo_jax.models.trunks import TRUNKS
from yolo_jax.ops.split_membership import SplitMembership
from yolo_jax.runtime import devices, distributed
from yolo_jax.runtime.threads import prefetch_map
from yolo_jax.training.optimizer import ConfiguredOptimizer, CustomOptimizer, Optimizer
from yolo_jax.training.training_data import TrainingData
from yolo_jax.weights.model_file import CUSTOM_TRUNK, Model

Metrics = dict[str, Array]  # Means over a batch. "loss" is the one that is minimized.
DUMMY_EXAMPLE_COUNT = 64


@dataclasses.dataclass(frozen=True)
class Stage:
    """A training stage: consecutive steps that share one compiled train step.

    Attributes:
      name: "imitate", "crops" or "whole" for a detector, and otherwise the task's name.
      first_step: the number of steps before it.
      step_count: its length.
      input_size: the side of the network's input, in pixels.
      object_scale: the size of objects in that input, relative to their size at inference.
      frozen_trunk_stages: the number of leading trunk stages (layer groups) that are frozen, with their statistics.
      frozen_prefixes: the path prefixes of all variables that it does not train.
      trains_output: false in the distillation-only stage, during which the model is not evaluated.
    """

    name: str
    first_step: int
    step_count: int
    input_size: int
    object_scale: float = 1.0
    frozen_trunk_stages: int = 0
    frozen_prefixes: tuple[str, ...] = ()
    trains_output: bool = True

    @property
    def end_step(self) -> int:
        return self.first_step + self.step_count


@dataclasses.dataclass(frozen=True)
class EvalResult:
    """The result of one evaluation.

    Attributes:
      score: the value that `keep=best` maximizes.
      metrics: entries for the log row, including the score under its name.
      thresholds: fields to set on a detector that is saved with these weights.
      report: a detector's full evaluation.
      scalars, images: further TensorBoard summaries, by tag.
      model: the model that was scored, if it is not what `Task.build_model` returns for the run's variables.
      margin: the amount by which `score` must exceed another result's for `keep=best` to prefer it.
    """

    score: float
    metrics: Mapping[str, float]
    thresholds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    report: Report | None = None
    scalars: Mapping[str, float] = dataclasses.field(default_factory=dict)
    images: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    model: Model | None = None
    margin: float = 0.0


class Task(abc.ABC):
    """A run's model, data and objective.

    Attributes:
      config: the resolved config.
      data: the audited splits.
      stages: in order. Each starts where the one before ends.
      template: the model that is saved, without variables.
      optimizer: updates the trainable parameters.
      dtype: the compute dtype of the train step.
      eval_image_count: the images that `evaluate` reads, or 0 if the run has no evaluation.
      eval_model_count: the models that `evaluate` compares.
      evaluates_initial_model: whether keep=best evaluates step 0, because the initial model knows some classes.
      split_membership: the training and held-out images, which later runs and evaluations keep apart.
      constants: arrays that `compute_loss` needs, and that are neither trained nor saved.
    """

    stages: tuple[Stage, ...]
    template: Model
    eval_image_count: int = 0
    eval_model_count: int = 1
    evaluates_initial_model: bool = False
    split_membership: SplitMembership | None = None
    constants: Any = None

    def __init__(self, config: ConfigDict, data: TrainingData, optimizer: optax.GradientTransformation | None) -> None:
        self.config = config
        self.data = data
        self.optimizer: Optimizer = (
            ConfiguredOptimizer(config.optimizer, config.steps) if optimizer is None else CustomOptimizer(optimizer)
        )
        # On cached features, a step runs only the head, which is convolutional.
        trunk = config.network.trunk
        is_convolutional = bool(config.cached_views) or trunk == CUSTOM_TRUNK or TRUNKS[trunk].is_convolutional
        self.dtype = devices.resolve_training_dtype(config.precision, is_convolutional)

    @abc.abstractmethod
    def get_variable_shapes(self) -> Variables:
        """Returns the tree of all variables, with shapes and dtypes as leaves."""

    @abc.abstractmethod
    def initialize_variables(self) -> Variables:
        """Returns the variables at step 0."""

    @abc.abstractmethod
    def load_examples(self, stage: Stage) -> RandomAccessDataset:
        """Returns the training examples of `stage`. `precompute` has been called."""

    @abc.abstractmethod
    def load_dummy_examples(self, stage: Stage) -> RandomAccessDataset:
        """Returns a few examples for timing a step, with zeros for whatever `precompute` would provide."""

    @abc.abstractmethod
    def compute_loss(
        self, stage: Stage, variables: Variables, constants: Any, batch: Any, key: PRNGKeyArray
    ) -> tuple[Metrics, Variables]:
        """Returns one batch's metrics, including "loss", and the updated batch statistics. It is traced."""

    @abc.abstractmethod
    def build_model(self, variables: Variables, thresholds: Mapping[str, float]) -> Model:
        """Returns the model to save, without the variables that only training needs."""

    def evaluate(self, variables: Variables) -> EvalResult:
        """Evaluates on the held-out split. It is called only if `eval_image_count` is not 0."""
        raise NotImplementedError

    def evaluate_initial_model(self, variables: Variables) -> EvalResult:
        """Evaluates the model that `config.start` names, if `evaluates_initial_model`. `variables` are at step 0."""
        raise NotImplementedError

    def fill_cache(self) -> None:  # noqa: B027 (optional)
        """Computes the features that are cached on disk, which may take minutes."""

    def precompute(self, variables: Variables) -> None:  # noqa: B027 (optional)
        """Prepares what `load_examples` needs, given the initial or restored variables."""

    def compute_data_fingerprint(self) -> str:
        """Returns a hash of the images and labels, which must not change when the run resumes."""
        return compute_fingerprint([*self.data.train_parts, *self.data.eval_parts])

    def get_stage(self, completed_steps: int) -> Stage:
        """Returns the stage that the train state belongs to after `completed_steps` steps."""
        return next((stage for stage in self.stages if completed_steps <= stage.end_step), self.stages[-1])

    def count_pixels(self, completed_steps: int) -> int:
        """Returns the input pixels of the first `completed_steps` steps, per image of a batch."""
        return sum(
            min(max(completed_steps - stage.first_step, 0), stage.step_count) * stage.input_size**2
            for stage in self.stages
        )

    def get_schedule_step(self, stage: Stage, stage_step: Array) -> Float[Array, ""]:
        """Returns the progress from 0 to `config.steps`, with each step weighted by its pixel count."""
        total_steps = self.config.steps
        total_pixels = self.count_pixels(total_steps)
        stage_start = self.count_pixels(stage.first_step) * total_steps / total_pixels
        return stage_start + stage_step * (stage.input_size**2 * total_steps / total_pixels)


def compute_mean_over_examples(
    function: Callable[..., Array], weights: Any, dataset: RandomAccessDataset, *static_args: Any
) -> float:
    """Returns the mean of `function(weights, batch, *static_args)`, which gives one value per example.

    Each process computes a shard of `dataset`, and all get the result.
    """
    local_indices = distributed.get_local_shard(range(len(dataset)))
    batch_size = choose_batch_size(len(local_indices))
    examples = prefetch_map(dataset.__getitem__, local_indices, 2 * batch_size)
    results = map_batches(function, weights, enumerate(examples), batch_size, *static_args)
    return sum(distributed.all_gather_object(sum(float(value) for _, value in results))) / len(dataset)
