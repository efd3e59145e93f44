"""With keep=best, a run from a trained detector never saves a model that scores below its initial weights."""

import dataclasses
import logging
import signal

import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.tiny_runs import train_tiny_run
from yolo_jax.evaluation.report import Report
from yolo_jax.training.tasks.detection import DetectionTask


@pytest.fixture(scope="module")
def initial_detector(scenes, tmp_path_factory):
    return train_tiny_run(scenes, tmp_path_factory.mktemp("start"), checkpoint_every_seconds=1000)


def fine_tune(initial_detector, scenes, tmp_path, **overrides):
    yj.save(initial_detector, tmp_path / "start.safetensors")
    overrides = {"start": str(tmp_path / "start.safetensors"), "keep": "best", "eval_split": "val"} | overrides
    return train_tiny_run(scenes, tmp_path / "run", checkpoint_every_seconds=1000, **overrides)


@pytest.mark.parametrize(("final_map", "keeps_initial"), [(0.4, True), (0.6, False)])
def test_keep_best_compares_with_initial_model(
    initial_detector, scenes, tmp_path, monkeypatch, caplog, final_map, keeps_initial
):
    caplog.set_level(logging.INFO, "yolo_jax")
    monkeypatch.setattr(Report, "map", property(lambda _: final_map if "first step" in caplog.text else 0.5))
    detector = fine_tune(initial_detector, scenes, tmp_path)
    assert jax.tree.all(jax.tree.map(np.array_equal, detector.variables, initial_detector.variables)) == keeps_initial
    assert f"50.0 before training, {100 * max(final_map, 0.5):.1f} for the saved model" in caplog.text
    assert ("did not improve" in caplog.text) == keeps_initial


def test_initial_model_is_scored_and_kept_at_its_own_input_size(
    initial_detector, scenes, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "yolo_jax")
    monkeypatch.setattr(Report, "map", property(lambda _: 0.4 if "first step" in caplog.text else 0.5))
    detector = fine_tune(initial_detector, scenes, tmp_path, input_size=64)
    assert detector.input_size == initial_detector.input_size
    jax.tree.map(np.testing.assert_array_equal, detector.variables, initial_detector.variables)


@pytest.fixture(scope="module")
def trained_detector(initial_detector, scenes, tmp_path_factory):
    return fine_tune(initial_detector, scenes, tmp_path_factory.mktemp("trained"), keep="last", eval_split="")


def assert_interpolated(detector, initial_detector, trained_detector, coefficient):
    def assert_close(actual, initial, trained):
        np.testing.assert_allclose(actual, initial + coefficient * (trained - initial), atol=1e-6)

    jax.tree.map(assert_close, detector.variables, initial_detector.variables, trained_detector.variables)


@pytest.mark.parametrize(
    ("maps", "expected_coefficient"),  # The mAPs at 0, 0.25, 0.125, 0.5 and 1.
    [
        ([0.5, 0.51, 0.5, 0.52, 0.55], 0.25),  # On 7 images, a few points may be chance.
        ([0.5, 0.49, 0.49, 0.51, 0.52], 0.0),
        ([0.5, 0.49, 0.51, 0.51, 0.52], 0.125),
        ([0.1, 0.2, 0.15, 0.4, 0.7], 1.0),
    ],
)
def test_keep_best_raises_interpolation_only_for_clear_gain(
    initial_detector, trained_detector, scenes, tmp_path, monkeypatch, maps, expected_coefficient
):
    score_detections, remaining_maps = DetectionTask._score_detections, iter(maps)

    def replace_score(*args, **kwargs):
        return dataclasses.replace(score_detections(*args, **kwargs), score=next(remaining_maps))

    monkeypatch.setattr(DetectionTask, "_score_detections", replace_score)
    detector = fine_tune(initial_detector, scenes, tmp_path, interpolation=0.25)
    assert_interpolated(detector, initial_detector, trained_detector, expected_coefficient)


def test_resumed_run_interpolates_without_initial_model_file(initial_detector, trained_detector, scenes, tmp_path):
    start_path = tmp_path / "start.safetensors"
    yj.save(initial_detector, start_path)
    overrides = {"start": str(start_path), "interpolation": 0.25}

    def interrupt(step, metrics):
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        train_tiny_run(scenes, tmp_path / "run", [interrupt], **overrides)
    start_path.unlink()
    detector = train_tiny_run(scenes, tmp_path / "run", **overrides)
    assert_interpolated(detector, initial_detector, trained_detector, 0.25)


def test_run_lists_removed_classes(initial_detector, scenes, tmp_path, caplog):
    caplog.set_level(logging.INFO, "yolo_jax")
    class_names = ("forklift", *initial_detector.class_names[1:])
    fine_tune(dataclasses.replace(initial_detector, class_names=class_names), scenes, tmp_path)
    assert any(message.endswith("no longer detects: forklift") for message in caplog.messages)
