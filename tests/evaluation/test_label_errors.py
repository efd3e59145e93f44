import dataclasses
import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.label_errors import KINDS, corrupt_labels, score_ranking
from tests.support.commands import run_command
from tests.support.factories import (
    create_detection_table,
    create_perfect_detections,
    create_split,
    create_synthetic_splits,
    write_voc,
)
from yolo_jax.evaluation.label_errors import rank_label_errors
from yolo_jax.reports.comp4 import write_comp4
from yolo_jax.reports.label_error_report import describe_label_error

BOX, DISTANT_BOX = (10, 10, 30, 30), (60, 60, 80, 80)
CORRECT_IMAGE_COUNT = 30


def rank_image(objects, *detections, names=("a", "b")):
    """Returns the errors of one image, which is ranked together with correctly labeled ones."""
    split = create_split(objects, *[[(BOX, 0), (DISTANT_BOX, 1)]] * CORRECT_IMAGE_COUNT, names=names)
    table = create_perfect_detections(split)
    table = table.take(table.images > 0)
    if detections:
        table = table.append(create_detection_table(*((0, *detection) for detection in detections)))
    return [describe_label_error(error, split) for error in rank_label_errors(table, split)]


@pytest.mark.parametrize(
    ("objects", "detections", "expected"),
    [
        ([], [(0, 0.9, BOX), (1, 0.3, BOX)], ("missing", None, "a")),
        ([(BOX, 0)], [], ("spurious", "a", None)),
        ([(BOX, 0)], [(1, 0.9, BOX), (0, 0.01, BOX)], ("wrong_class", "a", "b")),
        ([(BOX, 0)], [(0, 0.9, (10, 10, 22, 22))], ("loose", "a", "a")),
    ],
    ids=KINDS,
)
def test_each_error_has_one_row_of_its_kind(objects, detections, expected):
    (row,) = rank_image(objects, *detections)
    assert (row["kind"], row["label"], row["detection"] and row["detection"]["label"]) == expected
    assert row["box"] == list(BOX)
    assert 0.3 < row["score"] <= 1


def test_overlapping_correct_labels_are_not_suspected():
    rider_box = (12, 8, 30, 30)
    assert not rank_image([(BOX, 0), (rider_box, 1)], (0, 0.9, BOX), (1, 0.95, rider_box))


def test_unlabeled_neighbor_is_missing_and_not_loose():
    rows = rank_image([(BOX, 0)], (0, 0.8, BOX), (0, 0.9, (20, 10, 40, 30)))
    assert [row["kind"] for row in rows] == ["missing"]


def test_difficult_objects_and_crowds_are_not_suspected_and_account_for_detections():
    crowd = ((50, 50, 100, 100), 1, True, True)
    assert not rank_image([(BOX, 0, True), ((0, 40, 9, 49), 0, True), crowd], (0, 0.9, BOX), (1, 0.9, DISTANT_BOX))


def test_labels_of_undetected_class_are_not_suspected():
    assert not rank_image([(BOX, 2)] * 20, names=("a", "b", "unknown to the model"))


def test_ranking_locates_planted_errors_with_noisy_detections():
    (split,) = create_synthetic_splits(train=300)
    corrupted_split, errors = corrupt_labels(split, seed=0)
    rng = np.random.default_rng(0)
    table = create_perfect_detections(split)
    table = table._replace(
        scores=rng.uniform(0.4, 1, table.scores.shape), boxes=table.boxes + rng.normal(0, 1, table.boxes.shape)
    )
    ranking = rank_label_errors(table, corrupted_split)
    assert [error.score for error in ranking] == sorted((error.score for error in ranking), reverse=True)
    rows = [describe_label_error(e, corrupted_split) | {"image": split.samples[e.image_index].name} for e in ranking]
    assert score_ranking(rows, errors, split.objects)["recall_with_kind"] > 0.9


def test_report_lists_and_draws_label_errors_and_protects_other_files(tmp_path):
    (split,) = create_synthetic_splits(val=8)
    write_comp4(create_perfect_detections(split), split, tmp_path / "detections")
    sample = split.samples[0]
    wrong_labels = np.append((sample.labels[0] + 1) % len(split.class_names), sample.labels[1:])
    samples = [dataclasses.replace(sample, labels=wrong_labels), *split.samples[1:]]
    data = write_voc(tmp_path / "data", [dataclasses.replace(split, samples=samples)])
    flags = [f"--detections={tmp_path / 'detections'}", f"--data={data}", f"--report={tmp_path}"]
    for _ in range(2):
        run_command("evaluate", *flags)
    (row,) = json.loads((tmp_path / "label_errors.json").read_text())
    assert (row["image"], row["kind"]) == (f"{data}/val/pictures/{sample.name}.png", "wrong_class")
    assert row["box"] == pytest.approx(sample.boxes[0], abs=0.01)
    assert row["label_file"] == f"{data}/val/marks/{sample.name}.xml"
    assert Image.open(tmp_path / "label_errors.jpg").width > 300

    (tmp_path / "label_errors.json").write_text(json.dumps([row | {"reviewed": True}], indent=1))
    with pytest.raises(SystemExit, match=r"label_errors\.json exists"):
        run_command("evaluate", *flags)
