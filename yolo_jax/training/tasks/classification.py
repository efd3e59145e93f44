"""Pretrains a trunk by classification, as the paper does on ImageNet."""

from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Integer
from ml_collections import ConfigDict

from yolo_jax.data.batches import ResizedImageDataset
from yolo_jax.data.holdout import build_split_membership
from yolo_jax.models.network import LinearProbe, Variables
from yolo_jax.ops.resize import to_unit_range
from yolo_jax.training.tasks.base import EvalResult, compute_mean_over_examples
from yolo_jax.training.tasks.pretraining import PREPROCESSING, PretrainingTask
from yolo_jax.training.training_data import TrainingData


class ClassificationTask(PretrainingTask):
    """A linear layer and then an average pool, which equals the paper's average pool and dense layer."""

    def __init__(self, config: ConfigDict, data: TrainingData, optimizer: optax.GradientTransformation | None) -> None:
        super().__init__(config, data, optimizer, output_channels=len(data.train_split.class_names))
        if data.eval_split:
            self.eval_image_count = len(data.eval_split)
            self.split_membership = build_split_membership(
                data.train_split, data.eval_split, eval_split=config.eval_split
            )

    def compute_output_loss(
        self,
        output: Float[Array, "N h w C"],
        pixels: Float[Array, "N H W 3"],
        labels: Integer[Array, " N"],
        constants: None,
    ) -> Float[Array, ""]:
        return optax.softmax_cross_entropy_with_integer_labels(output.mean((1, 2)), labels).mean()

    def evaluate(self, variables: Variables) -> EvalResult:
        assert self.data.eval_split is not None
        dataset = ResizedImageDataset(self.data.eval_split, self.config.input_size, PREPROCESSING.resize, cache_bytes=0)
        accuracy = compute_mean_over_examples(_is_label_correct, variables, dataset, self.network)
        return EvalResult(accuracy, {"accuracy": accuracy})


def _is_label_correct(variables: Variables, batch: Any, network: LinearProbe) -> Bool[Array, " N"]:
    images, objects = batch
    logits = jnp.asarray(network.apply(variables, PREPROCESSING.normalize(to_unit_range(images))))
    return logits.mean((1, 2)).argmax(-1) == objects.labels[:, 0]
