"""What a run's evaluation reports, and which images count as held out afterwards."""

import shutil

import numpy as np
import pytest

import yolo_jax as yj
from tests.support.training_setup import create_tiny_config
from yolo_jax.training.run.metrics import MetricWriter, read_log


@pytest.fixture(scope="module")
def finished_run(scenes, tmp_path_factory):
    """Trains on a dataset with no splits. Returns (dataset path, run directory, detector, TensorBoard summaries)."""
    root, summaries = tmp_path_factory.mktemp("evaluation"), {}
    data = shutil.copytree(scenes / "train", root / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MetricWriter, "write_config", lambda writer, config: summaries.update(config=config))
        patch.setattr(MetricWriter, "write_scalars", lambda writer, step, scalars: summaries.update(scalars))
        patch.setattr(MetricWriter, "write_images", lambda writer, step, images: summaries.update(images))
        config = create_tiny_config(data=str(data), **{"augment.enabled": False})
        return data, root / "run", yj.train(config, root / "run"), summaries


def test_evaluate_on_returned_detector_scores_only_held_out_images(finished_run):
    data, workdir, detector, _ = finished_run
    report = yj.evaluate(detector, data)
    assert report.images == len(detector.split_membership.val) == 16 - len(detector.split_membership.train)
    assert 0 < report.images < 8
    assert report.map == pytest.approx(read_log(workdir / "log.jsonl")[-1]["map"])


def test_tensorboard_gets_config_class_ap_and_images(finished_run):
    data, _, detector, summaries = finished_run
    assert summaries["config"]["batch_size"] == 4
    expected_ap = {f"ap/{name}": ap for name, ap in yj.evaluate(detector, data).ap.items()}
    assert {tag: value for tag, value in summaries.items() if tag.startswith("ap/")} == pytest.approx(expected_ap)
    assert (summaries["detections/0"].dtype, summaries["detections/0"].shape[-1]) == (np.uint8, 3)


def test_val_loss_is_mean_loss_of_held_out_images(finished_run):
    data, workdir, detector, _ = finished_run
    val_split = yj.evaluate(detector, data).matches.split
    images, objects = next(yj.create_batches(val_split, len(val_split), detector.input_size))
    expected = yj.yolo_loss(yj.forward(detector, images), objects, detector.grid).total.mean()
    assert read_log(workdir / "log.jsonl")[-1]["val_loss"] == pytest.approx(float(expected), rel=1e-4)
