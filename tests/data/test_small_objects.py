"""The choice of a tiling from labels, and the tiles that training reads."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import yolo_jax as yj
from tests.support.factories import create_split, create_synthetic_splits
from yolo_jax.data.audit import audit_and_report
from yolo_jax.data.small_objects import choose_tile_size, choose_tiling, needs_tiles
from yolo_jax.data.tiled_split import list_all_tiles, select_training_tiles
from yolo_jax.ops.tiling import EDGE_MARGIN, TileLevel, compute_tile_boxes


def create_large_split(*groups, size=(1920, 1080)):
    """Each group is (object count, side in pixels, label). Each object has its own image."""
    images = [[((500, 300, 500 + side, 300 + side), label)] for count, side, label in groups for _ in range(count)]
    split = create_split(*images)
    samples = [dataclasses.replace(sample, size=size, checksum=index) for index, sample in enumerate(split.samples)]
    return dataclasses.replace(split, samples=samples)


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        pytest.param([(3, 12, 0)], True, id="few_small_objects"),
        pytest.param([(30, 40, 0)], False, id="one_cell"),
        pytest.param([(100, 200, 0), (20, 12, 1)], True, id="small_class"),
        pytest.param([(100, 200, 0), (2, 12, 1)], False, id="two_small_objects_in_rare_class"),
        pytest.param([(100, 200, 0), (30, 12, 0)], False, id="small_minority_of_class"),
        pytest.param([], False, id="no_objects"),
    ],
)
def test_needs_tiles(groups, expected):
    assert needs_tiles(create_large_split(*groups)) is expected


@pytest.mark.parametrize(("object_side", "expected_size"), [(12, 128), (48, 512), (1, 56)])
def test_tile_size_scales_small_objects_with_bounded_upsampling(object_side, expected_size):
    assert choose_tile_size(create_large_split((30, object_side, 0), (30, 300, 1)), 224, 21) == expected_size


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(30, 12, 0)], [(128, 20)]),
        ([(30, 6, 0)], [(128, 14)]),
        ([(99, 12, 0), (1, 300, 0)], [(128, 20)]),
        ([(500, 12, 0), (20, 60, 1)], [(128, 32), (384, 84)]),
        ([(30, 12, 0), (30, 700, 1)], [(128, 32), (384, 96), (1152, 288), (1920, 480)]),
    ],
)
def test_tiling_has_overlap_and_levels_that_objects_need(groups, expected):
    assert list(choose_tiling(create_large_split(*groups), 128)) == expected


def test_choose_tiling_rejects_tile_count_given_as_size():
    with pytest.raises(yj.UserError, match=r"config\.tile_size is 4; it must be 0, or from 16"):
        choose_tiling(create_large_split((1, 12, 0)), 4)


@given(st.integers(30, 3000), st.integers(30, 3000), st.integers(100, 400), st.floats(0, 1), st.floats(0, 1))
def test_some_tile_shows_each_object_unclipped(width, height, tile_size, relative_x, relative_y):
    (level,) = choose_tiling(create_large_split((1, 12, 0)), tile_size)
    tiles = compute_tile_boxes((width, height), (level,))
    corner = np.array([[relative_x * (width - 12), relative_y * (height - 12)]])
    margin = EDGE_MARGIN * tile_size
    is_after_start = (tiles[:, :2] == 0) | (corner >= tiles[:, :2] + margin)
    is_before_end = (tiles[:, 2:] >= [[width, height]]) | (corner + 12 <= tiles[:, 2:] - margin)
    assert (is_after_start & is_before_end).all(axis=1).any()
    # One column fewer could not cover the width with that overlap.
    column_count = len(np.unique(tiles[:, 0]))
    assert column_count == 1 or (column_count - 1) * (tile_size - level.overlap) + level.overlap < width


def test_tile_boxes_enforce_limit():
    with pytest.raises(yj.UserError, match=r"map\.tif: the number of tiles is .* over the limit"):
        compute_tile_boxes((15_000, 15_000), (TileLevel(32, 8),), "map.tif")


@pytest.mark.parametrize("level", [TileLevel(64, 16), TileLevel(200, 0)], ids=["crops", "padded"])
def test_tiles_have_pixels_and_boxes_of_their_region(level):
    split = audit_and_report(create_synthetic_splits(train=1)[0])
    (sample,) = split.samples
    padded_image = np.pad(yj.read_image(sample.image), [(0, 40), (0, 40), (0, 0)], constant_values=128)
    tiles = list_all_tiles(split, (level,)).samples
    assert len({tile.checksum for tile in tiles}) == len(tiles)
    assert sum(len(tile.labels) for tile in tiles) >= len(sample.labels)
    for tile, (left, top, right, bottom) in zip(tiles, compute_tile_boxes(sample.size, (level,)), strict=True):
        np.testing.assert_array_equal(yj.read_image(tile.image), padded_image[top:bottom, left:right])
        expected_objects = []
        for (x0, y0, x1, y1), label in zip(sample.boxes.tolist(), sample.labels, strict=True):
            box = [max(x0, left) - left, max(y0, top) - top, min(x1, right) - left, min(y1, bottom) - top]
            if max(0, box[2] - box[0]) * max(0, box[3] - box[1]) >= 0.3 * (x1 - x0) * (y1 - y0):
                expected_objects.append((box, label))
        assert list(zip(tile.boxes.tolist(), tile.labels, strict=True)) == expected_objects


def test_training_tiles_include_all_objects_and_some_background():
    split, tiling = create_large_split((3, 12, 0)), (TileLevel(128, 20),)
    training_tiles = select_training_tiles(split, tiling)
    assert training_tiles.objects == list_all_tiles(split, tiling).objects >= 3
    assert sum(not len(tile.labels) for tile in training_tiles.samples) == 3 * 4

    last_image_tiles = select_training_tiles(dataclasses.replace(split, samples=split.samples[-1:]), tiling)
    assert {tile.checksum for tile in last_image_tiles.samples} < {tile.checksum for tile in training_tiles.samples}
