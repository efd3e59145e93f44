"""Runs the programs and the notebook in examples/, on small models and datasets."""

import contextlib
import json
import re
import runpy
import sqlite3
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib import cbook

import yolo_jax as yj
from tests.support.factories import TINY_CONFIG_OVERRIDES, create_tiny_detector
from yolo_jax.ops.class_names import VOC_CLASSES
from yolo_jax.training.run.metrics import read_log

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
NOTEBOOK_PATH = EXAMPLES_DIRECTORY / "paper_walkthrough.ipynb"


@pytest.fixture
def run_example(monkeypatch, tmp_path, capsys):
    """Returns a function that runs an example as the main program, in `tmp_path`, and returns its stdout."""
    monkeypatch.chdir(tmp_path)

    def run_script(filename, *arguments):
        monkeypatch.setattr(sys, "argv", [filename, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES_DIRECTORY / filename), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def read_code_cells():
    cells = json.loads(NOTEBOOK_PATH.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


def test_train_nnx_reduces_loss(run_example, scenes):
    stdout = run_example("train_nnx.py", f"--data={scenes}", "--steps=8", "--batch-size=8")
    first_loss, last_loss = map(float, re.findall(r"loss (\S+)", stdout))
    assert last_loss < 0.7 * first_loss


def test_predict_sharded_matches_single_device(run_example, model_file, detector):
    image_path = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    summary, *detection_lines = run_example("predict_sharded.py", f"--model={model_file}", image_path).splitlines()

    assert f"{jax.device_count()} images, including {jax.device_count() - 1} of padding" in summary
    assert "('batch'" in summary.partition("spec=")[2]
    expected = jax.device_get(yj.predict(detector, yj.read_image(image_path)))
    assert len(detection_lines) == expected.valid.sum() > 0
    actual_boxes = [json.loads(line[line.rindex("[") :]) for line in detection_lines]
    # The example resizes with Pillow, which rounds to uint8.
    np.testing.assert_allclose(np.sort(actual_boxes, 0), np.sort(expected.boxes[expected.valid], 0), atol=2)


def test_log_to_tracker_stores_every_log_row(run_example, scenes, tmp_path, one_device):
    overrides = TINY_CONFIG_OVERRIDES | {"data": str(scenes), "steps": 2, "log_every": 1, "report": False}
    overrides |= {"eval_split": "", "evaluations": 0}
    (tmp_path / "tiny.py").write_text(
        "from yolo_jax.training.config import apply_overrides, defaults\n"
        f"def get_config(): return apply_overrides(defaults(), {overrides!r})\n"
    )
    run_example("log_to_tracker.py", "--config=tiny.py")

    with contextlib.closing(sqlite3.connect(tmp_path / "runs/metrics.db")) as database:
        stored_losses = dict(database.execute("SELECT step, value FROM metrics WHERE name = 'loss'"))
    logged_losses = {row["step"]: row["loss"] for row in read_log(tmp_path / "runs/tracked/log.jsonl")}
    assert list(logged_losses) == [1, 2]
    assert stored_losses == pytest.approx(logged_losses, rel=1e-4)


def test_notebook_has_no_stored_outputs():
    assert not any(cell["outputs"] or cell["execution_count"] for cell in read_code_cells())


def test_notebook_matches_predict_and_yolo_loss(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A narrow version of the bundled detector. A path that exists takes precedence over the name.
    yj.save(create_tiny_detector("paper", "dense_tied", 448, 1 / 32, yj.Grid(), names=VOC_CLASSES), "voc_yolov1")
    figures = []
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: figures.append(plt.gcf()))
    namespace = {}
    for cell in read_code_cells():
        exec("".join(cell["source"]), namespace)
    plt.close("all")

    assert len(figures) == 5
    assert len(figures[1].axes[0].patches) == 98
    for name, value in (namespace["terms"] | {"total": namespace["total"]}).items():
        np.testing.assert_allclose(value, getattr(namespace["loss"], name), rtol=1e-4, atol=1e-7, err_msg=name)
    expected = yj.predict(namespace["detector"], namespace["image"])
    assert expected.valid.any()
    np.testing.assert_allclose(namespace["pixel_boxes"], expected.boxes, atol=0.01)
