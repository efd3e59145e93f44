"""Distillation targets for detection: the teacher's cached features, linearly projected to fewer channels."""

import functools
import math
import tempfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from yolo_jax.data.batches import RandomAccessDataset, stack_examples
from yolo_jax.ops.boxes import Objects
from yolo_jax.ops.matmul import mixed_precision_einsum
from yolo_jax.runtime.cache import get_cache_directory
from yolo_jax.training.tasks.feature_cache import QuantizedFeatures

TARGET_CHANNELS = 128
MAX_CLASS_CHANNELS = 32  # The remaining channels are principal components.
CLASS_VARIANCE_FRACTION = 0.3  # Of the targets' total variance.
BACKGROUND_WEIGHT = 0.4  # A position inside an object's box has weight 1.
RIDGE_PENALTY = 0.05
MAX_FITTED_IMAGES = 2048
BATCH_SIZE = 32


class Projection(NamedTuple):
    """Maps teacher features to `(features - mean) @ matrix`, whose channels have a mean variance of 1.

    The field names are array paths in checkpoints.
    """

    mean: Float[Array | np.ndarray, " features"]
    matrix: Float[Array | np.ndarray, "features channels"]


def fit_projection(dataset: RandomAccessDataset, class_count: int) -> Projection:
    """Fits the projection: ridge-regression directions that predict each class's box mask, then principal components.

    Both groups are half whitened: each channel is scaled so that its variance is proportional to the square root of its
    original variance. Full whitening would make all variances equal.

    Args:
      dataset: each image's `QuantizedFeatures` and objects.
      class_count: the number of classes.
    """
    batch_count = math.ceil(min(len(dataset), MAX_FITTED_IMAGES) / BATCH_SIZE)
    indices = np.linspace(0, len(dataset), batch_count * BATCH_SIZE, endpoint=False).astype(int)
    moments: np.ndarray = np.zeros((), np.float64)
    for batch_indices in indices.reshape(batch_count, BATCH_SIZE):
        features, objects = stack_examples([dataset[index] for index in batch_indices])
        moments = moments + np.asarray(_compute_moments(features, objects, class_count), np.float64)

    feature_count, total_weight = moments.shape[0] - 1, moments[0, 0]
    mean = moments[0, 1:] / total_weight
    covariance = moments[1:, 1:] / total_weight - np.outer(mean[:feature_count], mean)  # [features, features + classes]
    std = np.sqrt(np.diag(covariance).clip(1e-12))
    correlation = covariance[:, :feature_count] / np.outer(std, std)

    regularized_correlation = correlation + RIDGE_PENALTY * np.eye(feature_count)
    class_directions = np.linalg.solve(regularized_correlation, covariance[:, feature_count:] / std[:, None])
    # Unit variance for each class, so that a rare class counts as much as a common one.
    class_directions /= np.sqrt((class_directions * (correlation @ class_directions)).sum(0).clip(1e-12))

    class_components = _compute_principal_components(
        class_directions, correlation, min(class_count, MAX_CLASS_CHANNELS), CLASS_VARIANCE_FRACTION
    )
    general_components = _compute_principal_components(
        np.eye(feature_count), correlation, TARGET_CHANNELS - class_components.shape[1], 1 - CLASS_VARIANCE_FRACTION
    )
    matrix = np.concatenate([class_components, general_components], 1) / std[:, None]
    return Projection(mean[:feature_count].astype(np.float32), matrix.astype(np.float32))


def _compute_principal_components(
    directions: Float[np.ndarray, "F n"],
    correlation: Float[np.ndarray, "F F"],
    component_count: int,
    variance_fraction: float,
) -> Float[np.ndarray, "F component_count"]:
    """Returns the highest-variance combinations of `directions`, half whitened and scaled to `variance_fraction`."""
    singular_vectors, singular_values, _ = np.linalg.svd(directions, full_matrices=False)
    basis = singular_vectors * singular_values  # The same directions, in at most F columns.
    variances, eigenvectors = np.linalg.eigh(basis.T @ correlation @ basis)
    variances = variances[::-1][:component_count].clip(1e-6)
    eigenvectors = eigenvectors[:, ::-1][:, :component_count]
    scale = np.sqrt(variance_fraction * TARGET_CHANNELS / np.sqrt(variances).sum())
    return basis @ eigenvectors * variances**-0.25 * scale


@functools.partial(jax.jit, static_argnames="class_count")
def _compute_moments(
    features: QuantizedFeatures, objects: Objects, class_count: int
) -> Float[Array, "one_and_features one_and_features_and_classes"]:
    """Returns the weighted sums of products of [1, features] with [1, features, class masks], at stride 2."""
    coverage = _compute_box_coverage(objects, features.values.shape[1])[:, ::2, ::2]
    one_hot_labels = jax.nn.one_hot(objects.labels, class_count)
    class_masks = mixed_precision_einsum("nyxo,noc->nyxc", coverage, one_hot_labels).clip(0, 1)
    inputs = jnp.pad(features.dequantize("float32")[:, ::2, ::2], ((0, 0), (0, 0), (0, 0), (1, 0)), constant_values=1)
    weighted_inputs = inputs * _compute_position_weights(coverage)
    return mixed_precision_einsum("nyxi,nyxj->ij", weighted_inputs, jnp.concatenate([inputs, class_masks], -1))


def _compute_box_coverage(objects: Objects, size: int) -> Float[Array, "N size size objects"]:
    """Returns the fraction of each position of a `size` x `size` feature map that each object's box covers."""
    boxes = objects.boxes[:, None] * size
    positions = jnp.arange(size)[None, :, None, None]
    overlap = (jnp.minimum(boxes[..., 2:], positions + 1) - jnp.maximum(boxes[..., :2], positions)).clip(0)
    return overlap[:, :, None, :, 1] * overlap[:, None, :, :, 0] * objects.valid[:, None, None]


def _compute_position_weights(coverage: Float[Array, "N size size objects"]) -> Float[Array, "N size size 1"]:
    return BACKGROUND_WEIGHT + (1 - BACKGROUND_WEIGHT) * coverage.max(-1, keepdims=True)


def compute_teacher_targets(
    dataset: RandomAccessDataset, projection: Projection
) -> Float[np.ndarray, "images size size weight_and_channels"]:
    """Returns each image's targets: channel 0 is a position's weight, and the rest are its projected features.

    The array is memory-mapped from a temporary file, so it may be larger than the host's memory.
    """
    image_count, size = len(dataset), dataset[0][0].values.shape[0]
    with tempfile.TemporaryFile(dir=get_cache_directory()) as file:
        targets = np.memmap(file, np.float16, "w+", shape=(image_count, size, size, 1 + TARGET_CHANNELS))
    for start in range(0, image_count, BATCH_SIZE):
        # The last batch wraps around, so that every batch has the same shape.
        features, objects = stack_examples([dataset[index % image_count] for index in range(start, start + BATCH_SIZE)])
        batch_targets = np.asarray(_project_features(features, objects, projection))
        targets[start : start + BATCH_SIZE] = batch_targets[: image_count - start]
    return targets


@jax.jit
def _project_features(
    features: QuantizedFeatures, objects: Objects, projection: Projection
) -> Float[Array, "N size size weight_and_channels"]:
    centered_features = features.dequantize("float32") - projection.mean[None, None, None]
    channels = mixed_precision_einsum("nyxf,fc->nyxc", centered_features, projection.matrix)
    weights = _compute_position_weights(_compute_box_coverage(objects, channels.shape[1]))
    return jnp.concatenate([weights, channels], -1).astype(jnp.float16)
