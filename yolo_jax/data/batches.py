"""Training examples and their order. The examples of a batch depend only on the seed and the step."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Integer, UInt8

from yolo_jax.data.images import decode_and_resize
from yolo_jax.data.object_buckets import get_default_capacity
from yolo_jax.data.samples import ImageSource, Sample, Split
from yolo_jax.ops.boxes import Objects
from yolo_jax.runtime.memory import get_process_memory_limit

CACHE_MEMORY_FRACTION = 0.25  # The fraction of this process's memory limit that decoded images may use.


class RandomAccessDataset(Protocol):
    """An indexable collection of examples: pytrees of NumPy arrays with one structure.

    Their shapes are equal too, except for their `Objects`, which are not padded.
    """

    @property
    def object_counts(self) -> Integer[np.ndarray, " examples"]:
        """An upper bound on the object rows of each example, which is known without loading it."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclasses.dataclass(frozen=True)
class MapDataset:
    """A dataset with one example per entry of `object_counts`, which `get_example` computes from its index."""

    object_counts: Integer[np.ndarray, " examples"]
    get_example: Callable[[int], Any]

    def __len__(self) -> int:
        return len(self.object_counts)

    def __getitem__(self, index: int) -> Any:
        return self.get_example(index)


class ResizedImageDataset:
    """A split's images as square uint8 arrays, each with its objects.

    Examples are cached until the cache is full, and never evicted: with shuffled epochs, eviction gains no hits.

    Args:
      split: an audited split.
      size: the side of the resized images, in pixels.
      resize_method: "antialiased" or "darknet".
      use_difficult: whether difficult objects are valid targets. Crowd regions (COCO's `iscrowd`) never are.
      cache_bytes: the cache's capacity. The default is a quarter of this process's memory limit.
    """

    def __init__(
        self, split: Split, size: int, resize_method: str, use_difficult: bool = False, cache_bytes: int | None = None
    ) -> None:
        self._samples = split.samples
        self._size = size
        self._resize_method = resize_method
        self._use_difficult = use_difficult
        self.object_counts = count_objects(split)
        if cache_bytes is None:
            cache_bytes = int(get_process_memory_limit() * CACHE_MEMORY_FRACTION)
        self._free_cache_bytes = cache_bytes
        self._cache: dict[int, tuple[np.ndarray, Objects]] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> tuple[UInt8[np.ndarray, "size size 3"], Objects]:
        if index in self._cache:
            return self._cache[index]
        sample = self._samples[index]
        image = load_resized_image(sample.image, self._size, self._resize_method)
        objects = get_training_objects(sample, self._use_difficult)
        example_bytes = image.nbytes + sum(field.nbytes for field in objects)
        with self._lock:
            if index not in self._cache and example_bytes <= self._free_cache_bytes:
                self._cache[index] = image, objects
                self._free_cache_bytes -= example_bytes
        return image, objects


def count_objects(split: Split) -> Integer[np.ndarray, " images"]:
    """Returns the number of objects in each image of `split`."""
    return np.array([len(sample.labels) for sample in split.samples], int)


def get_batch_indices(example_count: int, batch_size: int, seed: int, step: int) -> list[int]:
    """Returns the example indices of batch `step` in an endless stream of shuffled epochs."""
    indices = []
    for position in range(step * batch_size, (step + 1) * batch_size):
        epoch, offset = divmod(position, example_count)
        indices.append(int(_get_epoch_permutation(example_count, seed, epoch)[offset]))
    return indices


@functools.lru_cache(maxsize=4)
def _get_epoch_permutation(example_count: int, seed: int, epoch: int) -> Integer[np.ndarray, " examples"]:
    return np.random.default_rng([seed, epoch]).permutation(example_count)


def stack_examples(examples: Sequence[Any], object_capacity: int | None = None) -> Any:
    """Returns a batch: the pytrees in `examples`, stacked along a new leading axis.

    Their `Objects` are padded to `object_capacity` rows, by default `get_default_capacity` of the largest row count.
    """

    def stack_nodes(*nodes: Any) -> Any:
        if not isinstance(nodes[0], Objects):
            return np.stack(nodes)
        capacity = object_capacity or get_default_capacity(max(len(objects.valid) for objects in nodes))
        return jax.tree.map(stack_nodes, *(pad_objects(objects, capacity) for objects in nodes))

    return jax.tree.map(stack_nodes, *examples, is_leaf=lambda node: isinstance(node, Objects))


def pad_objects(objects: Objects, object_count: int) -> Objects:
    """Returns one image's `objects`, padded to `object_count` rows with invalid objects."""

    def pad_field(field: np.ndarray) -> np.ndarray:
        padding = np.zeros((object_count - len(field), *field.shape[1:]), field.dtype)
        return np.concatenate([field, padding])

    return Objects(*(pad_field(np.asarray(field)) for field in objects))


def get_training_objects(sample: Sample, use_difficult: bool) -> Objects:
    """Returns an audited sample's objects, with boxes in 0..1.

    `valid` is False for crowd regions, and for difficult objects unless `use_difficult`.
    """
    valid = ~sample.crowd if use_difficult else ~sample.difficult
    return Objects(sample.get_normalized_boxes().astype(np.float32), sample.labels.astype(np.int32), valid)


def load_resized_image(source: ImageSource, size: int, resize_method: str) -> UInt8[np.ndarray, "size size 3"]:
    """Decodes `source` and resizes it to `size` x `size`, as uint8 for either `resize_method`."""
    pixels, _ = decode_and_resize(source, size, resize_method)
    return pixels if pixels.dtype == np.uint8 else (pixels * 255).round().astype(np.uint8)
