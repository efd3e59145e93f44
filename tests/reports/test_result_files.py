import csv
import os
from pathlib import Path

import numpy as np
import pytest

import yolo_jax as yj
from tests.support.commands import limit_file_size, read_json
from yolo_jax.reports import result_files
from yolo_jax.reports.yolo_labels import open_yolo_writer

CLASS_NAMES = ("=1+1", "+a", "-b", "@c")


def create_result(path, frame=None):
    labels = np.arange(len(CLASS_NAMES))
    boxes = np.tile([10.0, 20, 30, 40], (len(labels), 1))
    names = np.array(CLASS_NAMES)
    return yj.Result(Path(path), (100, 100), frame, boxes=boxes, scores=np.full(4, 0.5), labels=labels, names=names)


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def write_yolo_labels(*names, class_names=CLASS_NAMES):
    with open_yolo_writer(Path("labels"), class_names, list(map(Path, names)), live=False) as write_result:
        for name in names:
            write_result(create_result(name))


def test_csv_writer_escapes_formulas():
    with result_files.open_csv_writer(Path("a.csv"), CLASS_NAMES, live=False) as write_result:
        write_result(create_result("=x.jpg"))
    assert {row[column][0] for row in read_csv("a.csv") for column in ("image", "label")} == {"'"}


@pytest.mark.parametrize(
    ("open_writer", "read_file"), [(result_files.open_json_writer, read_json), (result_files.open_csv_writer, read_csv)]
)
def test_live_writer_rolls_back_partial_write(open_writer, read_file):
    path = Path("results")
    with open_writer(path, CLASS_NAMES, live=True) as write_result:
        write_result(create_result("stream", frame=0))
        expected = read_file(path)
        with limit_file_size(path.stat().st_size + 50), pytest.raises(OSError, match="results"):
            write_result(create_result("stream", frame=1))
    assert expected
    assert read_file(path) == expected


def test_yolo_writer_accepts_identical_existing_label_and_writes_missing_labels():
    write_yolo_labels("b.jpg")
    write_yolo_labels("a.jpg", "b.jpg", "c.jpg")
    assert sorted(os.listdir("labels")) == ["a.txt", "b.txt", "c.txt", "classes.txt"]
    assert Path("labels/a.txt").read_text().startswith("0 0.200000 0.300000 0.200000 0.200000\n")


def test_yolo_writer_leaves_directory_with_edited_label_unchanged():
    write_yolo_labels("b.jpg")
    Path("labels/b.txt").write_text("")
    with pytest.raises(yj.UserError, match=r"b\.txt.*never overwritten"):
        write_yolo_labels("a.jpg", "b.jpg", "c.jpg")
    assert sorted(os.listdir("labels")) == ["b.txt", "classes.txt"]
    assert Path("labels/b.txt").read_text() == ""


def test_yolo_writer_rejects_different_class_list_and_labels_without_class_list():
    write_yolo_labels("a.jpg")
    with pytest.raises(yj.UserError, match=r"classes\.txt"):
        write_yolo_labels("b.jpg", class_names=CLASS_NAMES[::-1])
    os.remove("labels/classes.txt")
    with pytest.raises(yj.UserError, match=r"a\.txt"):
        write_yolo_labels("a.jpg")
    assert os.listdir("labels") == ["a.txt"]


def test_yolo_writer_gives_each_stream_run_a_new_prefix():
    for _ in range(2):
        with open_yolo_writer(Path("labels"), CLASS_NAMES, [result_files.STREAM_PATH], live=True) as write_result:
            write_result(create_result("stream", frame=3))
    assert sorted(os.listdir("labels")) == ["classes.txt", "stream2_000003.txt", "stream_000003.txt"]
