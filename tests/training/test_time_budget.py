"""Fitting a run to `config.minutes`. The clock is mocked, so no result depends on the machine's speed."""

import json
import types

import numpy as np
import pytest

import yolo_jax as yj
from tests.support.factories import TINY_CONFIG_OVERRIDES, create_split
from tests.support.training_process import read_run_result
from yolo_jax.data.batches import MapDataset
from yolo_jax.training import loop, time_budget
from yolo_jax.training.config import apply_overrides, defaults
from yolo_jax.training.run.metrics import read_log
from yolo_jax.training.train import run_training

pytestmark = pytest.mark.usefixtures("one_device")
CURRENT_TIME = 100.0


def create_config(data, **overrides):
    base_overrides = {name: value for name, value in TINY_CONFIG_OVERRIDES.items() if name != "steps"}
    base_overrides |= {"data": str(data), "eval_split": "", "augment.enabled": False}
    return apply_overrides(defaults(), base_overrides | overrides)


def mock_timings(monkeypatch, compile_seconds, step_seconds):
    timing = time_budget.StageTiming(compile_seconds, step_seconds)
    monkeypatch.setattr(time_budget, "time", types.SimpleNamespace(time=lambda: CURRENT_TIME))
    monkeypatch.setattr(time_budget, "_measure_stage_time", lambda *args: timing)


def test_steps_fill_remaining_minutes_and_are_reused_on_resume(scenes, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "yolo_jax")
    mock_timings(monkeypatch, compile_seconds=20, step_seconds=10)
    run_training(create_config(scenes, minutes=3), tmp_path, start_time=CURRENT_TIME - 95)
    assert json.loads((tmp_path / "config.json").read_text())["steps"] == (180 - 95 - 20) // 10
    assert read_log(tmp_path / "log.jsonl")[-1]["step"] == 6

    expected_result = read_run_result(tmp_path)
    mock_timings(monkeypatch, compile_seconds=0, step_seconds=1)
    run_training(create_config(scenes, minutes=3), tmp_path, CURRENT_TIME)
    assert "already finished" in caplog.text
    assert read_run_result(tmp_path) == expected_result
    with pytest.raises(yj.UserError, match="was started with the time budget"):
        run_training(create_config(scenes), tmp_path, CURRENT_TIME)
    with pytest.raises(yj.UserError, match=r"minutes: 3.0 -> 4.0"):
        run_training(create_config(scenes, minutes=4), tmp_path, CURRENT_TIME)


def test_budget_below_fixed_costs_is_rejected(scenes, tmp_path, monkeypatch):
    mock_timings(monkeypatch, compile_seconds=90, step_seconds=1)
    with pytest.raises(yj.UserError, match="leaves no time"):
        run_training(create_config(scenes, minutes=1), tmp_path, CURRENT_TIME)


def test_stage_time_weights_each_object_bucket_by_its_batches(monkeypatch):
    annotation = ((0, 0, 50, 50), 0)
    split = create_split([annotation] * 1000, *[[annotation] * 2] * 9)
    objects = yj.Objects(np.zeros((1000, 4)), np.zeros(1000, int), np.ones(1000, bool))
    task = types.SimpleNamespace(
        config=types.SimpleNamespace(batch_size=2),
        data=types.SimpleNamespace(train_split=split),
        load_dummy_examples=lambda stage: MapDataset(np.array([1000]), lambda index: (objects,)),
    )

    def charge_per_object_row(task, stage, dataset, seconds):
        return time_budget.StageTiming(compile_seconds=5, step_seconds=len(dataset[0][0].valid))

    monkeypatch.setattr(time_budget, "_measure_step_time", charge_per_object_row)
    assert time_budget._measure_stage_time(task, None, 1.0) == pytest.approx((10, 0.81 * 2 + 0.19 * 1000))


def test_multi_day_estimate_suggests_minutes(scenes, tmp_path, monkeypatch, caplog):
    """The steps are really timed here. Two billion of them take days on any machine."""
    caplog.set_level("INFO", "yolo_jax")
    monkeypatch.setattr(loop, "run_training_loop", lambda *args: None)
    run_training(create_config(scenes, steps=2_000_000_000), tmp_path, start_time=0.0)
    assert "days on this host. --config.minutes=N" in caplog.text
