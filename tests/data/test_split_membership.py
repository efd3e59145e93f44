import json
import zlib

import pytest

import yolo_jax as yj
from tests.support.factories import create_synthetic_splits, write_voc
from yolo_jax.data.audit import audit_and_report
from yolo_jax.data.holdout import build_split_membership, exclude_training_images
from yolo_jax.data.samples import Split
from yolo_jax.ops.split_membership import SplitMembership


@pytest.fixture(scope="module")
def samples():
    return audit_and_report(*create_synthetic_splits(train=12)).samples


@pytest.mark.parametrize("name", ["val", "test", "val+test", "test[:6]", "train[80%:]", "dev"])
def test_held_out_splits_exclude_training_images_of_all_previous_runs(samples, name):
    split = Split(name, (), samples[2:8])
    first_run = build_split_membership(Split("train", (), samples[:4]), None)
    second_run = build_split_membership(Split("train", (), samples[7:]), split, first_run, eval_split=name)
    assert exclude_training_images(split, second_run).samples == samples[4:7]
    assert second_run.val == {sample.checksum for sample in samples[4:7]}


@pytest.mark.parametrize(("name", "train_count"), [("train[:4]", 12), ("train+val", 2)])
def test_eval_split_of_training_images_is_scored_as_requested(samples, name, train_count):
    split = Split(name, (), samples[:4])
    membership = build_split_membership(Split("train", (), samples[:train_count]), split, eval_split=name)
    assert exclude_training_images(split, membership) is split


def test_membership_distinguishes_images_with_equal_crc32(tmp_path):
    write_voc(tmp_path, create_synthetic_splits(train=1, val=1))
    for path in tmp_path.rglob("*.png"):  # Any data followed by its own CRC-32 has the same CRC-32.
        data = path.read_bytes()
        path.write_bytes(data + zlib.crc32(data).to_bytes(4, "little"))
    dataset = yj.open_dataset(tmp_path)
    train = dataset.split("train")
    (val_sample,) = dataset.split("val", build_split_membership(train, None)).samples
    assert val_sample.crc32 == train.samples[0].crc32


def test_dataset_split_accepts_splits_json_with_crc32_values(tmp_path):
    dataset = yj.open_dataset(write_voc(tmp_path, create_synthetic_splits(train=10)))
    paths = sorted(tmp_path.rglob("*.png"))
    crc32_values = [zlib.crc32(path.read_bytes()) for path in paths]
    splits_json = {"train": crc32_values[:6], "val": crc32_values[6:]}
    for name, expected_paths in (("train", paths[:6]), ("val", paths[6:])):
        assert [str(sample.image) for sample in dataset.split(name, splits_json).samples] == [*map(str, expected_paths)]


def test_membership_round_trips_through_json():
    membership = SplitMembership(frozenset({2**64 - 1, 5}), frozenset({2**40}), "val")
    assert SplitMembership.from_dict(json.loads(json.dumps(membership.to_dict())), "val") == membership


@pytest.mark.parametrize("document", [[], {"train": []}, {"train": ["a"], "val": []}, {"train": [], "val": [-1]}])
def test_membership_rejects_malformed_document(document):
    with pytest.raises(ValueError, match="list of image checksums"):
        SplitMembership.from_dict(document)
