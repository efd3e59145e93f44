import json
from pathlib import Path

import numpy as np
import pytest

import yolo_jax as yj
from tests.support.factories import (
    create_detection_table,
    create_perfect_detections,
    create_split,
    create_synthetic_splits,
    write_coco,
    write_file,
    write_yolo,
)
from yolo_jax.cli.main import main
from yolo_jax.data.samples import Split
from yolo_jax.evaluation import coco_ap
from yolo_jax.evaluation.report import evaluate_detections
from yolo_jax.reports.comp4 import write_comp4
from yolo_jax.reports.evaluation_report import format_ap_table


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_coco_results(data, spec):
    """Runs `evaluate --coco` on perfect detections, and returns the split and the results."""
    split = yj.open_dataset(data).split(spec)
    write_comp4(create_perfect_detections(split), split, Path("detections"))
    main(["evaluate", f"--data={data}", f"--split={spec}", "--detections=detections", "--coco=results.json"])
    return split, json.loads(Path("results.json").read_text())


def get_object_keys(records):
    return {(record["image_id"], record["category_id"], *np.round(record["bbox"], 2)) for record in records}


def assert_results_are_annotations(split, results, label_paths):
    annotations = [record for path in label_paths for record in json.loads(path.read_text())["annotations"]]
    assert len(results) == split.objects
    assert get_object_keys(results) <= get_object_keys(annotations)


@pytest.mark.parametrize("spec", ["val+test", "test[1:]"])
def test_coco_results_use_ids_of_each_label_file(spec):
    data = write_coco(Path("data"), create_synthetic_splits(train=1, val=2, test=3), image_id_stride=100)
    assert_results_are_annotations(*write_coco_results(data, spec), data.rglob("*.json"))
    assert not Path("results_truth.json").exists()


def test_coco_results_use_dataset_ids_for_holdout():
    (train,) = create_synthetic_splits(train=10)
    data = write_coco(Path("data"), [Split("trainval", train.class_names, train.samples)])
    assert_results_are_annotations(*write_coco_results(data, "val"), data.rglob("*.json"))


def test_coco_results_use_dataset_ids_with_class_map():
    data = write_coco(Path("data"), create_synthetic_splits(val=4))
    split, _ = write_coco_results(data, "val")
    Path("detections/comp4_det_val_disc.txt").rename("detections/comp4_det_val_circle.txt")
    main(["evaluate", f"--data={data}", "--detections=detections", "--coco=results.json", "--class-map=disc=circle"])
    assert_results_are_annotations(split, json.loads(Path("results.json").read_text()), data.rglob("*.json"))


def test_coco_results_reject_image_id_shared_between_files():
    data = write_coco(Path("data"), create_synthetic_splits(val=1, test=1))
    with pytest.raises(SystemExit, match="both use the image id 500"):
        write_coco_results(data, "val+test")
    assert not Path("results.json").exists()


def test_coco_ground_truth_overwrites_only_its_own_file():
    data, truth_path = write_yolo(Path("data"), create_synthetic_splits(val=2)), Path("results_truth.json")
    for _ in range(2):
        assert_results_are_annotations(*write_coco_results(data, "val"), [truth_path])
    user_labels = '{"info": {}, "images": [{"id": 1, "file_name": "a.jpg"}], "annotations": []}'
    write_file(truth_path, user_labels)
    with pytest.raises(SystemExit, match=r"results_truth\.json"):
        write_coco_results(data, "val")
    assert truth_path.read_text() == user_labels


@pytest.mark.parametrize(("object_count", "expected_cap"), [(100, 100), (101, 300), (300, 600)])
def test_coco_ap_cap_grows_with_object_count_and_is_printed(object_count, expected_cap):
    split = create_split([((index, 0, index + 1, 1), 0) for index in range(object_count)])
    detections = create_perfect_detections(split)
    scores = coco_ap.compute_coco_ap(detections, split)
    assert [scores["ap"], scores["ap50"], scores["ap75"]] == pytest.approx([1, 1, 1])
    assert f"at most {expected_cap} detections" in format_ap_table(evaluate_detections(detections, split), scores)
    assert scores["max_detections"] == expected_cap


def test_coco_ap_is_unchanged_by_clustering(monkeypatch):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 60, (3, 20, 2))
    boxes = np.concatenate([corners, corners + 20], axis=-1)
    images = [[(box, 0, rng.random() < 0.1) for box in image_boxes] for image_boxes in boxes]
    split = create_split(*images, [])
    # The first image exceeds the cap, the third has no detections, and the last has no objects.
    rows = [
        (index, 0, rng.random(), boxes[index % 3, rng.integers(20)] + rng.uniform(-3, 3, 4))
        for index in [0] * 150 + [1] * 30 + [3] * 5
    ]
    detections = create_detection_table(*rows)
    expected = coco_ap.compute_coco_ap(detections, split)
    monkeypatch.setattr(coco_ap, "COCO_MAX_DETECTIONS", 1)
    monkeypatch.setattr(coco_ap, "choose_max_detections", lambda _: 100)
    assert coco_ap.compute_coco_ap(detections, split) == expected
    assert 0.05 < expected["ap"] < 0.9
