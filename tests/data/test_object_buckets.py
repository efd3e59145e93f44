import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from yolo_jax.data.object_buckets import MAX_BUCKET_COUNT, choose_object_buckets


@pytest.mark.parametrize(
    ("object_counts", "expected_capacities"),
    [
        ([0] * 10, (1,)),
        ([2] * 5000 + [56], (56,)),
        ([3] * 2000 + [3000], (3, 3000)),
        ([3] * 2000 + [700, 3000], (3, 3000)),
        ([3] * 2000 + [400] * 100 + [3000], (3, 400, 3000)),
        (range(900, 1000), (999,)),
    ],
)
def test_buckets_are_added_only_for_outliers(object_counts, expected_capacities):
    assert choose_object_buckets(np.array(object_counts), batch_size=8).capacities == expected_capacities


@given(st.lists(st.integers(0, 5000), min_size=1), st.integers(1, 16))
def test_bucket_fractions_match_sampled_batches(object_counts, batch_size):
    buckets = choose_object_buckets(np.array(object_counts), batch_size)
    assert len(buckets.capacities) <= MAX_BUCKET_COUNT
    batch_maxima = np.random.default_rng(0).choice(object_counts, (1000, batch_size)).max(1)
    capacities = np.array([buckets.get_capacity(count) for count in batch_maxima])
    assert (capacities >= batch_maxima).all()
    assert [np.mean(capacities == size) for size in buckets.capacities] == pytest.approx(buckets.fractions, abs=0.06)
