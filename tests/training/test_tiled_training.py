"""Training on tiles: the automatic options, and the agreement of a run's score with `evaluate`."""

import numpy as np
import pytest

import yolo_jax as yj
from tests.data.test_small_objects import create_large_split
from tests.support.training_setup import create_start_template, create_task, create_tiny_config, resolve_without_weights
from yolo_jax.evaluation.split_detection import detect_split
from yolo_jax.training.config import load_config
from yolo_jax.training.custom_components import CustomComponents
from yolo_jax.training.run_summary import log_run_summary
from yolo_jax.training.train import run_training


@pytest.mark.parametrize(
    ("object_side", "overrides", "expected"),
    [
        (12, {}, (128, 224, 16)),
        (12, {"input_size": 448}, (256, 448, 32)),
        (12, {"tile_size": 0}, (0, 560, 40)),
        (12, {"tile_size": 160}, (160, 392, 28)),
        (40, {}, (0, 560, 40)),
        (40, {"input_size": 224}, (0, 224, 16)),
        (24, {"input_size": 1120}, (0, 1120, 80)),
    ],
)
def test_finetune_resolves_tile_size(object_side, overrides, expected):
    config = resolve_without_weights(load_config("finetune", overrides), create_large_split((30, object_side, 0)))
    assert (config.tile_size, config.input_size, config.grid.size) == expected


@pytest.mark.stress
@pytest.mark.parametrize(("tile_size", "is_too_small"), [("auto", False), (0, True)])
def test_run_summary_ignores_small_objects_in_coarse_tiles(tile_size, is_too_small, caplog):
    config = load_config("finetune", {"tile_size": tile_size, "eval_split": "", "keep": "last"})
    split = create_large_split((30, 12, 0), (30, 300, 1))
    task = create_task(config, split, create_start_template(config))
    caplog.set_level("INFO", "yolo_jax")
    log_run_summary(config, task, task.initializer, CustomComponents())
    assert ("too small to learn" in caplog.text) is is_too_small
    assert ("tiles: 128 px" in caplog.text) is not is_too_small


@pytest.mark.parametrize("cached_views", [pytest.param(0, marks=pytest.mark.stress), 1])
def test_run_scores_tiles_as_saved_model_does(scenes, tmp_path, cached_views, one_device):
    overrides = {"data": str(scenes), "tile_size": 80, "steps": 2, "freeze": "all", "cached_views": cached_views}
    task, _ = run_training(create_tiny_config(**overrides), tmp_path, start_time=0)
    detector = yj.load(tmp_path)
    assert detector.tiling == ((80, 20), (160, 40))
    assert {sample.size for sample in task.data.train_split.samples} == {(80, 80), (160, 160)}

    run_detections = task.evaluate(detector.variables).report.matches.detections
    expected = detect_split(detector, task.eval_split)
    for row in np.argsort(-expected.scores)[:50]:
        candidates = run_detections.take(run_detections.images == expected.images[row])
        assert np.abs(candidates.boxes - expected.boxes[None, row]).max(axis=1).min() < 1
