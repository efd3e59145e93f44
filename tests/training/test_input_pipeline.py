"""`yj.create_batches`, and the mesh that training shards its batches over."""

import itertools

import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.training_setup import create_tiny_config
from yolo_jax.data.batches import MapDataset
from yolo_jax.runtime import devices, distributed
from yolo_jax.training.input_pipeline import create_training_mesh, load_device_batches


@pytest.fixture(scope="module")
def split(scenes):
    return yj.open_dataset(scenes).split("train")


def take_batches(split, batch_count, **options):
    return list(itertools.islice(yj.create_batches(split, batch_size=8, input_size=32, **options), batch_count))


def test_create_batches_yields_each_image_once_per_epoch(split):
    batches = take_batches(split, 4)
    images, objects = batches[0]
    assert (images.shape, images.dtype) == ((8, 32, 32, 3), np.uint8)
    assert objects.boxes.shape == (8, max(len(sample.labels) for sample in split.samples), 4)

    def list_boxes(epoch_batches):
        return [tuple(box) for _, objects in epoch_batches for box in objects.boxes[objects.valid]]

    expected_boxes = [tuple(box) for sample in split.samples for box in np.float32(sample.get_normalized_boxes())]
    first_epoch, second_epoch = list_boxes(batches[:2]), list_boxes(batches[2:])
    assert sorted(first_epoch) == sorted(second_epoch) == sorted(expected_boxes)
    assert first_epoch != second_epoch


def test_create_batches_depends_only_on_seed_and_step(split):
    expected = take_batches(split, 4, seed=1)[3]
    jax.tree.map(np.testing.assert_array_equal, take_batches(split, 1, seed=1, start_step=3)[0], expected)
    assert not np.array_equal(take_batches(split, 1, seed=2, start_step=3)[0][0], expected[0])


@pytest.mark.parametrize(
    "arguments", [{"batch_size": 0}, {"batch_size": 2.5}, {"input_size": 10**6}, {"seed": -1}, {"split": "train"}]
)
def test_create_batches_rejects_invalid_argument_before_iteration(split, arguments):
    with pytest.raises(yj.UserError, match=next(iter(arguments))):
        yj.create_batches(**{"split": split, "batch_size": 8, "input_size": 32} | arguments)


def test_crowded_image_pads_only_its_own_batch(monkeypatch):
    object_counts = np.array([3000] + [3, 0, 2] * 13)

    def get_objects(index):
        count = object_counts[index]
        return yj.Objects(np.zeros((count, 4), np.float32), np.zeros(count, np.int32), np.ones(count, bool))

    def load_valid_masks(steps):
        dataset, mesh = MapDataset(object_counts, get_objects), devices.create_batch_mesh(jax.devices()[:1])
        return [objects.valid for objects in load_device_batches(dataset, create_tiny_config(), mesh, steps)]

    valid_masks = load_valid_masks(range(10))
    capacities = [valid.shape[1] for valid in valid_masks]
    assert sorted(capacities) == [3] * 9 + [3000]
    assert sum(np.sum(np.asarray(valid)) for valid in valid_masks) == object_counts.sum()
    assert [valid.shape[1] for valid in load_valid_masks(range(4, 10))] == capacities[4:]

    monkeypatch.setattr(distributed, "get_process_count", lambda: 2)
    for process_index in range(2):
        monkeypatch.setattr(distributed, "get_process_index", lambda index=process_index: index)
        assert [valid.shape for valid in load_valid_masks(range(10))] == [(2, capacity) for capacity in capacities]


@pytest.mark.parametrize(("batch_size", "accumulate", "device_count"), [(8, 2, 4), (6, 1, 3), (4, 2, 2), (7, 1, 1)])
def test_resumed_run_uses_devices_that_divide_its_batch(batch_size, accumulate, device_count):
    config = create_tiny_config(batch_size=batch_size, accumulate=accumulate)
    assert create_training_mesh(config, is_resuming=True).size == device_count


def test_indivisible_batch_error_suggests_valid_option(monkeypatch):
    with pytest.raises(yj.UserError, match=r"Try --config\.batch_size=8"):
        create_training_mesh(create_tiny_config(batch_size=6), is_resuming=False)
    with pytest.raises(yj.UserError, match=r"Try --config\.accumulate=2"):
        create_training_mesh(create_tiny_config(batch_size=6, accumulate=4), is_resuming=True)
    monkeypatch.setattr(distributed, "get_process_count", lambda: 4)
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    with pytest.raises(yj.UserError, match=r"4 processes do not divide\. Resume it on 2"):
        create_training_mesh(create_tiny_config(batch_size=6), is_resuming=True)
