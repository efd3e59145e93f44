"""Training batches, decoded on host threads ahead of use. A batch depends only on the seed and the step."""

import itertools
import logging
import math
import numbers
from collections.abc import Generator, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import UInt8
from ml_collections import ConfigDict

from yolo_jax import limits
from yolo_jax.data.batches import RandomAccessDataset, ResizedImageDataset, get_batch_indices, stack_examples
from yolo_jax.data.object_buckets import choose_object_buckets
from yolo_jax.data.samples import Split
from yolo_jax.errors import UserError
from yolo_jax.ops.boxes import Objects
from yolo_jax.ops.preprocessing import Preprocessing
from yolo_jax.runtime import devices, distributed
from yolo_jax.runtime.threads import CPU_COUNT, prefetch_map

logger = logging.getLogger(__name__)

THREAD_COUNT = min(CPU_COUNT, 32)


def create_batches(
    split: Split, batch_size: int, input_size: int, seed: int = 0, *, start_step: int = 0, use_difficult: bool = False
) -> Generator[tuple[UInt8[np.ndarray, "N size size 3"], Objects]]:
    """Returns an endless iterator of training batches, for a training loop of your own.

    Each epoch is shuffled anew, in the same order as in `train`. Every process gets the whole batch.

    Args:
      split: from `open_dataset(...).split(name)`.
      batch_size: the images per batch. It may exceed the size of the split.
      input_size: the side of the square that each image is resized to.
      seed: determines the order of the images.
      start_step: the index of the first batch, for resuming.
      use_difficult: whether objects that are marked difficult are valid.

    Returns:
      An iterator of NumPy `(images, objects)`, as `augment` takes them. `images` is uint8 RGB. `objects` has xyxy boxes
      in 0..1, padded to the largest object count of the split, so that every batch has the same shape.

    Raises:
      UserError: if `split` is not a non-empty split, or a number is out of range.
    """
    if not isinstance(split, Split) or not len(split):
        raise UserError("split must be a split with at least one image, such as open_dataset(path).split('train').")
    arguments = {"batch_size": (batch_size, 1), "input_size": (input_size, 1), "seed": (seed, 0)}
    for name, (value, minimum) in (arguments | {"start_step": (start_step, 0)}).items():
        if not isinstance(value, numbers.Integral) or value < minimum:
            raise UserError(f"{name} is {value!r}; it must be an integer of at least {minimum}.")
    limits.validate_limit(limits.MAX_INPUT_SIZE, input_size, "input_size")
    dataset = ResizedImageDataset(split, input_size, Preprocessing().resize, use_difficult)
    object_capacity = max(1, int(dataset.object_counts.max()))

    def load_batch(step: int) -> Any:
        indices = get_batch_indices(len(dataset), batch_size, seed, step)
        return stack_examples([dataset[index] for index in indices], object_capacity)

    return prefetch_map(load_batch, itertools.count(start_step), buffer_size=THREAD_COUNT, thread_count=THREAD_COUNT)


def load_device_batches(
    dataset: RandomAccessDataset, config: ConfigDict, mesh: Mesh, steps: Iterable[int]
) -> Generator[Any]:
    """Yields the batch of each of `steps`, sharded over `mesh`. Each process decodes only its own shard.

    The capacity that objects are padded to depends on the global batch, so all processes run the same program.
    """
    sharding = devices.get_batch_sharding(mesh)
    buckets = choose_object_buckets(dataset.object_counts, config.batch_size)

    def load_batch(step: int) -> Any:
        indices = get_batch_indices(len(dataset), config.batch_size, config.seed, step)
        object_capacity = buckets.get_capacity(int(dataset.object_counts[indices].max()))
        local_batch = stack_examples(
            [dataset[index] for index in distributed.get_local_shard(indices)], object_capacity
        )
        return distributed.make_global_arrays(local_batch, sharding)

    return prefetch_map(load_batch, steps, buffer_size=THREAD_COUNT, thread_count=THREAD_COUNT)


def create_training_mesh(config: ConfigDict, is_resuming: bool) -> Mesh:
    """Returns the mesh that batches are sharded over.

    A new run uses every device. A resumed run must keep its batch size, so it uses as many devices as divide that.

    Raises:
      UserError: if the batch cannot be divided. The message gives options that work.
    """
    batch_size, accumulate = config.batch_size, config.accumulate
    device_count, process_count = jax.device_count(), distributed.get_process_count()
    if device_count != jax.local_device_count() * process_count:
        raise UserError("Every process must have the same number of devices.")
    if batch_size % (device_count * accumulate) == 0:
        return devices.create_batch_mesh()

    if not is_resuming:
        multiple = device_count * accumulate
        raise UserError(
            f"config.batch_size={batch_size} is not divisible by {device_count} devices x accumulate={accumulate}. "
            f"Try --config.batch_size={math.ceil(batch_size / multiple) * multiple}."
        )
    if batch_size % process_count:
        raise UserError(
            f"The run has config.batch_size={batch_size}, which {process_count} processes do not divide. Resume it on "
            f"{math.gcd(batch_size, process_count)}, or start a run in another --workdir with --config.start=RUN."
        )
    if batch_size % (process_count * accumulate):
        raise UserError(
            f"The run has config.batch_size={batch_size}, which is not divisible by {process_count} processes x "
            f"accumulate={accumulate}. Try --config.accumulate={math.gcd(batch_size // process_count, accumulate)}."
        )
    mesh = devices.create_batch_mesh(batch_size=batch_size // accumulate)
    logger.warning(
        "using %d of %d devices, because they must divide the run's batch_size=%d", mesh.size, device_count, batch_size
    )
    return mesh
