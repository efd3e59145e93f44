"""Chooses the row counts (capacities) that the objects of a batch are padded to.

A step's cost grows with its capacity, and each capacity is compiled separately. With a few capacities, an image with
thousands of objects slows only the batches that contain it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Integer

NEGLIGIBLE_ROW_COUNT = 64  # This many rows per image cost little, even beside a small network.
DEFAULT_CAPACITY_GROWTH = 4
MAX_BUCKET_COUNT = 3
MIN_SAVED_FRACTION = 0.25  # Of the mean capacity, for another bucket to be worth its compilation.


class ObjectBuckets(NamedTuple):
    """Capacities in ascending order, and the expected fraction of the batches that each one serves."""

    capacities: tuple[int, ...]
    fractions: tuple[float, ...]

    def get_capacity(self, object_count: int) -> int:
        """Returns the smallest capacity that holds `object_count` objects."""
        return min(capacity for capacity in self.capacities if capacity >= object_count)

    def get_mean_capacity(self) -> float:
        return float(np.dot(self.capacities, self.fractions))


def choose_object_buckets(object_counts: Integer[np.ndarray, " examples"], batch_size: int) -> ObjectBuckets:
    """Returns the buckets for shuffled batches of a dataset.

    The first bucket holds the largest of `object_counts`. For most datasets it is the only one. Others are added
    greedily, while they reduce the mean capacity substantially.
    """
    counts, frequencies = np.unique(np.maximum(object_counts, 1), return_counts=True)
    # The probability that no example of a batch has more than each of `counts`.
    cumulative_probabilities = (frequencies.cumsum() / len(object_counts)) ** batch_size

    def create_buckets(count_indices: Sequence[int]) -> ObjectBuckets:
        indices = np.unique(count_indices)
        fractions = np.diff(cumulative_probabilities[indices], prepend=0)
        return ObjectBuckets(tuple(counts[indices].tolist()), tuple(fractions.tolist()))

    chosen_indices = [len(counts) - 1]
    while len(chosen_indices) < MAX_BUCKET_COUNT:
        mean_capacity = create_buckets(chosen_indices).get_mean_capacity()
        new_means = [create_buckets([*chosen_indices, index]).get_mean_capacity() for index in range(len(counts))]
        if mean_capacity - min(new_means) < max(NEGLIGIBLE_ROW_COUNT, MIN_SAVED_FRACTION * mean_capacity):
            break
        chosen_indices.append(int(np.argmin(new_means)))
    return create_buckets(chosen_indices)


def get_default_capacity(object_count: int) -> int:
    """Returns the smallest of 64, 256, 1024 and so on that holds `object_count` objects, for any dataset."""
    capacity = NEGLIGIBLE_ROW_COUNT
    while capacity < object_count:
        capacity *= DEFAULT_CAPACITY_GROWTH
    return capacity
