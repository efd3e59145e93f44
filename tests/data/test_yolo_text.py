"""The YOLO text reader's rows and class lists."""

import pytest

import yolo_jax as yj
from tests.support.label_files import (
    CLASS_LIST,
    DOG,
    DOG_BOX,
    PNG,
    YAML_NAMES,
    YOLO_ROW,
    assert_rejected,
    create_expected_dogs,
    create_yolo_pairs,
    parametrize_cases,
    read_objects,
    write_files,
)
from yolo_jax.data.sources import read_dataset_index

BOX = YOLO_ROW.strip()
# Valid as a pose with two occluded keypoints, and as a polygon that touches the right and bottom edges.
AMBIGUOUS_ROW = f"{BOX} .5 .5 1 .5 .5 1"
ROWS = {
    "score": (f"{BOX} 0.9", ""),
    "declared keypoints": (f"{BOX} .1 .1 .9 .9", "kpt_shape: [2, 2]"),
    "visible keypoint": (f"{BOX} .1 .1 2 .9 .9 1", ""),
    "unlabeled keypoints": (f"{BOX} 0 0 0 0 0 0", ""),
    "unlabeled keypoints at -1": (f"{BOX} -1 -1 0 -1 -1 0", ""),
    "unlabeled keypoints without flags": (f"{BOX} 0 0 0 0", ""),
    "occluded keypoints": (AMBIGUOUS_ROW, ""),
    "17 unlabeled keypoints": (BOX + " 0 0 0" * 17, ""),
}


@parametrize_cases("row, yaml_entry", ROWS)
def test_yolo_reader_takes_box_from_first_four_values(tmp_path, row, yaml_entry):
    write_files(tmp_path, {"a.png": PNG, "a.txt": row, "d.yaml": YAML_NAMES + yaml_entry})
    assert read_objects(tmp_path) == create_expected_dogs(train="a.png")


AMBIGUOUS_ROWS = {
    "pose in another file": (f"{BOX} .9 .9 1 .1 .1 0", f"{BOX} .5 .5 2 .5 .5 2", DOG_BOX),
    "polygon in another file": (AMBIGUOUS_ROW, "1 .1 .1 .5 .1 .3 .6", [40, 80, 160, 160]),
    "unlabeled keypoints beside a polygon": (f"{BOX} 0 0 0 0 0 0", "1 .1 .1 .5 .1 .3 .6", DOG_BOX),
    "triangle with a vertex at the origin": (f"{BOX} 0 0", BOX, [0, 0, 80, 80]),
    "points outside the box": (f"{BOX} .9 .9 1 .1 .1 0", BOX, [16, 0, 160, 144]),
}


@parametrize_cases("row, other_row, expected_box", AMBIGUOUS_ROWS)
def test_yolo_reader_resolves_ambiguous_row_from_dataset(tmp_path, row, other_row, expected_box):
    write_files(tmp_path, CLASS_LIST | {"a.png": PNG, "a.txt": row, "b.png": PNG, "b.txt": other_row})
    assert read_objects(tmp_path)["train", "a.png"] == [("dog", expected_box)]


def test_yolo_rows_with_same_box_are_duplicates_only_if_keypoints_match(tmp_path):
    rows = [f"{BOX} .5 .5 2 .5 .6 2", f"{BOX} 0 0 0 0 0 0", f"{BOX} .5 .5 2 .5 .6 2"]
    write_files(tmp_path, CLASS_LIST | {"a.png": PNG, "a.txt": "\n".join(rows)})
    assert read_objects(tmp_path) == {("train", "a.png"): DOG * 2}


def test_yolo_reader_keeps_entries_of_one_list_distinct(tmp_path):
    write_files(tmp_path, create_yolo_pairs("a") | {"classes.txt": "K\nk\nk"})
    assert yj.open_dataset(tmp_path).class_names == ("K", "k", "k (2)")


def test_yolo_reader_does_not_report_class_list_that_differs_in_case(tmp_path):
    write_files(tmp_path, create_yolo_pairs("a") | {"classes.txt": "Cat\nDog", "d.yaml": YAML_NAMES})
    assert read_dataset_index(str(tmp_path)).problems == []


def test_yaml_tags_and_aliases_are_not_evaluated(tmp_path):
    aliases = "".join(f"k{depth}: &k{depth} [{', '.join([f'*k{depth - 1}'] * 9)}]\n" for depth in range(1, 30))
    tag = f"run: !!python/object/apply:os.mkdir ['{tmp_path / 'created'}']\n"
    write_files(tmp_path, create_yolo_pairs("a") | {"data.yaml": f"k0: &k0 a\n{aliases}{tag}{YAML_NAMES}"})
    assert read_objects(tmp_path) == create_expected_dogs(train="a.png")
    assert not (tmp_path / "created").exists()


INVALID_FILES = {
    r"a.txt, line 2 has class id 2": CLASS_LIST | {"a.txt": YOLO_ROW + "2 .5 .5 .1 .1"},
    "fractions of the image": CLASS_LIST | {"a.txt": "0 80 80 20 20"},
    "decimals with a point": CLASS_LIST | {"a.txt": "0 0,5 0,5 0,1 0,1"},
    "not a finite number": CLASS_LIST | {"a.txt": "0 nan .5 .1 .1"},
    "has 3 values": CLASS_LIST | {"a.txt": "0 .5 .5"},
    "names and pixels": {"truth/a.txt": "dog 60 40 100 120"},
    "Save it as UTF-8": {"a.txt": YOLO_ROW, "classes.txt": "chat\nchâton".encode("latin-1")},
    "no class names": {"a.txt": YOLO_ROW},
    "different class names": CLASS_LIST | {"a.txt": YOLO_ROW, "obj.names": "dog\ncat"},
    "list of class names": {"a.txt": YOLO_ROW, "data.yaml": "names:\n- cat\n-\n"},
    "id 1 has two names, 'cat' and 'dog'": {"a.txt": YOLO_ROW, "data.yaml": "names:\n  1: cat\n  1: dog\n"},
    r"twice, in \S*a.txt": CLASS_LIST | {"labels/a.txt": YOLO_ROW, "old/a.txt": YOLO_ROW},
    r"1f-a\.txt labels an image": CLASS_LIST | {"labels/1f-a.txt": YOLO_ROW},
}


@pytest.mark.parametrize("pattern", INVALID_FILES)
def test_yolo_reader_rejects_invalid_labels(tmp_path, pattern):
    assert_rejected(tmp_path, {"a.png": PNG} | INVALID_FILES[pattern], pattern)
