import numpy as np
import pytest

from tests.support.factories import create_fixed_camera_split
from yolo_jax.data.duplicates import NearDuplicateIndex, find_duplicate_groups


def test_duplicate_groups_are_not_transitive():
    slow_motion = create_fixed_camera_split([(index / 4, 10) for index in range(300)])
    assert np.bincount(find_duplicate_groups(slow_motion.samples)).max() <= 5


def test_duplicate_groups_merge_static_scene():
    assert len(set(find_duplicate_groups(create_fixed_camera_split([(10, 10)] * 300).samples))) == 1


@pytest.mark.parametrize("position_range", [0.01, 95])
def test_duplicate_search_compares_linear_number_of_pairs(position_range, monkeypatch):
    pair_counts, compare_pairs = [], NearDuplicateIndex._compare_pairs

    def count_pairs(self, first, second):
        pair_counts.append(len(first))
        return compare_pairs(self, first, second)

    monkeypatch.setattr(NearDuplicateIndex, "_compare_pairs", count_pairs)
    corners = np.random.default_rng(0).uniform(0, position_range, (2000, 2))
    find_duplicate_groups(create_fixed_camera_split(corners).samples)
    assert 0 < sum(pair_counts) < 20 * len(corners)
