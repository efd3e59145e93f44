import json

import numpy as np
import pytest

import yolo_jax as yj
from tests.support.factories import (
    create_detection_table,
    create_perfect_detections,
    create_split,
    format_voc_xml,
    write_file,
)
from yolo_jax.cli.main import main
from yolo_jax.reports.comp4 import read_comp4, write_comp4

BOX, DISTANT_BOX = (0, 0, 10, 10), (50, 50, 60, 60)


@pytest.fixture
def run_evaluate(tmp_path):
    """Returns a function that scores perfect detections on labels without images, each of which is listed twice."""
    for index in range(3):
        write_file(tmp_path / f"data/test/{index}.xml", format_voc_xml([("couch", BOX)] * 2))
    split = yj.open_dataset(tmp_path / "data").index.split("test")
    write_comp4(create_perfect_detections(split).take(np.s_[::2]), split, tmp_path / "detections")

    def run(*flags):
        paths = [f"--{name}={tmp_path / name}" for name in ("data", "detections", "json")]
        main(["evaluate", *paths, *flags])
        return json.loads((tmp_path / "json").read_text())

    return run


def test_comp4_round_trips_with_one_based_pixels_and_quoted_names(tmp_path):
    split = create_split([], [], names=("traffic_light", "../b c"))
    detections = create_detection_table((1, 0, 0.5, BOX), (0, 1, 0.25, DISTANT_BOX))
    write_comp4(detections, split, tmp_path)
    expected_row = "1 5.00000000e-01 1.0000 1.0000 10.0000 10.0000\n"
    assert (tmp_path / "comp4_det_test_traffic_light.txt").read_text() == expected_row
    actual = read_comp4(tmp_path, split)
    np.testing.assert_equal(tuple(actual.take(np.argsort(actual.labels))), tuple(detections))


def test_read_comp4_names_file_with_invalid_encoding(tmp_path):
    write_file(tmp_path / "comp4_det_test_a.txt", "café 0.5 1 1 2 2\n".encode("latin-1"))
    with pytest.raises(yj.UserError, match=r"comp4_det_test_a.txt.*UTF-8"):
        read_comp4(tmp_path, create_split([(BOX, 0)]))


def test_evaluate_detections_merges_duplicate_labels_without_images(run_evaluate):
    report = run_evaluate()
    assert (report["map"], report["objects"]) == (1, {"couch": 3})


def test_evaluate_detections_skips_rows_outside_slice(run_evaluate):
    report = run_evaluate("--split=test[:2]")
    assert (report["map"], report["split"], report["images"], report["detections"]) == (1, "test[:2]", 2, 2)


def test_evaluate_detections_applies_class_map(run_evaluate, tmp_path):
    (tmp_path / "detections/comp4_det_test_couch.txt").rename(tmp_path / "detections/comp4_det_test_sofa.txt")
    assert run_evaluate("--class-map=couch=sofa")["ap"] == {"sofa": 1}


@pytest.mark.parametrize("other_results", ["0 0.9 1.0 1.0 10.0 10.0\n", "0 0.9000 1.0000 1.0000 10.0000 10.0000\n"])
def test_evaluate_overwrites_only_its_own_comp4_files(run_evaluate, tmp_path, other_results):
    for _ in range(2):
        run_evaluate(f"--comp4={tmp_path / 'output'}")
    path = write_file(tmp_path / "output/comp4_det_test_couch.txt", other_results)
    with pytest.raises(SystemExit, match=r"comp4_det_test_couch\.txt"):
        run_evaluate(f"--comp4={tmp_path / 'output'}")
    assert path.read_text() == other_results


def test_evaluate_rejects_line_break_in_comp4_image_name(run_evaluate, tmp_path):
    write_file(tmp_path / "data/test/a\nb.xml", format_voc_xml([("couch", BOX)]))
    with pytest.raises(SystemExit, match="has a line break"):
        run_evaluate(f"--comp4={tmp_path / 'output'}")
    assert not (tmp_path / "output").exists()
