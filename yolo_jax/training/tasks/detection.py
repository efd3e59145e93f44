"""Trains a detector on augmented images, in up to three stages. docs/recipe.md explains the stages."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from ml_collections import ConfigDict

from yolo_jax.data.batches import MapDataset, RandomAccessDataset, ResizedImageDataset
from yolo_jax.data.holdout import build_split_membership, exclude_training_images
from yolo_jax.data.samples import Split
from yolo_jax.data.small_objects import choose_tiling
from yolo_jax.data.statistics import compute_aspect_ratio_range
from yolo_jax.data.tiled_split import list_all_tiles
from yolo_jax.detector import Detector, forward, prepare
from yolo_jax.evaluation.matching import DetectionTable
from yolo_jax.evaluation.report import Report, evaluate_detections, validate_has_objects
from yolo_jax.evaluation.split_detection import detect_split
from yolo_jax.models.network import STORED_COLLECTIONS, Variables, get_submodule_variables
from yolo_jax.ops.augment import Augmentation, CropSpec, augment
from yolo_jax.ops.boxes import Objects
from yolo_jax.reports.evaluation_report import draw_detections
from yolo_jax.runtime import distributed
from yolo_jax.training.config.schema import ALL
from yolo_jax.training.custom_components import CustomComponents
from yolo_jax.training.initialization import Initializer
from yolo_jax.training.tasks.base import (
    DUMMY_EXAMPLE_COUNT,
    EvalResult,
    Metrics,
    Stage,
    Task,
    compute_mean_over_examples,
)
from yolo_jax.training.tasks.detection_loss import DetectionLoss
from yolo_jax.training.tasks.distillation import TEACHER_COLLECTION, FeatureDistillation
from yolo_jax.training.tasks.interpolation import (
    INITIAL_COLLECTION,
    add_initial_copy,
    compute_selection_margins,
    interpolate_variables,
)
from yolo_jax.training.training_data import TrainingData
from yolo_jax.training.trunk_info import TrunkInfo
from yolo_jax.weights.model_file import get_model_shapes
from yolo_jax.weights.transfer import select_classes

logger = logging.getLogger(__name__)

CANVAS_OVERSAMPLING = 1.2  # Decoded pixels per input pixel, so that zooming in still shows detail.
MAX_VAL_LOSS_IMAGES = 256  # The validation loss needs a second forward pass, so it uses an evenly spaced subset.
TENSORBOARD_IMAGE_COUNT = 4


def build_stages(config: ConfigDict, trunk_info: TrunkInfo) -> tuple[Stage, ...]:
    """Returns the stages of a resolved config that have any steps."""
    imitate, crops, whole = config.stages.imitate, config.stages.crops, config.stages.whole
    initial_steps = imitate.steps + crops.steps
    stages = [
        Stage("imitate", 0, imitate.steps, imitate.input_size, imitate.scale, trains_output=False),
        Stage("crops", imitate.steps, crops.steps, crops.input_size, crops.scale, crops.freeze),
        Stage("whole", initial_steps, config.steps - initial_steps, config.input_size, 1.0, whole.freeze),
    ]
    always_frozen_count = trunk_info.stage_count if config.freeze == ALL else config.freeze

    def add_frozen_prefixes(stage: Stage) -> Stage:
        frozen_count = max(always_frozen_count, stage.frozen_trunk_stages)
        prefixes = [*trunk_info.list_frozen_prefixes(frozen_count), f"{TEACHER_COLLECTION}/", f"{INITIAL_COLLECTION}/"]
        if not stage.trains_output:
            prefixes.append("params/head/")
        return dataclasses.replace(stage, frozen_trunk_stages=frozen_count, frozen_prefixes=tuple(prefixes))

    return tuple(add_frozen_prefixes(stage) for stage in stages if stage.step_count > 0)


class DetectionTask(Task):
    """Trains a detector, with feature distillation on its trunk if `config.distil.imitate`.

    Attributes:
      data: with `config.tile_size`, its training samples are tiles.
      train_images: the training images, never tiled.
      eval_split: the images that are scored, if any.
      eval_inputs: what the network runs on to score them: `eval_split`, or all of its tiles.
    """

    template: Detector

    def __init__(
        self, config: ConfigDict, data: TrainingData, initializer: Initializer, components: CustomComponents
    ) -> None:
        tiling = choose_tiling(data.train_split, config.tile_size)
        super().__init__(config, data.with_training_tiles(tiling), components.optimizer)
        self.train_images = data.train_split
        self.initializer = initializer
        self.trunk_info = initializer.trunk_info
        self.stages = build_stages(config, self.trunk_info)
        self.augmentation = Augmentation(**config.augment)

        self.split_membership = build_split_membership(
            data.train_split, data.eval_split, data.previous_membership, eval_split=config.eval_split
        )
        self.eval_split: Split | None = None
        self.eval_inputs: Split | None = None
        if data.eval_split:
            self.eval_split = exclude_training_images(data.eval_split, self.split_membership)
            validate_has_objects(self.eval_split)
            self.eval_inputs = list_all_tiles(self.eval_split, tiling)
            self.eval_image_count = len(self.eval_inputs)

        self.template = dataclasses.replace(
            initializer.create_detector_template(config, data.train_split.class_names),
            aspect_ratios=self._get_aspect_ratios(data.train_split),
            split_membership=self.split_membership,
            label_format=data.label_format,
            tiling=tiling,
        )
        self.evaluates_initial_model = initializer.get_detector_of_shared_classes(self.template.class_names) is not None
        self._selection_margins = {config.interpolation: 0.0}
        if config.interpolation < 1 and config.keep == "best" and self.eval_split:
            self._selection_margins = compute_selection_margins(config.interpolation, len(self.eval_split))
        self.eval_model_count = len(self._selection_margins)
        self.detection_loss = DetectionLoss(config, self.template.grid, components.loss_fn)
        self.distillation: FeatureDistillation | None = None
        if config.distil.imitate:
            trunk_channels = self.trunk_info.get_feature_shape(config.input_size)[-1]
            self.distillation = FeatureDistillation(config, trunk_channels, self.data.train_split)

    def _get_aspect_ratios(self, train_images: Split) -> tuple[float, float]:
        """An interpolated model also handles the image shapes that the initial model does."""
        ratios = list(compute_aspect_ratio_range(train_images))
        if self.config.interpolation < 1 and self.initializer.initial_detector:
            ratios += self.initializer.initial_detector.aspect_ratios
        return min(ratios), max(ratios)

    def compute_loss(
        self, stage: Stage, variables: Variables, constants: None, batch: Any, key: PRNGKeyArray
    ) -> tuple[Metrics, Variables]:
        """Augments the batch, applies the trunk and the head, and sums the distillation and detection losses.

        The imitate stage runs no head, so it has only the distillation losses.
        """
        images, objects, *teacher_targets = batch
        augment_key, dropout_key = jax.random.split(key)
        crop = CropSpec(stage.input_size, stage.input_size / (stage.object_scale * self.template.input_size))
        is_full_canvas = stage.name == "whole" and images.shape[1] == stage.input_size
        pixels, objects = augment(augment_key, images, objects, self.augmentation, None if is_full_canvas else crop)
        inputs = self.template.preprocessing.normalize(pixels).astype(self.dtype)
        features, batch_stats = self._apply_trunk(variables, inputs, stage, dropout_key)

        metrics: Metrics = {}
        if self.distillation:
            metrics, features = self.distillation.compute_losses(
                variables, features, teacher_targets[0], objects, augment_key, crop.extent
            )
        total_loss = sum(metrics.values())
        if stage.trains_output:
            output, head_batch_stats = self._apply_submodule("head", variables, features, True, dropout_key)
            batch_stats |= head_batch_stats
            metrics |= self.detection_loss(output, objects)
            total_loss += metrics["loss"]
        return metrics | {"loss": jnp.asarray(total_loss)}, {"batch_stats": batch_stats}

    def _apply_trunk(
        self, variables: Variables, inputs: Array, stage: Stage, dropout_key: PRNGKeyArray
    ) -> tuple[Array, Variables]:
        trunk_key = jax.random.fold_in(dropout_key, 1)
        if self.trunk_info.is_custom:
            return self._apply_submodule("trunk", variables, inputs, not stage.frozen_trunk_stages, trunk_key)
        return self._apply_submodule("trunk", variables, inputs, True, trunk_key, frozen=stage.frozen_trunk_stages)

    def _apply_submodule(
        self, name: str, variables: Variables, inputs: Array, train: bool, dropout_key: PRNGKeyArray, **kwargs: Any
    ) -> tuple[Array, Variables]:
        """Returns the output of the "trunk" or the "head", and its updated batch statistics under `name`."""
        module = getattr(self.template.network, name)
        module_variables = get_submodule_variables(variables, name)
        output, updated_variables = module.apply(
            module_variables, inputs, train, rngs={"dropout": dropout_key}, mutable=["batch_stats"], **kwargs
        )
        return output, {name: updated_variables.get("batch_stats", {})}

    def get_variable_shapes(self) -> Variables:
        shapes = self._add_initial_copy(get_model_shapes(self.template))
        return self.distillation.add_variable_shapes(shapes) if self.distillation else shapes

    def initialize_variables(self) -> Variables:
        variables = self._add_initial_copy(self.initializer.initialize_variables(self.template))
        return self.distillation.add_variables(variables) if self.distillation else variables

    def _add_initial_copy(self, variables: Variables) -> Variables:
        if self.config.interpolation == 1:
            return variables
        frozen_count = min(stage.frozen_trunk_stages for stage in self.stages)
        return add_initial_copy(variables, tuple(self.trunk_info.list_frozen_prefixes(frozen_count)))

    def fill_cache(self) -> None:
        if self.distillation:
            self.distillation.load_teacher_features()

    def precompute(self, variables: Variables) -> None:
        if self.distillation:
            self.distillation.precompute_targets(variables)

    def load_examples(self, stage: Stage) -> RandomAccessDataset:
        dataset = self._load_images(stage)
        if self.distillation is None:
            return dataset
        teacher_targets = self.distillation.targets
        return MapDataset(dataset.object_counts, lambda index: (*dataset[index], teacher_targets[index]))

    def load_dummy_examples(self, stage: Stage) -> RandomAccessDataset:
        dataset = self._load_images(stage)
        teacher_targets = (self.distillation.dummy_targets,) if self.distillation else ()
        object_counts = dataset.object_counts[:DUMMY_EXAMPLE_COUNT]
        return MapDataset(object_counts, lambda index: (*dataset[index], *teacher_targets))

    def _load_images(self, stage: Stage) -> ResizedImageDataset:
        default_size = round(self.template.input_size * min(1, CANVAS_OVERSAMPLING * stage.object_scale))
        canvas_size = self.config.canvas_size or default_size
        resize_method = self.template.preprocessing.resize
        return ResizedImageDataset(self.data.train_split, canvas_size, resize_method, self.config.use_difficult)

    def build_model(self, variables: Variables, thresholds: Mapping[str, Any]) -> Detector:
        """A tied head stays tied: the model file stores its blocks, and `load` expands them."""
        variables = interpolate_variables(variables, self.config.interpolation)
        model_variables = {name: variables[name] for name in STORED_COLLECTIONS if name in variables}
        model_variables["params"] = {name: params for name, params in variables["params"].items() if name != "probe"}
        return dataclasses.replace(self.template, variables=model_variables, **thresholds)

    def evaluate(self, variables: Variables) -> EvalResult:
        """With `config.interpolation` and keep=best, returns the result of the best coefficient."""
        assert self.eval_split is not None
        logger.info("evaluating %s images", f"{len(self.eval_split):,}")
        if self.eval_model_count == 1:
            return self._evaluate_variables(interpolate_variables(variables, self.config.interpolation))

        results = []
        for coefficient, margin in self._selection_margins.items():
            candidate = interpolate_variables(variables, coefficient)
            result = self._evaluate_variables(candidate)
            logger.info("interpolation=%g: mAP %.1f", coefficient, 100 * result.score)
            metrics = {**result.metrics, "interpolation": coefficient}
            model = self.build_model(candidate, result.thresholds)
            results.append(dataclasses.replace(result, metrics=metrics, model=model, margin=margin))
        return max(results, key=lambda result: result.score - result.margin)

    def evaluate_initial_model(self, variables: Variables) -> EvalResult:
        """The initial model is scored and saved with its own input size, grid and tiles, which a run may change."""
        initial_detector = self.initializer.initial_detector
        assert initial_detector is not None
        assert self.eval_split is not None
        if _get_geometry(initial_detector) == _get_geometry(self.template):
            return self._evaluate_variables(interpolate_variables(variables, 0.0))

        detector = select_classes(initial_detector, self.template.class_names)
        result = self._score_detections(detect_split(prepare(detector, self.dtype), self.eval_split))
        settings: dict[str, Any] = {**result.thresholds, "label_format": self.template.label_format}
        model = dataclasses.replace(detector, split_membership=self.split_membership, **settings)
        return dataclasses.replace(result, model=model)

    def _evaluate_variables(self, variables: Variables) -> EvalResult:
        assert self.eval_split is not None
        detections, val_loss = self._run_on_split(variables, self.eval_split)
        return self._score_detections(detections, val_loss=val_loss)

    def _score_detections(self, detections: DetectionTable, **other_metrics: float) -> EvalResult:
        assert self.eval_split is not None
        report = evaluate_detections(detections, self.eval_split)
        return EvalResult(
            score=report.map,
            metrics={"map": report.map, **other_metrics},
            thresholds=self._choose_thresholds(report, self.eval_split),
            report=report,
            scalars={f"ap/{class_name}": ap for class_name, ap in report.ap.items()},
            images=_draw_first_images(report) or {},
        )

    def _run_on_split(self, variables: Variables, split: Split) -> tuple[DetectionTable, float]:
        """Returns the detections on `split`, and the validation loss."""
        detector = prepare(self.build_model(variables, {}), self.dtype)
        assert self.eval_inputs is not None
        dataset = ResizedImageDataset(
            self.eval_inputs,
            detector.input_size,
            detector.preprocessing.resize,
            self.config.use_difficult,
            cache_bytes=0,
        )
        return detect_split(detector, split), self._compute_val_loss(forward, detector, dataset)

    def _compute_val_loss(
        self, apply_fn: Callable[..., Array], weights: Any, dataset: RandomAccessDataset, *static_args: Any
    ) -> float:
        """Returns the mean detection loss of `apply_fn(weights, inputs, *static_args)` on (input, objects) examples."""
        indices = np.linspace(0, len(dataset), min(len(dataset), MAX_VAL_LOSS_IMAGES), endpoint=False).astype(int)
        subset = MapDataset(dataset.object_counts[indices], lambda index: dataset[int(indices[index])])
        return compute_mean_over_examples(
            _compute_image_losses, weights, subset, self.detection_loss, apply_fn, *static_args
        )

    def _choose_thresholds(self, report: Report, split: Split) -> dict[str, float]:
        """Returns the thresholds with the best F1, but never ones tuned on a test split or on training images."""
        assert self.split_membership is not None
        has_training_images = any(self.split_membership.is_train(sample.checksum) for sample in split.samples)
        if "test" in split.name.lower() or has_training_images or not report.threshold.recall:
            return {}
        best = report.threshold
        return {"score_threshold": best.score, "iou_threshold": best.iou, "across_classes": best.across_classes}


def _get_geometry(detector: Detector) -> tuple[Any, ...]:
    """Returns the settings, other than the weights and the classes, that determine a detector's output on an image."""
    return detector.input_size, dataclasses.replace(detector.grid, classes=1), detector.tiling


def _compute_image_losses(
    weights: Any, batch: Any, detection_loss: DetectionLoss, apply_fn: Callable[..., Array], *static_args: Any
) -> Float[Array, " N"]:
    def compute_image_loss(output: Array, objects: Objects) -> Array:
        return detection_loss(output[None], jax.tree.map(lambda field: field[None], objects))["loss"]

    inputs, objects = batch
    return jax.vmap(compute_image_loss)(apply_fn(weights, inputs, *static_args), objects)


@distributed.primary_only
def _draw_first_images(report: Report) -> dict[str, np.ndarray]:
    image_count = min(TENSORBOARD_IMAGE_COUNT, report.images)
    return {f"detections/{index}": np.asarray(draw_detections(report, index)) for index in range(image_count)}
