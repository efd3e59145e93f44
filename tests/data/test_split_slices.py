import dataclasses

import pytest

import yolo_jax as yj
from tests.support.factories import create_split, create_synthetic_splits, write_file, write_voc
from yolo_jax.data.samples import DatasetIndex

SAMPLES = create_split(*[[]] * 45).samples
INDEX = DatasetIndex("data", (), {"train": SAMPLES[:25], "val": SAMPLES[25:35], "test": SAMPLES[35:]})


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("test[:4]", range(35, 39)),
        ("train[2:1_0]", range(2, 10)),
        ("train[-3:]", range(22, 25)),
        ("train[:10%]", range(2)),  # TFDS rounds 2.5 to even.
        ("train[10%:30%]", range(2, 8)),
        ("train[10:30%]", range(2, 8)),
        ("train[-12.5%:]", range(22, 25)),
        ("Validation[:]", range(25, 35)),
        ("train[:2] + test[-1:]", [0, 1, 44]),
        ("train[:3]+train[2:4]", range(4)),
        ("trainval[24:26]", [24, 25]),
        ("trainval+test", range(45)),
        ("all", range(45)),
    ],
)
def test_split_spec_selects_as_tfds_does(spec, expected):
    assert [int(sample.name) for sample in INDEX.split(spec).samples] == list(expected)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("test[:11]", "out of range: test has 10 images"),
        ("test[:110%]", "out of range"),
        ("test[5:2]", "selects none"),
        ("test[:1%]", "selects none"),
        *[(spec, "is not valid") for spec in ("test[3]", "test[:2", "test[::2]", "test[:1.5]", "test[:1shard]")],
        ("tset[:2]", "no images in a split named 'tset'"),
    ],
)
def test_split_spec_rejects_invalid_slice(spec, message):
    with pytest.raises(yj.UserError, match=message):
        INDEX.split(spec)


def test_slice_follows_tfds_record_order():
    samples = [dataclasses.replace(sample, record_index=-index) for index, sample in enumerate(SAMPLES)]
    split = DatasetIndex("data", (), {"test": samples}).split("test[:2]")
    assert (split.name, [sample.name for sample in split.samples]) == ("test[:2]", ["44", "43"])


def test_slice_opens_only_selected_images(tmp_path):
    write_voc(tmp_path, create_synthetic_splits(test=3))
    write_file(tmp_path / "test/pictures/test_0002.png", b"corrupt")
    assert len(yj.open_dataset(tmp_path).split("test[:2]")) == 2


def test_slice_applies_to_holdout(tmp_path):
    dataset = yj.open_dataset(write_voc(tmp_path, create_synthetic_splits(train=20)))
    expected = [sample.name for sample in dataset.split("val").samples[:2]]
    assert [sample.name for sample in dataset.split("val[:2]").samples] == expected
