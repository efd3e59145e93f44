"""A disk cache of a frozen trunk's features, for a few fixed augmentations (views) of each image."""

import dataclasses
import functools
import hashlib
import itertools
import logging
import shutil
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int8, PRNGKeyArray, UInt8, UInt32

from yolo_jax.data.batches import (
    MapDataset,
    RandomAccessDataset,
    get_training_objects,
    load_resized_image,
    stack_examples,
)
from yolo_jax.data.object_buckets import NEGLIGIBLE_ROW_COUNT
from yolo_jax.data.samples import Sample, Split
from yolo_jax.detector import PretrainedTrunk, compute_trunk_features, get_builtin_trunk
from yolo_jax.errors import UserError
from yolo_jax.models.network import flatten_variables
from yolo_jax.models.prepare import prepare_variables
from yolo_jax.ops.augment import Augmentation, augment, augment_objects
from yolo_jax.ops.boxes import Objects
from yolo_jax.runtime.cache import evict_cache_entries, get_cache_directory, touch_cache_entry
from yolo_jax.runtime.console import format_duration
from yolo_jax.runtime.storage import atomic_write
from yolo_jax.runtime.threads import prefetch_map

logger = logging.getLogger(__name__)

BATCH_SIZE = 8
GROUPS_PER_OBJECT_BATCH = 64
CRC_BYTES = 4
CRC_RESIDUE = 0x2144DF1C  # The CRC-32 of any bytes followed by their own little-endian CRC-32.
PROGRESS_INTERVAL_SECONDS = 60
NO_AUGMENTATION = Augmentation(enabled=False)


class QuantizedFeatures(NamedTuple):
    """A feature map in int8, with a scale per channel. The error is about that of bfloat16 arithmetic."""

    values: Int8[Array | np.ndarray, "*batch H W C"]
    scale: Float[Array | np.ndarray, "*batch 1 1 C"]

    @classmethod
    def quantize(cls, features: Float[Array, "N H W C"]) -> "QuantizedFeatures":
        features = features.astype(jnp.float32)
        scale = jnp.maximum(jnp.abs(features).max((1, 2), keepdims=True), 1e-12) / 127
        return cls(jnp.round(features / scale).astype(jnp.int8), scale)

    def dequantize(self, dtype: str) -> Float[Array, "*batch H W C"]:
        return (jnp.asarray(self.values, jnp.float32) * self.scale).astype(dtype)


class View(NamedTuple):
    """One fixed augmentation of every image of a split. View 0 is not augmented."""

    split: Split
    view_index: int


class _Group(NamedTuple):
    """Images that are augmented together: a batch with mosaic or mixup, and otherwise one image.

    The last group of a view is padded with other images, so `paths` may be shorter than `samples`.
    """

    view_index: int
    samples: list[Sample]
    paths: list[Path]


@dataclasses.dataclass(frozen=True)
class FeatureCache:
    """Stores one file per view of each image.

    A file's path is a hash of the trunk, the augmentation and the image. Changing labels does not invalidate it.
    """

    trunk: PretrainedTrunk
    input_size: int
    dtype: str
    augmentation: Augmentation
    use_difficult: bool
    seed: int

    def fill(self, views: Sequence[View]) -> None:
        """Computes the missing entries.

        Raises:
          UserError: before computing any, if the disk cannot hold all of them.
        """
        groups = [group for view in views for group in self._build_groups(view)]
        cached_paths = {path for group in groups for path in group.paths if touch_cache_entry(path)}
        missing_groups = [group for group in groups if not cached_paths.issuperset(group.paths)]
        missing_count = sum(len(group.paths) for group in missing_groups)
        if not missing_count:
            return

        required_bytes = missing_count * self._record_dtype.itemsize
        directory = get_cache_directory() / "features"
        directory.mkdir(parents=True, exist_ok=True)
        evict_cache_entries(required_bytes, cached_paths)
        free_bytes = shutil.disk_usage(directory).free
        if required_bytes > free_bytes:
            raise UserError(
                f"Cached features need {required_bytes / 1e9:.1f} GB in {directory}, which has {free_bytes / 1e9:.1f} "
                "GB free. Lower --config.cached_views or --config.input_size, or set YOLO_JAX_CACHE to a larger disk."
            )
        logger.info(
            "features: computing %s views in %s, %.1f GB, into %s",
            f"{missing_count:,}", self.dtype, required_bytes / 1e9, directory,
        )  # fmt: skip
        self._compute_groups(missing_groups, missing_count)

    def _compute_groups(self, groups: Sequence[_Group], entry_count: int) -> None:
        batches: list[tuple[_Group, ...]] = []
        for is_augmented in (False, True):  # All groups of a batch must have the same augmentation and size.
            similar_groups = [group for group in groups if bool(group.view_index) == is_augmented]
            if similar_groups:
                groups_per_batch = BATCH_SIZE // len(similar_groups[0].samples)
                batches += itertools.batched(similar_groups, groups_per_batch, strict=False)

        _ = self._prepared_trunk  # Computed once here, not by each thread.
        start_time = last_log_time = time.monotonic()
        done_count = 0
        for records in prefetch_map(self._compute_records, batches, buffer_size=2, thread_count=2):
            done_count += len(records)
            now = time.monotonic()
            if now - last_log_time > PROGRESS_INTERVAL_SECONDS:
                remaining_time = format_duration((now - start_time) / done_count * (entry_count - done_count))
                logger.info("features: %s/%s, %s left", f"{done_count:,}", f"{entry_count:,}", remaining_time)
                last_log_time = now
        logger.info("features: done in %s", format_duration(time.monotonic() - start_time))

    def open(self, views: Sequence[View]) -> RandomAccessDataset:
        """Returns each view's (features, objects). An entry that is corrupt or was evicted is recomputed on access."""
        entries: list[tuple[_Group, Path]] = []
        objects: list[Objects] = []
        for view in views:
            groups = self._build_groups(view)
            entries += [(group, path) for group in groups for path in group.paths]
            objects += self._compute_objects(groups)[: len(view.split)]

        def load_example(index: int) -> tuple[QuantizedFeatures, Objects]:
            group, path = entries[index]
            record = self._read_record(path)
            if record is None:
                record = self._compute_records([group])[path]
            return QuantizedFeatures(record["values"], record["scale"]), objects[index]

        return MapDataset(np.array([len(image_objects.valid) for image_objects in objects]), load_example)

    def _get_augmentation(self, view_index: int) -> Augmentation:
        return self.augmentation if view_index else NO_AUGMENTATION

    def _build_groups(self, view: View) -> list[_Group]:
        samples, augmentation = list(view.split.samples), self._get_augmentation(view.view_index)
        mixes_images = augmentation.enabled and (augmentation.mosaic or augmentation.blend)
        group_size = BATCH_SIZE if mixes_images else 1
        if mixes_images:  # Shuffled, so that each view mixes different images.
            order = np.random.default_rng([self.seed, view.view_index]).permutation(len(samples))
            samples = [samples[index] for index in order]

        augmentation_key = (view.view_index, self.seed, dataclasses.astuple(augmentation)) if view.view_index else ()
        view_key = (self._trunk_digest, self.input_size, self.dtype, augmentation_key)
        directory = get_cache_directory() / "features" / _hash_repr(view_key)[:16]
        groups = []
        for start in range(0, len(samples), group_size):
            group_samples = [samples[index % len(samples)] for index in range(start, start + group_size)]
            name = _hash_repr([(sample.checksum, sample.size, sample.thumbnail) for sample in group_samples])[:24]
            paths = [directory / f"{name}_{index}" for index in range(min(group_size, len(samples) - start))]
            groups.append(_Group(view.view_index, group_samples, paths))
        return groups

    def _get_seeds(self, groups: Sequence[_Group]) -> UInt32[np.ndarray, "groups 3"]:
        """A group's augmentation depends on its first image's content, not on its index in the split."""
        return np.array([(self.seed, group.view_index, group.samples[0].crc32) for group in groups], np.uint32)

    def _compute_objects(self, groups: Sequence[_Group]) -> list[Objects]:
        """Returns the augmented, unpadded objects of each image in `groups`, which belong to one view.

        The list ends with extra entries from padding the last batch, which the caller drops.
        """

        def get_capacity(groups: Sequence[_Group]) -> int:
            max_count = max(1, *(len(sample.labels) for group in groups for sample in group.samples))
            return 1 << (max_count - 1).bit_length()  # A power of two, so that a few more labels do not recompile.

        def stack_objects(groups: Sequence[_Group], capacity: int) -> Objects:
            objects = [get_training_objects(sample, self.use_difficult) for group in groups for sample in group.samples]
            return jax.tree.map(lambda x: x.reshape(len(groups), -1, *x.shape[1:]), stack_examples(objects, capacity))

        min_capacity = min(get_capacity(groups), NEGLIGIBLE_ROW_COUNT)  # Only a batch with a crowded image has more.
        results = []
        augmentation = self._get_augmentation(groups[0].view_index)
        for batch in itertools.batched(groups, GROUPS_PER_OBJECT_BATCH, strict=False):
            padded_batch = batch + batch[-1:] * (GROUPS_PER_OBJECT_BATCH - len(batch))
            objects = stack_objects(padded_batch, max(min_capacity, get_capacity(batch)))
            if augmentation.enabled:
                objects = jax.device_get(_augment_group_objects(self._get_seeds(padded_batch), objects, augmentation))
            rows = zip(*(field.reshape(-1, *field.shape[2:]) for field in objects), strict=True)
            results += [Objects(boxes[valid], labels[valid], valid[valid]) for boxes, labels, valid in rows]
        return results

    def _compute_records(self, groups: Sequence[_Group]) -> dict[Path, np.ndarray]:
        """Computes and writes up to one batch of entries.

        The batch is always padded to `BATCH_SIZE`, so that an image's features do not depend on how many were missing.
        """
        group_size, resize_method = len(groups[0].samples), self.trunk.preprocessing.resize
        images = np.array([
            [load_resized_image(sample.image, self.input_size, resize_method) for sample in group.samples]
            for group in groups
        ])  # fmt: skip
        padded_indices = [*range(len(groups)), *[0] * (BATCH_SIZE // group_size - len(groups))]
        augmentation = self._get_augmentation(groups[0].view_index)
        pixels = _augment_group_images(self._get_seeds(groups)[padded_indices], images[padded_indices], augmentation)
        features = jax.device_get(_compute_features(self._prepared_trunk, pixels, self.dtype))

        records = {}
        for group_index, group in enumerate(groups):
            for row, path in enumerate(group.paths, start=group_index * group_size):
                records[path] = np.array((features.values[row], features.scale[row]), self._record_dtype)
                data = records[path].tobytes()
                with atomic_write(path, durable=False) as temporary_path:
                    temporary_path.write_bytes(data + zlib.crc32(data).to_bytes(CRC_BYTES, "little"))
        return records

    def _read_record(self, path: Path) -> np.ndarray | None:
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return None
        is_valid = len(data) == self._record_dtype.itemsize + CRC_BYTES and zlib.crc32(data) == CRC_RESIDUE
        return np.frombuffer(data, self._record_dtype, 1).reshape(()) if is_valid else None

    @functools.cached_property
    def _prepared_trunk(self) -> PretrainedTrunk:
        variables = prepare_variables(self.trunk.trunk, self.trunk.variables, self.input_size, self.dtype)
        return dataclasses.replace(self.trunk, variables=variables)

    @functools.cached_property
    def _trunk_digest(self) -> str:
        architecture = get_builtin_trunk(self.trunk).kind, dataclasses.astuple(self.trunk.preprocessing)
        digest = hashlib.sha256(repr(architecture).encode())
        for _, array in sorted(flatten_variables(self.trunk.variables).items()):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    @functools.cached_property
    def _record_dtype(self) -> np.dtype:
        shape = get_builtin_trunk(self.trunk).get_feature_shape(self.input_size)
        return np.dtype([("values", "i1", shape), ("scale", "<f4", (1, 1, shape[-1]))])


def _hash_repr(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _create_key(seeds: UInt32[Array, "3"]) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seeds[0]), seeds[1]), seeds[2])


@jax.jit
def _augment_group_images(
    seeds: UInt32[Array, "groups 3"], images: UInt8[Array, "groups n H W 3"], augmentation: Augmentation
) -> Float[Array, "N H W 3"]:
    shape = (images.shape[1], 1)
    no_objects = Objects(jnp.zeros((*shape, 4)), jnp.zeros(shape, int), jnp.zeros(shape, bool))

    def augment_group(group_seeds: Array, group_images: Array) -> Array:
        pixels, _ = augment(_create_key(group_seeds), group_images, no_objects, augmentation)
        return pixels

    return jax.lax.collapse(jax.vmap(augment_group)(seeds, images), 0, 2)


@jax.jit
def _augment_group_objects(seeds: UInt32[Array, "groups 3"], objects: Objects, augmentation: Augmentation) -> Objects:
    def augment_group(group_seeds: Array, group_objects: Objects) -> Objects:
        return augment_objects(_create_key(group_seeds), group_objects, augmentation)

    return jax.vmap(augment_group)(seeds, objects)


@functools.partial(jax.jit, static_argnames="dtype")
def _compute_features(trunk: PretrainedTrunk, pixels: Float[Array, "N H W 3"], dtype: str) -> QuantizedFeatures:
    return QuantizedFeatures.quantize(compute_trunk_features(trunk, pixels, pixels.shape[1], dtype))
