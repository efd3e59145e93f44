"""Runs with start=distil that release 0.2.0 wrote, each stopped at step 1 of 2, and the model that they ended with."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import yolo_jax as yj
from yolo_jax.training.config import load_config
from yolo_jax.training.tasks import distillation
from yolo_jax.weights.loading import load_model

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture(autouse=True)
def _unpack_runs(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parents[1] / "released/nested_distillation.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(distillation, "load_teacher", lambda options: load_model(tmp_path / "teacher.safetensors"))


@pytest.mark.parametrize("workdir", ["stopped_in_distillation", "stopped_in_detection"])
def test_released_run_resumes_to_same_model(workdir, caplog):
    caplog.set_level("INFO", "yolo_jax")
    detector = yj.train(yj.get_config(f"{workdir}/config.json"), workdir)
    assert "resumed from step 1" in caplog.text
    expected = yj.load("final.safetensors").variables
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), detector.variables, expected)


def test_current_recipe_does_not_overwrite_released_run():
    with pytest.raises(yj.UserError, match=r"--config=stopped_in_distillation/config\.json"):
        yj.train(load_config("voc_fast", {"data": "data"}), "stopped_in_distillation")


def test_new_run_with_start_distil_names_replacement():
    with pytest.raises(yj.UserError, match=r"has been removed.*--config\.start=imitate"):
        yj.train(load_config("voc_fast", {"data": "data", "start": "distil"}), "new_run")
