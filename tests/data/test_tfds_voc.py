"""VOC from TFDS and from its archives, compared with the unpacked VOCdevkit."""

import functools
import http.server
import shutil
import sys
import tarfile

import google_crc32c
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.factories import write_file
from tests.support.http_server import run_http_server
from tests.support.tfds_datasets import convert_to_tfrecords
from yolo_jax.data.audit import compute_fingerprint
from yolo_jax.data.sources import read_dataset_index

pytest.importorskip("array_record")

ARCHIVES = (
    ("VOCtrainval_06-Nov-2007.tar", "VOC2007", ["trainval", "train", "val"]),
    ("VOCtest_06-Nov-2007.tar", "VOC2007", ["test"]),
    ("VOCtrainval_11-May-2012.tar", "VOC2012", ["trainval", "train", "val"]),
)


@pytest.fixture(scope="module")
def archive_directory(voc_sample, tmp_path_factory):
    """The three archives, made from the sample. VOC 2012's repeats VOC 2007's trainval."""
    directory = tmp_path_factory.mktemp("archives")
    source = voc_sample / "VOCdevkit/VOC2007"
    for file_name, year, list_names in ARCHIVES:
        members = [f"ImageSets/Main/{list_name}.txt" for list_name in list_names]
        for image_id in (source / members[0]).read_text().split():
            members += [f"Annotations/{image_id}.xml", f"JPEGImages/{image_id}.jpg"]
        with tarfile.open(directory / file_name, "w") as archive:
            for member in members:
                archive.add(source / member, f"VOCdevkit/{year}/{member}")
    return directory


@pytest.fixture(scope="module")
def mirror_url(archive_directory):
    with run_http_server(functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive_directory)) as url:
        yield url


@pytest.fixture(scope="module")
def data_directory(mirror_url, tmp_path_factory):
    """A `TFDS_DATA_DIR` in which both years were prepared, beside a user's file."""
    directory = tmp_path_factory.mktemp("tfds")
    write_file(directory / "voc/2007/5.0.0/voc-test.tfrecord-00000-of-00001", b"user's data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFDS_DATA_DIR", str(directory))
        patch.setenv("YOLO_JAX_VOC_MIRROR", mirror_url)
        read_dataset_index("voc/2007+voc/2012")
    return directory


@pytest.fixture(autouse=True)
def _empty_mirror(mirror_url, monkeypatch):
    """Makes any further download fail."""
    monkeypatch.setenv("YOLO_JAX_VOC_MIRROR", f"{mirror_url}/empty")


@pytest.fixture(scope="module")
def devkit_test_split(voc_sample):
    return yj.open_dataset(voc_sample).split("test")


def assert_splits_equal(actual, expected):
    assert actual.class_names == expected.class_names
    for actual_sample, expected_sample in zip(actual.samples, expected.samples, strict=True):
        for field in ("name", "size", "boxes", "labels", "difficult", "crowd", "checksum"):
            np.testing.assert_equal(getattr(actual_sample, field), getattr(expected_sample, field))


def test_tfds_voc_equals_devkit(data_directory, devkit_test_split, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(data_directory))
    both_years = read_dataset_index("voc/2007+voc/2012")
    assert (len(both_years.split("trainval")), len(both_years.split("test"))) == (192, 64)
    assert_splits_equal(yj.open_dataset("VOC2007").split("test"), devkit_test_split)
    assert (data_directory / "voc/2007/5.0.0/voc-test.tfrecord-00000-of-00001").read_bytes() == b"user's data"
    assert "tensorflow" not in sys.modules


def test_voc_prepared_as_tfrecords_is_read_in_place(data_directory, devkit_test_split, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorboardX.record_writer.crc32c", google_crc32c.value)  # Faster than its pure Python one.
    (prepared_directory,) = (data_directory / "array_record/voc/2007").iterdir()
    convert_to_tfrecords(shutil.copytree(prepared_directory, tmp_path / "voc/2007" / prepared_directory.name))
    paths = set(tmp_path.rglob("*"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    assert_splits_equal(yj.open_dataset("voc/2007").split("test"), devkit_test_split)
    assert set(tmp_path.rglob("*")) == paths
    assert "tensorflow" not in sys.modules


def test_failed_download_lists_urls_and_alternatives(mirror_url, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    pattern = rf"(?s)Could not download.*put it in .*{mirror_url}/empty/VOCtrainval.*--data="
    with pytest.raises(yj.UserError, match=pattern):
        yj.open_dataset("voc/2007")


def test_directory_of_archives_is_read_in_place(archive_directory, devkit_test_split):
    dataset = yj.open_dataset(archive_directory)
    assert len(dataset.index.split("trainval")) == 192
    assert compute_fingerprint([dataset.split("test")]) == compute_fingerprint([devkit_test_split])
    assert len(list(archive_directory.iterdir())) == len(ARCHIVES)
