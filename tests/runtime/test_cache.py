import os
from unittest import mock

import pytest

import yolo_jax as yj
from tests.support.factories import create_synthetic_splits, write_file, write_yolo
from yolo_jax.data import inspection
from yolo_jax.data.audit import compute_fingerprint
from yolo_jax.runtime.cache import evict_cache_entries, get_cache_directory, touch_cache_entry


def test_audit_cache_reopens_only_changed_images(tmp_path, monkeypatch):
    root = write_yolo(tmp_path / "data", create_synthetic_splits(train=5))
    monkeypatch.setenv("YOLO_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(inspection, "MIN_FILE_AGE_SECONDS", -1)

    def run_audit():
        with mock.patch.object(inspection, "_inspect_image", wraps=inspection._inspect_image) as inspect_image:
            return compute_fingerprint([yj.open_dataset(root).split("train")]), inspect_image.call_count

    fingerprint, _ = run_audit()
    assert run_audit() == (fingerprint, 0)

    (entry_path,) = (tmp_path / "cache/audits").iterdir()
    write_file(entry_path, entry_path.read_bytes().replace(b"160", b"161"))
    assert run_audit() == (fingerprint, 5)

    first_image, second_image, *_ = sorted(root.rglob("*.png"))
    write_file(first_image, second_image.read_bytes() + b"0")
    new_fingerprint, opened_count = run_audit()
    assert new_fingerprint != fingerprint
    assert opened_count == 1


def test_evict_cache_entries_deletes_least_recently_used(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_JAX_CACHE", str(tmp_path))
    monkeypatch.setenv("YOLO_JAX_CACHE_GB", "4e-7")
    names = ("hub/a", "features/b", "trunks/c", "features/x/d", "audits/e")
    paths = [write_file(tmp_path / name, bytes(100)) for name in names]
    for timestamp, path in enumerate(paths):
        os.utime(path, (timestamp, timestamp))
    touch_cache_entry(paths[1])
    evict_cache_entries(100, in_use={paths[2]})
    assert [path.name for path in paths if path.exists()] == ["a", "b", "c", "e"]


@pytest.mark.parametrize("value", ["ten", "nan"])
def test_evict_cache_entries_rejects_invalid_capacity(value, monkeypatch):
    monkeypatch.setenv("YOLO_JAX_CACHE_GB", value)
    with pytest.raises(yj.UserError, match="must be a number"):
        evict_cache_entries(0)


def test_get_cache_directory_expands_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("YOLO_JAX_CACHE", "~/cache")
    assert get_cache_directory() == tmp_path / "cache"
