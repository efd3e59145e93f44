import json
import shutil
import zlib

import filelock
import jax
import pytest

import yolo_jax as yj
from tests.support.factories import write_file
from tests.support.tiny_runs import read_files, train_tiny_run
from tests.support.training_process import read_run_result
from yolo_jax.runtime import distributed
from yolo_jax.training.run.directory import RunDirectory
from yolo_jax.training.run.metrics import read_log


def test_train_writes_log_config_and_model(finished_run):
    rows = read_log(finished_run / "log.jsonl")
    assert [row["step"] for row in rows] == [2, 4, 6]
    assert {"centre", "size", "object", "no_object", "classes", "images_per_second", "data_wait"} <= set(rows[-1])
    assert json.loads((finished_run / "config.json").read_text())["batch_size"] == 4
    assert yj.load(finished_run).class_names == ("cross", "disc", "square", "triangle")


def test_splits_json_stores_64_bit_checksums(finished_run):
    membership = RunDirectory(finished_run).read_split_membership()
    assert len(membership.train) == 16
    assert min(membership.train) >= 2**32


def test_splits_json_with_crc32_checksums_still_matches(scenes, run_copy):
    checksums = [sample.checksum for sample in yj.open_dataset(scenes).split("train").samples]
    crc32_values = [zlib.crc32(path.read_bytes()) for path in scenes.glob("train/**/*.png")]
    write_file(run_copy / "splits.json", json.dumps({"train": crc32_values, "val": []}))
    membership = train_tiny_run(scenes, run_copy).split_membership
    assert all(map(membership.is_train, checksums))


def test_corrupt_splits_json_is_rejected(scenes, run_copy):
    write_file(run_copy / "splits.json", '{"train": [1')
    with pytest.raises(yj.UserError, match=r"splits\.json is corrupt"):
        train_tiny_run(scenes, run_copy)


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_finished_run_is_not_trained_again(scenes, finished_run, run_copy, caplog, has_checkpoints):
    if not has_checkpoints:
        shutil.rmtree(run_copy / "checkpoints")
    train_tiny_run(scenes, run_copy)
    assert "already finished" in caplog.text
    assert read_run_result(run_copy) == read_run_result(finished_run)


def test_run_with_model_but_no_checkpoint_restarts_from_initial_model(scenes, finished_run, tmp_path, caplog):
    overrides = {"start": str(finished_run), "checkpoint_every_seconds": 1000}
    train_tiny_run(scenes, tmp_path, **overrides)
    expected = read_run_result(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    write_file(tmp_path / "log.jsonl", "")
    caplog.clear()
    train_tiny_run(scenes, tmp_path, **overrides)
    assert "7 of 7 layers" in caplog.text
    assert read_run_result(tmp_path) == expected


def test_run_extends_on_device_count_that_does_not_divide_batch(scenes, run_copy, monkeypatch, caplog):
    three_devices = jax.devices()[:3]
    monkeypatch.setattr(jax, "devices", lambda *_: three_devices)
    monkeypatch.setattr(jax, "device_count", lambda: 3)
    monkeypatch.setattr(jax, "local_device_count", lambda: 3)
    train_tiny_run(scenes, run_copy, steps=8)
    assert "using 2 of 3 devices" in caplog.text
    assert [row["step"] for row in read_log(run_copy / "log.jsonl")] == [2, 4, 6, 8]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"seed": 1}, "seed: 0 -> 1"),
        ({"steps": 2}, "not shorter"),
        ({"batch_size": 8}, "batch_size: 4 -> 8"),
        ({"train_split": "test"}, "no images in a split"),
        ({"train_split": ""}, "train_split is empty"),
        ({"keep": "best", "eval_split": "test"}, "must not be test"),
        ({"cached_views": 2}, "freeze=all"),
    ],
)
def test_rejected_config_leaves_directory_unchanged(scenes, run_copy, overrides, message):
    expected = read_files(run_copy)
    with pytest.raises(yj.UserError, match=message):
        train_tiny_run(scenes, run_copy, **overrides)
    assert read_files(run_copy) == expected


def test_resume_accepts_moved_data_and_rejects_changed_data(scenes, run_copy, tmp_path):
    moved_data = shutil.copytree(scenes, tmp_path / "moved")
    train_tiny_run(moved_data, run_copy)
    for path in list(moved_data.rglob("train_0000.*")):
        path.unlink()
    with pytest.raises(yj.UserError, match=r"(?s)images or labels have changed.*--config\.start="):
        train_tiny_run(moved_data, run_copy)


def test_locked_directory_is_rejected(scenes, run_copy):
    with filelock.FileLock(run_copy / ".lock"), pytest.raises(yj.UserError, match="Another process"):
        train_tiny_run(scenes, run_copy)


@pytest.mark.parametrize("name", ["config.json", "log.jsonl", "report/notes.txt"])
def test_directory_with_foreign_reserved_file_is_rejected(tmp_path, name):
    path = write_file(tmp_path / name, "{}")
    with pytest.raises(yj.UserError, match="did not write"), RunDirectory(tmp_path).acquire_run_lock({}, None):
        pass
    assert read_files(tmp_path) == {path: b"{}"}


def test_file_as_directory_is_rejected(tmp_path):
    path = write_file(tmp_path / "notes.txt", "notes")
    with pytest.raises(yj.UserError, match="not a directory"), RunDirectory(path).acquire_run_lock({}, None):
        pass


def test_run_directory_rejects_other_url_schemes():
    with pytest.raises(yj.UserError, match="gs://"):
        RunDirectory("s3://bucket/run")


def test_run_directory_expands_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert RunDirectory("~/run").path == tmp_path / "run"


def test_later_checkpoint_on_other_host_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(distributed, "get_process_count", lambda: 2)
    monkeypatch.setattr(distributed, "all_gather_object", lambda value: [list(value), [600, "worker-3"]])
    with pytest.raises(yj.UserError, match="step 600 on worker-3"):
        RunDirectory(tmp_path).validate_primary_has_latest()
