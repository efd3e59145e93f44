import shutil
from unittest import mock

import pytest

import yolo_jax as yj
from tests.support.bucket_emulator import run_bucket_emulator
from tests.support.factories import wait_until
from tests.support.tiny_runs import TOTAL_STEPS, read_files, train_tiny_run
from tests.support.training_process import read_run_result
from yolo_jax.runtime import bucket
from yolo_jax.training.run import lease
from yolo_jax.training.run.directory import RunDirectory

RUN_URL = "gs://bucket/run"
LEASE_NAME = "run/.lease"


@pytest.fixture
def emulator(monkeypatch):
    pytest.importorskip("google.cloud.storage")
    monkeypatch.setattr(lease, "RENEWAL_INTERVAL_SECONDS", 0.1)
    with run_bucket_emulator() as emulator:
        yield emulator


def test_bucket_run_resumes_on_other_machine_despite_server_errors(scenes, finished_run, emulator, monkeypatch, caplog):
    for path, content in read_files(finished_run).items():
        emulator.put_object(f"run/{path.relative_to(finished_run)}", content)
    emulator.put_object(f"run/checkpoints/{TOTAL_STEPS - 1}/commit_success.txt", b"")
    emulator.files.pop(f"run/checkpoints/{TOTAL_STEPS}/commit_success.txt", None)  # An interrupted upload.
    emulator.put_object("run/model.safetensors", b"an earlier model")
    expected_names = set(emulator.files)
    emulator.put_object(LEASE_NAME, b"the token of a killed run")

    emulator.get_error_status = lambda _, name: 503 if "checkpoints" in name else None
    with monkeypatch.context() as patch:
        patch.setattr(bucket, "RETRY_TIMEOUT_SECONDS", 0.01)
        with pytest.raises(OSError, match="could not be reached"):
            train_tiny_run(scenes, RUN_URL)
    assert set(emulator.files) == expected_names

    statuses = iter([503])
    emulator.get_error_status = lambda _, name: next(statuses, None) if "checkpoints" in name else None
    train_tiny_run(scenes, RUN_URL)
    assert f"resumed from step {TOTAL_STEPS - 1}" in caplog.text
    run_directory = RunDirectory(f"{RUN_URL}/")
    assert read_run_result(run_directory.path) == read_run_result(finished_run)
    assert emulator.files["run/model.safetensors"][1] == run_directory.model_path.read_bytes()
    assert run_directory.list_checkpoint_steps() == [TOTAL_STEPS - 1, TOTAL_STEPS]
    assert LEASE_NAME not in emulator.files

    shutil.rmtree(run_directory.checkpoints_path / str(TOTAL_STEPS - 1))
    run_directory.sync_to_bucket()
    assert run_directory.list_checkpoint_steps() == [TOTAL_STEPS]
    assert not any(name.startswith(f"run/checkpoints/{TOTAL_STEPS - 1}") for name in emulator.files)


def test_lease_survives_errors_excludes_others_and_detects_loss(emulator, monkeypatch):
    monkeypatch.setattr(bucket, "RETRY_TIMEOUT_SECONDS", 0.01)

    def wait_for_renewal():
        generation = emulator.files[LEASE_NAME][0]
        wait_until(lambda: emulator.files[LEASE_NAME][0] != generation)

    with lease.Lease(bucket.BucketDirectory(RUN_URL)) as held_lease:
        statuses = iter([503] * 3)
        emulator.get_error_status = lambda *_: next(statuses, None)
        wait_for_renewal()
        wait_for_renewal()
        emulator.put_object(LEASE_NAME, emulator.files[LEASE_NAME][1])  # A renewal whose response was lost.
        wait_for_renewal()
        monkeypatch.setattr(lease, "time", mock.Mock(sleep=lambda _: wait_for_renewal()))
        with pytest.raises(yj.UserError, match="Another process"), RunDirectory(RUN_URL).acquire_run_lock({}, None):
            pass
        emulator.put_object(LEASE_NAME, b"another token")
        wait_until(lambda: held_lease.is_lost)
    assert emulator.files[LEASE_NAME][1] == b"another token"
