import json
import os
import resource
import shutil
import signal
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import yolo_jax as yj
from tests.support.factories import write_file
from tests.support.tiny_runs import TOTAL_STEPS, read_files, train_tiny_run
from tests.support.training_process import read_run_result
from yolo_jax.data import batches
from yolo_jax.evaluation.best_thresholds import Threshold
from yolo_jax.evaluation.report import Report
from yolo_jax.runtime import checkpoint_io, devices, distributed
from yolo_jax.training import input_pipeline, loop
from yolo_jax.training.run.checkpoint_writer import AsyncCheckpointWriter
from yolo_jax.training.run.checkpoints import CheckpointStore
from yolo_jax.training.run.directory import RunDirectory
from yolo_jax.training.run.loop_state import LoopState
from yolo_jax.training.run.metrics import read_log
from yolo_jax.training.step import TrainState


def assert_model_is_finite(workdir):
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(yj.load(workdir)))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_checkpoint_and_resume_is_bitwise_identical(scenes, finished_run, tmp_path, caplog, signal_number):
    previous_handler = signal.getsignal(signal_number)
    with pytest.raises(KeyboardInterrupt) as raised:
        train_tiny_run(scenes, tmp_path, [lambda *_: signal.raise_signal(signal_number)], checkpoint_every_seconds=1000)
    assert raised.value.signal_number == signal_number
    assert signal.getsignal(signal_number) is previous_handler
    train_tiny_run(scenes, tmp_path, checkpoint_every_seconds=1000)
    assert "resumed from step 3" in caplog.text
    assert read_run_result(tmp_path) == read_run_result(finished_run)


def truncate_files(checkpoint_path):
    for path, content in read_files(checkpoint_path).items():
        path.write_bytes(content[: len(content) // 2])


def change_checksum(checkpoint_path):
    path = checkpoint_path / "progress/metadata"
    record = json.loads(path.read_text())
    record["checksums"][max(record["checksums"])] ^= 1
    write_file(path, json.dumps(record))


@pytest.mark.parametrize(("corrupt", "reason"), [(truncate_files, ""), (change_checksum, "checksum mismatch")])
def test_corrupt_checkpoint_falls_back_to_previous(scenes, finished_run, run_copy, caplog, corrupt, reason):
    corrupt(run_copy / f"checkpoints/{TOTAL_STEPS}")
    train_tiny_run(scenes, run_copy)
    (warning,) = (message for message in caplog.messages if "is corrupt" in message)
    assert reason in warning
    assert f"resumed from step {TOTAL_STEPS - 1}" in caplog.text
    assert len(list(run_copy.glob("corrupt_checkpoint_*"))) == 1
    assert read_run_result(run_copy) == read_run_result(finished_run)


def test_only_corrupt_checkpoints_are_reported_and_retained(scenes, run_copy):
    for path in (run_copy / "checkpoints").iterdir():
        change_checksum(path)
    expected = read_files(run_copy / "checkpoints")
    with pytest.raises(yj.UserError, match=r"(?s)No checkpoint in .* can be read.*--config\.start="):
        train_tiny_run(scenes, run_copy)
    assert read_files(run_copy / "checkpoints") == expected


# After a failed write, TensorStore completes its other writes on an event loop that Orbax has closed.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_full_disk_retains_last_checkpoint_and_unrelated_files(scenes, finished_run, tmp_path, monkeypatch):
    save = CheckpointStore.save
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    unrelated_names = ("checkpoints/notes/a.txt", "checkpoints/best/b.txt", ".notes.partial")
    unrelated_paths = [tmp_path / name for name in unrelated_names]
    expected = {}

    def save_with_full_disk_at_step_4(store, state, loop_state):
        if loop_state.step == 4:
            for path in unrelated_paths:
                write_file(path, "unrelated")
            expected.update(read_files(tmp_path / "checkpoints"))
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, original_limits[1]))
        try:
            save(store, state, loop_state)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "save", save_with_full_disk_at_step_4)
        with pytest.raises(yj.UserError, match="free some space"):
            train_tiny_run(scenes, tmp_path)
    assert {path: path.read_bytes() for path in expected} == expected
    assert CheckpointStore(tmp_path / "checkpoints").list_steps() == [2, 3]
    train_tiny_run(scenes, tmp_path)
    assert not list(tmp_path.glob("checkpoints/*tmp*"))
    assert read_run_result(tmp_path) == read_run_result(finished_run)
    assert [path.read_text() for path in unrelated_paths] == ["unrelated"] * 3


def test_write_that_outlasts_failed_save_does_not_mask_its_error_and_is_removed_on_restore(tmp_path, monkeypatch):
    incomplete_path = tmp_path / "4.orbax-checkpoint-tmp"
    remove_directory = os.rmdir

    def fail_to_write(*_):
        incomplete_path.mkdir()
        raise ValueError("No space left on device")

    def remove_directory_after_late_write(*arguments, **options):
        write_file(incomplete_path / "late_array", "data")
        remove_directory(*arguments, **options)

    store = CheckpointStore(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_io, "write_checkpoint", fail_to_write)
        patch.setattr(os, "rmdir", remove_directory_after_late_write)
        with pytest.raises(ValueError, match="No space left"):
            store.save(TrainState({}, {}, {}, (), {}), mock.Mock(step=4))
    assert incomplete_path.exists()
    assert store.restore(mock.Mock()) is None
    assert not list(tmp_path.iterdir())


def test_checkpoint_larger_than_free_space_is_not_started(scenes, run_copy, monkeypatch):
    shutil.rmtree(run_copy / f"checkpoints/{TOTAL_STEPS}")
    expected = read_files(run_copy / "checkpoints")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=1000))
    with pytest.raises(yj.UserError, match="a checkpoint needs 2 MB"):
        train_tiny_run(scenes, run_copy)
    assert read_files(run_copy / "checkpoints") == expected


def test_training_overlaps_checkpoint_write_with_small_image_cache(scenes, finished_run, tmp_path, monkeypatch):
    save = CheckpointStore.save
    row_logged = threading.Event()
    logged_before_save = []

    def save_after_first_row(*arguments):
        logged_before_save.append(row_logged.wait(60))
        save(*arguments)

    monkeypatch.setattr(CheckpointStore, "save", save_after_first_row)
    three_images_bytes = 3 * 32 * 32 * 3
    monkeypatch.setattr(batches, "get_process_memory_limit", lambda: three_images_bytes / batches.CACHE_MEMORY_FRACTION)
    train_tiny_run(scenes, tmp_path, [lambda *_: row_logged.set()])
    assert logged_before_save[0]  # The first checkpoint is of step 1, and the first row of step 2.
    assert read_run_result(tmp_path) == read_run_result(finished_run)


def inject_nans(monkeypatch, steps):
    load_device_batches = input_pipeline.load_device_batches

    def load_batches_with_nans(*arguments):
        for step, (images, objects) in enumerate(load_device_batches(*arguments)):
            yield images / (np.nan if step in steps else 255), objects

    monkeypatch.setattr(input_pipeline, "load_device_batches", load_batches_with_nans)


def test_nonfinite_step_is_skipped_and_counted(scenes, tmp_path, monkeypatch, unchecked_shapes):
    inject_nans(monkeypatch, steps={2})
    train_tiny_run(scenes, tmp_path, checkpoint_every_seconds=1000)
    rows = read_log(tmp_path / "log.jsonl")
    assert [row["skipped"] for row in rows] == [0, 1, 1]
    assert np.isfinite([row["loss"] for row in rows]).all()
    assert_model_is_finite(tmp_path)


def test_diverged_run_stops_with_advice_and_finite_checkpoint(scenes, tmp_path, monkeypatch, unchecked_shapes):
    monkeypatch.setattr(loop, "MAX_CONSECUTIVE_SKIPPED_STEPS", 3)
    inject_nans(monkeypatch, steps=range(1, TOTAL_STEPS))
    with pytest.raises(yj.UserError, match=r"diverged.*learning_rate"):
        train_tiny_run(scenes, tmp_path, checkpoint_every_seconds=1000)
    assert_model_is_finite(tmp_path)
    assert CheckpointStore(tmp_path / "checkpoints").list_steps() == [4]


def test_out_of_memory_error_names_option(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "make_train_step", lambda *_: lambda *_: jnp.ones(1 << 46).block_until_ready())
    with pytest.raises(yj.UserError, match=r"--config\.accumulate=2"):
        train_tiny_run(scenes, tmp_path)


@pytest.mark.parametrize(("eval_split", "expected"), [("val", (0.55, 0.3, True)), ("train", (0.2, 0.4, False))])
def test_model_gets_best_thresholds_only_from_held_out_images(scenes, tmp_path, monkeypatch, eval_split, expected):
    monkeypatch.setattr(Report, "threshold", Threshold(0.55, 1.0, 1.0, 0.3, across_classes=True))
    trained = train_tiny_run(scenes, tmp_path, eval_split=eval_split, checkpoint_every_seconds=1000)
    assert "map" in read_log(tmp_path / "log.jsonl")[-1]
    (tmp_path / "model.safetensors").unlink()
    rebuilt_from_checkpoint = train_tiny_run(scenes, tmp_path, eval_split=eval_split)
    for model in (trained, rebuilt_from_checkpoint):
        assert (model.score_threshold, model.iou_threshold, model.across_classes) == expected
        assert model.aspect_ratios == (1, 1)


def test_keep_best_saves_model_only_when_score_improves(scenes, tmp_path, monkeypatch):
    save_model = AsyncCheckpointWriter.save_model
    saved_steps = []

    def record_save(writer, state, loop_state):
        saved_steps.append(loop_state.step)
        save_model(writer, state, loop_state)

    monkeypatch.setattr(AsyncCheckpointWriter, "save_model", record_save)
    monkeypatch.setattr(loop, "MIN_EVAL_INTERVAL", 2)
    monkeypatch.setattr(Report, "map", property(lambda _: [0.2, 0.9, 0.5][len(read_log(tmp_path / "log.jsonl"))]))
    train_tiny_run(scenes, tmp_path, keep="best", eval_split="val", checkpoint_every_seconds=1000)
    assert saved_steps == [2, 4]


def test_checkpoint_restores_optimizer_state_with_prng_key(tmp_path):
    params = {"params/kernel": jnp.ones(3)}
    expected = TrainState(params, {}, {}, optax.add_noise(0.1, 0.5, key=jax.random.key(7)).init(params), {})
    state = distributed.make_global_arrays(expected, devices.get_replicated_sharding(devices.create_batch_mesh()))
    store = CheckpointStore(tmp_path / "checkpoints")
    with AsyncCheckpointWriter(mock.Mock(), RunDirectory(tmp_path), store) as writer:
        writer.save_checkpoint(state, LoopState(step=1), with_model=False)
    restored, loop_state = store.restore(lambda _: jax.eval_shape(lambda: expected))
    assert loop_state == LoopState(step=1)
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), restored, expected))
