import dataclasses

import numpy as np
import pytest
from PIL import Image

from tests.support.factories import create_fixed_camera_split, create_synthetic_splits
from yolo_jax.data.audit import audit_and_report
from yolo_jax.data.duplicates import find_cross_split_duplicates, find_duplicate_groups
from yolo_jax.data.files import File
from yolo_jax.data.holdout import build_split_membership, load_split_parts
from yolo_jax.data.images import decode_image
from yolo_jax.data.samples import DatasetIndex, Split
from yolo_jax.data.train_val_split import split_train_val


@pytest.fixture(scope="module")
def originals():
    return audit_and_report(*create_synthetic_splits(train=60))


@pytest.fixture(scope="module")
def copies(originals, tmp_path_factory):
    """The audited samples of `originals`, brightened, resized and saved as JPEG."""
    directory = tmp_path_factory.mktemp("copies")
    samples = []
    for sample in originals.samples:
        path = directory / f"{sample.name}.jpg"
        brightened = decode_image(sample.image).pixels.point(lambda value: value + 2)
        brightened.resize((150, 150), Image.Resampling.BICUBIC).save(path, quality=60)
        samples.append(dataclasses.replace(sample, name=f"copy of {sample.name}", image=File.from_path(path)))
    return audit_and_report(create_train_split(samples)).samples


def create_train_split(samples):
    return Split("train", (), samples)


def get_names(split):
    return {sample.name for sample in split.samples}


def test_holdout_is_stable_when_images_are_added(originals):
    _, initial_val = split_train_val(originals.take(40))
    train, val = split_train_val(originals)
    assert 9 <= len(val) <= 15
    assert len(get_names(initial_val) ^ (get_names(val) & get_names(originals.take(40)))) <= 2
    assert not get_names(train) & get_names(val)


def test_holdout_depends_only_on_crc32_bits(originals):
    crc32_samples = [dataclasses.replace(sample, checksum=sample.crc32) for sample in originals.samples]
    assert get_names(split_train_val(originals)[1]) == get_names(split_train_val(create_train_split(crc32_samples))[1])


def test_holdout_keeps_near_duplicates_together(originals, copies):
    split = create_train_split([*originals.samples, *copies])
    assert len(set(find_duplicate_groups(split.samples))) == 60
    val_names = get_names(split_train_val(split)[1])
    original_names = {name.removeprefix("copy of ") for name in val_names}
    assert val_names == original_names | {f"copy of {name}" for name in original_names}
    assert len(find_cross_split_duplicates([originals, Split("val", (), copies[:3])])) == 3


def test_holdout_puts_rare_classes_in_both_splits_and_singletons_in_train(originals):
    labels = [index // 2 for index in range(20)] + list(range(20, 30)) + [30] * 30
    samples = [
        dataclasses.replace(sample, labels=np.full_like(sample.labels, label))
        for sample, label in zip(originals.samples, labels, strict=True)
    ]
    train, val = split_train_val(create_train_split(samples))
    assert {int(sample.labels[0]) for sample in train.samples} == set(labels)
    assert {int(sample.labels[0]) for sample in val.samples} == {*range(10), 30}


def test_holdout_never_uses_test_split():
    trainval, test = create_synthetic_splits(train=30, test=5)
    index = DatasetIndex("data", test.class_names, {"trainval": trainval.samples, "test": test.samples})
    (train,), (val,) = load_split_parts(index, "train", "val")
    assert get_names(train) | get_names(val) == get_names(trainval)


def test_holdout_preserves_previous_membership(originals, copies):
    previous_val, previous_train = originals.take(5), create_train_split(originals.samples[5:30])
    extended = create_train_split([*originals.samples, *copies[:30]])
    train, val = split_train_val(extended, build_split_membership(previous_train, previous_val, eval_split="val"))
    for before, after in ((previous_train, train), (previous_val, val)):
        assert get_names(after) >= get_names(before) | {f"copy of {name}" for name in get_names(before)}
    assert not get_names(split_train_val(extended)[1]) >= get_names(previous_val)


@pytest.mark.parametrize("image_count", [20, 21, 27, 33, 200, 300])
@pytest.mark.parametrize("name_format", [None, "frame_{}"])
def test_holdout_of_fixed_camera_is_within_bounds_and_does_not_leak(image_count, name_format):
    corners = np.random.default_rng(image_count).uniform(0, 95, (image_count, 2))
    split = create_fixed_camera_split(corners, name_format)
    train, val = split_train_val(split)
    assert 0.15 <= len(val) / image_count <= 0.25
    assert len(set(find_duplicate_groups(split.samples))) > 0.9 * image_count
    assert not find_cross_split_duplicates([train, val])


def test_holdout_takes_video_frames_in_sequences():
    video = create_fixed_camera_split([(index % 90, index // 4) for index in range(300)], "frame_{}", drift=0.1)
    val_frames = [int(name.removeprefix("frame_")) for name in get_names(split_train_val(video)[1])]
    is_val = np.isin(np.arange(300), val_frames)
    assert 45 <= is_val.sum() <= 75
    assert np.count_nonzero(np.diff(is_val)) <= 8


def test_holdout_of_mostly_empty_frames_leaves_most_objects_in_train():
    samples = create_fixed_camera_split(np.random.default_rng(0).uniform(0, 95, (200, 2))).samples
    no_objects = {field: getattr(samples[0], field)[:0] for field in ("boxes", "labels", "difficult", "crowd")}
    empty_frames = [dataclasses.replace(sample, **no_objects) for sample in samples[40:]]
    _, val = split_train_val(create_train_split([*samples[:40], *empty_frames]))
    assert 30 <= len(val) <= 50
    assert 1 <= val.objects <= 14
