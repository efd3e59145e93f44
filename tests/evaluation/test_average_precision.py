import csv
import dataclasses
import json
import lzma
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import reference_ops
from tests.support.factories import create_detection_table, create_perfect_detections, create_split
from yolo_jax.data.sources import read_dataset_index
from yolo_jax.evaluation.coco_ap import compute_coco_ap
from yolo_jax.evaluation.report import evaluate_detections
from yolo_jax.ops.class_names import VOC_CLASSES
from yolo_jax.reports.comp4 import read_comp4

BOX, DISTANT_BOX = (0, 0, 10, 10), (50, 50, 60, 60)


def test_map_of_reference_detections_matches_published_values(shared, tmp_path):
    archive_path = tmp_path / "labels.tar"
    archive_path.write_bytes(lzma.decompress((shared / "data/voc2007_labels.tar.xz").read_bytes()))
    index, directory = read_dataset_index(str(archive_path)), shared / "reference/voc07_detections"
    split = index.split("test")
    assert (len(split), split.objects, index.split("trainval").objects) == (4952, 14976, 15662)
    report = evaluate_detections(read_comp4(directory, split), split)
    assert report.map == pytest.approx(0.7214368, abs=1e-6)
    assert report.with_metric("area").map == pytest.approx(0.7451794, abs=1e-6)
    # The published values use inexact recall steps, which changes one class.
    published = dict(csv.reader((directory / "published_ap.csv").read_text().splitlines()))
    assert sum(abs(ap - float(published[name])) > 1e-6 for name, ap in report.ap.items()) == 1


@given(st.integers(0, 10**6), st.sampled_from(["voc07", "area"]))
def test_ap_matches_reference_implementation(seed, metric):
    rng = np.random.default_rng(seed)

    def sample_box():  # On a coarse lattice, so that ties and IoUs of exactly 0.5 are common.
        corner = rng.integers(0, 2, 2)
        return (*corner, *(corner + rng.integers(1, 3, 2)))

    def sample_objects():
        return [(sample_box(), rng.integers(2), rng.random() < 0.2) for _ in range(rng.integers(4))]

    split = create_split(*(sample_objects() for _ in range(5)), [(BOX, 0), (BOX, 1)])
    rows = [(rng.integers(6), rng.integers(2), rng.integers(9), sample_box()) for _ in range(40)]
    detections = create_detection_table(*rows)
    expected = [reference_ops.compute_average_precision(detections, split, label, metric) for label in (0, 1)]
    assert list(evaluate_detections(detections, split, metric).ap.values()) == pytest.approx(expected)


def test_ap_omits_class_without_objects_but_not_class_without_detections():
    split = create_split([(BOX, 0), (DISTANT_BOX, 1)], names=("a", "b", "c"))
    detections = create_detection_table((0, 0, 0.9, BOX), (0, 2, 0.9, BOX))
    assert evaluate_detections(detections, split).ap == {"a": 1, "b": 0}


def test_ap_ignores_detections_inside_crowd():
    split = create_split([(BOX, 0), ((40, 40, 100, 100), 0, False, True)])
    detections = create_detection_table((0, 0, 0.9, DISTANT_BOX), (0, 0, 0.8, DISTANT_BOX), (0, 0, 0.1, BOX))
    assert evaluate_detections(detections, split).map == 1


def test_ap_uses_requested_iou():
    split, detections = create_split([(BOX, 0)]), create_detection_table((0, 0, 0.9, (0, 0, 10, 6)))
    assert [evaluate_detections(detections, split, iou=iou).map for iou in (0.5, 0.75)] == [1, 0]


@pytest.mark.parametrize(
    ("image_name", "size", "class_names", "expected"),
    [
        ("000005", (500, 375), VOC_CLASSES, "voc07"),
        ("images/test2007/000005", (375, 500), ("Potted Plant",), "voc07"),
        ("2008_000002", (500, 375), VOC_CLASSES, "area"),
        ("street", (500, 375), VOC_CLASSES, "area"),
        ("000005", (640, 480), VOC_CLASSES, "area"),
        ("000005", (500, 375), ("forklift",), "area"),
    ],
)
def test_default_metric_is_11_point_only_for_voc2007(image_name, size, class_names, expected):
    split = create_split([(BOX, 0)], names=class_names)
    split = dataclasses.replace(split, samples=[dataclasses.replace(split.samples[0], name=image_name, size=size)])
    assert evaluate_detections(create_perfect_detections(split), split).metric == expected


def test_report_counts_false_positives_on_split_without_objects():
    detections = create_detection_table((0, 1, 0.9, BOX), (0, 1, 0.8, DISTANT_BOX), (1, 0, 0.5, BOX), (2, 0, 0.1, BOX))
    report = evaluate_detections(detections, create_split([], [], []), score_threshold=0.2)
    assert math.isnan(report.map)
    document = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert document["map"] is None
    assert document["false_positives"] == {
        "score_threshold": 0.2,
        "count": 3,
        "images": 2,
        "by_class": {"a": 1, "b": 2},
    }


@pytest.mark.usefixtures("unchecked_shapes")  # Shape checks are slow under tracemalloc.
def test_report_memory_does_not_grow_with_classes_times_images():
    count = 150
    split = create_split(*([(BOX, label)] for label in range(count)), names=tuple(map(str, range(count))))
    detections = create_perfect_detections(split)
    tracemalloc.start()
    try:
        assert evaluate_detections(detections, split).to_dict()["map"] == pytest.approx(1)
        assert compute_coco_ap(detections, split)["ap"] == pytest.approx(1)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 24 * count**2
