"""Feature distillation: through a linear probe, a trunk learns to predict a pretrained teacher's features.

`compute_distillation_loss` is the objective. `FeatureDistillation` adds it to detection training, with targets that are
computed once from labeled images (teacher_targets.py). `DistillationTask` uses it alone, on unlabeled images, with
targets from the teacher's forward pass on each batch.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Integer, PRNGKeyArray
from ml_collections import ConfigDict

from yolo_jax.data.batches import RandomAccessDataset
from yolo_jax.data.samples import Split
from yolo_jax.detector import PretrainedTrunk, get_builtin_trunk
from yolo_jax.errors import UserError
from yolo_jax.models.context import depth_to_space
from yolo_jax.models.network import Variables
from yolo_jax.models.prepare import apply_prepared, prepare_variables
from yolo_jax.ops.augment import Augmentation, CropSpec, augment_feature_maps
from yolo_jax.ops.boxes import Objects
from yolo_jax.ops.grid import Grid
from yolo_jax.ops.loss import yolo_loss
from yolo_jax.ops.loss_variants import LossRule
from yolo_jax.ops.matmul import mixed_precision_einsum
from yolo_jax.ops.resize import resize_images
from yolo_jax.runtime import devices
from yolo_jax.runtime.paths import parse_path
from yolo_jax.training.tasks.base import Metrics
from yolo_jax.training.tasks.feature_cache import NO_AUGMENTATION, FeatureCache, View
from yolo_jax.training.tasks.pretraining import PretrainingTask
from yolo_jax.training.tasks.teacher_targets import TARGET_CHANNELS, Projection, compute_teacher_targets, fit_projection
from yolo_jax.training.training_data import TrainingData
from yolo_jax.weights.hub import HubDownloadError, load_hub_trunk

# These three names are array paths in checkpoints.
TEACHER_COLLECTION = "teacher"  # Holds the projection, so that a resumed run uses the same one.
FEATURE_PROBE = "lesson"
BOX_PROBE = "sides"

PROBE_CHANNELS = {FEATURE_PROBE: TARGET_CHANNELS, BOX_PROBE: 4}
PROBE_REFERENCE_FAN_IN = 64  # A probe's kernel is scaled so that it learns as fast as a layer with this fan-in.
# The auxiliary box regression: every position inside an object's box predicts that box.
BOX_REGRESSION_RULE = LossRule(
    centre=1, size=1, object=0, no_object=0, classes=0, box_error="diou", radius=99, core=1, balance=0.5
)


def compute_distillation_loss(
    student_features: Float[Array, "N H W C"],
    teacher_targets: Float[Array, "N H W C"],
    weights: Float[Array, "N H W 1"] | None = None,
) -> Float[Array, ""]:
    """Returns the mean squared error, optionally weighted by position."""
    squared_errors = (student_features - teacher_targets) ** 2
    if weights is None:
        return squared_errors.mean()
    return (weights * squared_errors).mean() / jnp.maximum(weights.mean(), 1e-6)


def load_teacher(options: ConfigDict) -> PretrainedTrunk:
    """Loads the teacher that `config.distil` names.

    Raises:
      UserError: if its weights cannot be downloaded or read.
    """
    try:
        return load_hub_trunk(options.teacher, parse_path(options.teacher_file) if options.teacher_file else None)
    except HubDownloadError as error:
        raise UserError(
            *error.lines,
            "Alternatives: --config.distil.teacher_file=FILE for a local copy of the teacher, --config.start=FILE for "
            "a pretrained trunk, or --config.start=random, which gives a much lower mAP.",
        ) from error


class FeatureDistillation:
    """Two auxiliary losses on a detector's trunk, which substitute for ImageNet pretraining.

    Through linear probes, each position of the trunk's features predicts a `detail` x `detail` block of two maps with
    `detail` times its resolution: the teacher's features, and the distances to the sides of the enclosing object.

    Attributes:
      targets: each training image's position weights and teacher targets. `precompute_targets` sets it.
      dummy_targets: zeros in the shape of one image's `targets`.
    """

    targets: Float[np.ndarray, "images size size weight_and_channels"]

    def __init__(self, config: ConfigDict, trunk_channels: int, train_split: Split) -> None:
        self._config = config
        self._trunk_channels = trunk_channels
        self._train_split = train_split
        self._teacher = load_teacher(config.distil)
        size, _, self._teacher_channels = get_builtin_trunk(self._teacher).get_feature_shape(config.distil.teacher_size)
        self.dummy_targets = np.zeros((size, size, 1 + TARGET_CHANNELS), np.float16)

    def load_teacher_features(self) -> RandomAccessDataset:
        """Returns the teacher's features and the objects of each training image, filling the disk cache first."""
        dtype = devices.resolve_frozen_dtype(self._config.precision)
        teacher_size = self._config.distil.teacher_size
        cache = FeatureCache(self._teacher, teacher_size, dtype, NO_AUGMENTATION, use_difficult=True, seed=0)
        views = [View(self._train_split, 0)]
        cache.fill(views)
        return cache.open(views)

    def add_variables(self, variables: Variables) -> Variables:
        """Returns a detector's variables with zero-initialized probes and a projection fitted to the teacher."""
        projection = fit_projection(self.load_teacher_features(), len(self._train_split.class_names))
        return self._add_probes_and_projection(variables, projection)

    def add_variable_shapes(self, shapes: Variables) -> Variables:
        """Returns a tree with the shapes that `add_variables` gives, without running the teacher."""
        mean = np.zeros(self._teacher_channels, np.float32)
        matrix = np.zeros((self._teacher_channels, TARGET_CHANNELS), np.float32)
        return self._add_probes_and_projection(shapes, Projection(mean, matrix))

    def _add_probes_and_projection(self, variables: Variables, projection: Projection) -> Variables:
        probes = {}
        for name, channels in PROBE_CHANNELS.items():
            output_count = self._config.distil.detail**2 * channels
            kernel = np.zeros((self._trunk_channels, output_count), np.float32)
            probes[name] = {"kernel": kernel, "bias": np.zeros(output_count, np.float32)}
        return variables | {"params": variables["params"] | {"probe": probes}, TEACHER_COLLECTION: projection._asdict()}

    def precompute_targets(self, variables: Variables) -> None:
        """Sets `targets`, using the projection in `variables`."""
        projection = Projection(**jax.device_get(variables[TEACHER_COLLECTION]))
        self.targets = compute_teacher_targets(self.load_teacher_features(), projection)

    def compute_losses(
        self,
        variables: Variables,
        features: Float[Array, "N h w C"],
        targets: Float[Array, "N size size weight_and_channels"],
        objects: Objects,
        augment_key: PRNGKeyArray,
        crop_extent: float,
    ) -> tuple[Metrics, Float[Array, "N h w C"]]:
        """Computes both auxiliary losses.

        Args:
          variables: those of `add_variables`.
          features: the trunk's output on the augmented images.
          targets: rows of `self.targets`, which cover whole images.
          objects: the augmented objects.
          augment_key, crop_extent: as given to `augment`, so that `targets` are cropped as the pixels were.

        Returns:
          The losses, and the `features` to pass to the head. In the backward pass, the gradient from the head is
          rescaled to the norm of the distillation gradient.
        """
        norm_ratios = (1.0, self._config.distil.extents, 1.0)
        distillation_input, box_input, head_input = balance_gradients(features, norm_ratios)
        student_features = self._apply_probe(variables, FEATURE_PROBE, distillation_input)
        box_output = self._apply_probe(variables, BOX_PROBE, box_input)

        augmentation, crop = Augmentation(**self._config.augment), CropSpec(student_features.shape[1], crop_extent)
        targets = augment_feature_maps(augment_key, targets.astype(jnp.float32), augmentation, crop)
        distillation_loss = compute_distillation_loss(student_features, targets[..., 1:], weights=targets[..., :1])

        # Padded with a confidence and one class, which the rule ignores, to form the output of a one-box grid.
        grid = Grid(box_output.shape[1], boxes=1, classes=1, encoding="sides")
        grid_output = jnp.pad(box_output, ((0, 0), (0, 0), (0, 0), (0, 2)))
        box_loss = yolo_loss(grid_output, objects, grid, BOX_REGRESSION_RULE).total.mean()
        return {"imitation": distillation_loss, "extents": box_loss}, head_input

    def _apply_probe(
        self, variables: Variables, name: str, features: Float[Array, "N h w C"]
    ) -> Float[Array, "N H W channels"]:
        probe = variables["params"]["probe"][name]
        kernel = (PROBE_REFERENCE_FAN_IN / features.shape[-1]) ** 0.5 * probe["kernel"]
        output = mixed_precision_einsum("nyxi,io->nyxo", features, kernel) + probe["bias"][None, None, None]
        return depth_to_space(output, self._config.distil.detail)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def balance_gradients(
    features: Float[Array, "N h w C"], norm_ratios: tuple[float, ...]
) -> tuple[Float[Array, "N h w C"], ...]:
    """Returns one copy of `features` per loss.

    In the backward pass, gradient i is rescaled to `norm_ratios[i]` times the norm of gradient 0; then all are summed.
    """
    return (features,) * len(norm_ratios)


def _balance_gradients_forward(features: Array, norm_ratios: tuple[float, ...]) -> tuple[tuple[Array, ...], None]:
    return balance_gradients(features, norm_ratios), None


def _balance_gradients_backward(norm_ratios: tuple[float, ...], _: None, cotangents: tuple[Array, ...]) -> tuple[Array]:
    gradients = [cotangent.astype(jnp.float32) for cotangent in cotangents]
    norms = [jnp.sqrt(jnp.maximum((gradient**2).sum(), 1e-20)) for gradient in gradients]
    total = sum(
        gradient * (ratio * norms[0] / norm)
        for gradient, ratio, norm in zip(gradients, norm_ratios, norms, strict=True)
    )
    return (jnp.asarray(total, cotangents[0].dtype),)


balance_gradients.defvjp(_balance_gradients_forward, _balance_gradients_backward)


class DistillationTask(PretrainingTask):
    """Pretrains a trunk by feature distillation alone. `constants` are the teacher's weights."""

    def __init__(self, config: ConfigDict, data: TrainingData, optimizer: optax.GradientTransformation | None) -> None:
        options = config.distil
        self._teacher = load_teacher(options)
        teacher_channels = get_builtin_trunk(self._teacher).get_feature_shape(options.teacher_size)[-1]
        super().__init__(config, data, optimizer, output_channels=options.detail**2 * teacher_channels)
        self._teacher_dtype = devices.resolve_frozen_dtype(config.precision)
        self.constants = prepare_variables(
            self._teacher.trunk, self._teacher.variables, options.teacher_size, self._teacher_dtype
        )

    def compute_output_loss(
        self,
        output: Float[Array, "N h w C"],
        pixels: Float[Array, "N H W 3"],
        labels: Integer[Array, " N"],
        constants: Any,
    ) -> Float[Array, ""]:
        student_features = depth_to_space(output, self.config.distil.detail)
        teacher_pixels = resize_images(pixels, self.config.distil.teacher_size, "antialiased")
        teacher_inputs = self._teacher.preprocessing.normalize(teacher_pixels).astype(self._teacher_dtype)
        teacher_features = jnp.asarray(apply_prepared(self._teacher.trunk, constants, teacher_inputs), jnp.float32)
        teacher_features = resize_images(teacher_features, student_features.shape[1], "antialiased")
        # Standardized, so that a few channels with very large values do not dominate the loss.
        return compute_distillation_loss(student_features, jax.nn.standardize(teacher_features, axis=(0, 1, 2)))
