import shutil
from pathlib import Path

import pytest

from tests.support.commands import read_json, run_command
from tests.support.factories import TINY_CONFIG_OVERRIDES, create_synthetic_splits, write_voc

REPORT_IMAGES = {"curves.png", "precision_recall.png", "confusion.png", "errors.png", "worst.jpg", "detections.jpg"}


def test_train_report_matches_evaluate_on_holdout(tmp_path, capsys):
    data = write_voc(tmp_path / "data", create_synthetic_splits(train=21))
    overrides = [f"--config.{name}={value}" for name, value in (TINY_CONFIG_OVERRIDES | {"report": True}).items()]
    run_command("train", "--config=demo", f"--data={data}", *overrides, "--config.seed", "3")
    assert "held out as val" in capsys.readouterr().out

    run_command("evaluate", "--model=runs/demo", "--json=report.json", "--comp4=comp4")
    report = read_json("report.json")
    training_report = read_json("runs/demo/report/report.json")
    assert (report["images"], report["metric"]) == (training_report["images"], "area")
    assert report["map"] == pytest.approx(training_report["map"])
    assert 0 < report["images"] < 10

    moved_data = shutil.copytree(data, tmp_path / "moved")
    run_command("evaluate", "--model=runs/demo", f"--data={moved_data}", "--json=moved.json")
    assert read_json("moved.json") == report
    run_command("evaluate", "--detections=comp4", f"--data={data}", "--split=val", "--json=comp4.json")
    assert read_json("comp4.json")["ap"] == pytest.approx(report["ap"])

    has_label_errors = bool(read_json("runs/demo/report/label_errors.json"))
    expected_images = REPORT_IMAGES | ({"label_errors.jpg"} if has_label_errors else set())
    assert {path.name for path in Path("runs/demo").rglob("*.*g") if path.is_file()} == expected_images
    assert list(Path("runs/demo/tensorboard").glob("events.*"))
