"""Trains only a detector's head, on cached features of its frozen trunk."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from yolo_jax.data.batches import MapDataset, RandomAccessDataset
from yolo_jax.data.samples import Split
from yolo_jax.detector import PretrainedTrunk
from yolo_jax.evaluation.matching import DetectionTable
from yolo_jax.evaluation.split_detection import detect_inputs
from yolo_jax.inference.pipeline import TiledInput
from yolo_jax.models.network import Head, Variables, get_submodule_variables
from yolo_jax.ops.tiling import count_tiles
from yolo_jax.runtime import devices
from yolo_jax.training.tasks.base import Metrics, Stage
from yolo_jax.training.tasks.detection import DetectionTask
from yolo_jax.training.tasks.feature_cache import FeatureCache, QuantizedFeatures, View


class CachedFeatureTask(DetectionTask):
    """An example is the features and objects of one of `config.cached_views` fixed augmentations of an image."""

    _cache: FeatureCache  # Set by `precompute`.

    def compute_loss(
        self, stage: Stage, variables: Variables, constants: None, batch: Any, key: PRNGKeyArray
    ) -> tuple[Metrics, Variables]:
        features, objects = batch
        output, batch_stats = self._apply_submodule("head", variables, features.dequantize(self.dtype), True, key)
        return self.detection_loss(output, objects), {"batch_stats": batch_stats}

    def fill_cache(self) -> None:
        self.precompute(self.initialize_variables())

    def precompute(self, variables: Variables) -> None:
        """Fills the cache for the evaluation split too, so that a lack of disk space is reported before any work."""
        # Copied to the host, because the train step donates the state's buffers.
        trunk_variables = jax.device_get(get_submodule_variables(variables, "trunk"))
        self._cache = FeatureCache(
            PretrainedTrunk(trunk_variables, self.trunk_info.module, self.template.preprocessing),
            self.template.input_size,
            devices.resolve_frozen_dtype(self.config.precision),
            self.augmentation,
            self.config.use_difficult,
            self.config.seed,
        )
        eval_views = [View(self.eval_inputs, 0)] if self.eval_inputs else []
        self._cache.fill(self._list_train_views() + eval_views)

    def _list_train_views(self) -> list[View]:
        view_count = self.config.cached_views if self.augmentation.enabled else 1
        return [View(split, view_index) for view_index in range(view_count) for split in self.data.train_parts]

    def load_examples(self, stage: Stage) -> RandomAccessDataset:
        return self._cache.open(self._list_train_views())

    def load_dummy_examples(self, stage: Stage) -> RandomAccessDataset:
        shape = self.trunk_info.get_feature_shape(self.template.input_size)
        features = QuantizedFeatures(np.zeros(shape, np.int8), np.ones((1, 1, shape[-1]), np.float32))
        image_examples = super().load_dummy_examples(stage)
        return MapDataset(image_examples.object_counts, lambda index: (features, image_examples[index][1]))

    def _run_on_split(self, variables: Variables, split: Split) -> tuple[DetectionTable, float]:
        assert self.eval_inputs is not None
        dataset = self._cache.open([View(self.eval_inputs, 0)])
        head, head_variables = self.template.network.head, get_submodule_variables(variables, "head")
        tiling = self.template.tiling
        image_sizes = [sample.size for sample in split.samples if sample.size]  # The audit sets every sample's size.
        first_rows = np.cumsum([0, *(count_tiles(image_size, tiling) for image_size in image_sizes)])

        def load_input(index: int) -> TiledInput:
            if not tiling:
                return TiledInput(image_sizes[index], [dataset[index][0]])
            features = (dataset[row][0] for row in range(first_rows[index], first_rows[index + 1]))
            return TiledInput.from_tiling(image_sizes[index], features, tiling)

        detections = detect_inputs(apply_head, head_variables, load_input, split, head.grid, head)
        return detections, self._compute_val_loss(apply_head, head_variables, dataset, head)


def apply_head(variables: Variables, features: QuantizedFeatures, head: Head) -> Float[Array, "N S S depth"]:
    """Returns the head's output at inference, on a batch of cached features."""
    output: Any = head.apply(variables, features.dequantize("float32"))
    return output
