import json
from pathlib import Path

import jax
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import yolo_jax as yj
from tests.support.commands import read_json, run_command
from tests.support.factories import create_synthetic_splits, write_coco
from yolo_jax.data.audit import audit_and_report
from yolo_jax.evaluation.split_detection import detect_split


def test_detect_split_is_independent_of_device_count(detector, monkeypatch):
    split = audit_and_report(create_synthetic_splits(val=37)[0])
    four_device_table = detect_split(detector, split)
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    one_device_table = detect_split(detector, split)
    assert sorted(set(four_device_table.images)) == list(range(37))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), four_device_table, one_device_table)


def test_coco_results_match_pycocotools(model_file, tmp_path):
    data = write_coco(tmp_path / "data", create_synthetic_splits(train=2, val=60))
    annotations = data / "annotations/instances_val.json"
    model_flag = f"--model={model_file}"
    run_command("evaluate", model_flag, f"--data={data}", "--coco=evaluated.json", "--json=report.json")
    thresholds = ["--score-threshold=0.001", "--iou-threshold=0.5"]
    run_command("predict", data / "val", model_flag, "--coco=predicted.json", f"--coco-ids={annotations}", *thresholds)
    reported_aps = list(read_json("report.json")["coco"].values())[:3]
    for results_path, tolerance in (("evaluated.json", 1e-9), ("predicted.json", 0.02)):  # `predict` rounds boxes.
        ground_truth = COCO(annotations)
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(results_path), "bbox")
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
        assert reported_aps == pytest.approx(evaluator.stats[:3], rel=tolerance)
        assert evaluator.stats[1] > 0
    with pytest.raises(SystemExit, match="an input"):
        run_command("evaluate", model_flag, f"--data={data}", f"--coco={annotations}")


@pytest.mark.parametrize("indent", [None, 0, "\t"])
def test_coco_flag_does_not_overwrite_results_of_another_tool(indent, model_file, scenes):
    text = json.dumps([{"image_id": 1, "category_id": 1, "bbox": [1.0, 2.0, 3.0, 4.0], "score": 0.5}], indent=indent)
    Path("results.json").write_text(text)
    for arguments in (["evaluate", f"--data={scenes}"], ["predict", scenes / "val/pictures"]):
        with pytest.raises(SystemExit, match=r"results\.json exists"):
            run_command(*arguments, f"--model={model_file}", "--coco=results.json")
    assert Path("results.json").read_text() == text


def test_evaluate_across_classes_leaves_no_stacked_boxes(model_file, scenes):
    arguments = ["evaluate", f"--model={model_file}", f"--data={scenes}", "--json=report.json", "--coco=results.json"]
    for extra_flags in ([], ["--across-classes"]):
        run_command(*arguments, *extra_flags)
        boxes = np.array([record["bbox"] for record in read_json("results.json") if record["image_id"] == 1])
        boxes[:, 2:] += boxes[:, :2]
        has_stacked_boxes = np.triu(yj.box_iou(boxes[:, None], boxes[None]), 1).max() > 0.99
        assert read_json("report.json")["across_classes"] == bool(extra_flags) != has_stacked_boxes
    assert read_json("report.json")["threshold"]["across_classes"]
