import json
from pathlib import Path

import pytest
from PIL import Image

import yolo_jax as yj
from tests.support.factories import format_voc_xml, write_file
from yolo_jax.cli.main import main

CAT, DOG = ("cat", (10, 10, 60, 60)), ("dog", (100, 20, 150, 90))


def write_samples(root, size=(160, 160), **objects_by_split):
    for index, (split_name, objects) in enumerate(objects_by_split.items()):
        write_file(root / split_name / f"{split_name}_image.xml", format_voc_xml(objects, size))
        Image.new("L", size, 80 * index).save(root / split_name / f"{split_name}_image.png")
    return root


def test_check_dataset_finds_no_problems_in_valid_data(tmp_path):
    overlapping_dog = ("dog", (15, 10, 60, 60))
    summary = yj.check_dataset(write_samples(tmp_path, train=[CAT, overlapping_dog], val=[DOG]))
    assert (summary.images, summary.objects, summary.problems) == (2, 3, [])


@pytest.mark.parametrize(
    ("objects_by_split", "kind", "detail"),
    [
        ({"train": [CAT], "val": [CAT, DOG]}, "in val and none in train", "class dog"),
        ({"train": [CAT], "test": [DOG]}, "in test and none in train", "class dog"),
        ({"train": [CAT, DOG, ("ripe", CAT[1])]}, "two classes on one box", "both cat and ripe"),
        ({"train": [CAT, ("ripe", (10, 10, 60, 61))]}, "two classes on one box", "both cat and ripe"),
        ({"train": [CAT, ("cat", (0, 0, 12, 12))], "size": (3840, 2160)}, "too small to learn", "has 1, "),
        ({"train": [CAT, CAT]}, "duplicate label", ""),
    ],
)
def test_check_dataset_reports_unlearnable_labels(tmp_path, objects_by_split, kind, detail):
    (problem,) = yj.check_dataset(write_samples(tmp_path, **objects_by_split)).problems
    assert kind in problem["kind"]
    assert detail in problem["detail"]
    assert Path(problem["file"]).suffix == ".xml"
    assert not problem["fatal"]


@pytest.mark.parametrize(("large_count", "remedy"), [(0, "finetune trains on tiles"), (2, "too few for automatic")])
def test_check_dataset_says_whether_small_objects_get_tiles(tmp_path, large_count, remedy):
    large_objects = [("cat", (100 * index, 100, 900, 900)) for index in range(large_count)]
    data = write_samples(tmp_path, (1920, 1080), train=[("cat", (0, 0, 12, 12)), *large_objects])
    (problem,) = yj.check_dataset(data).problems
    assert remedy in problem["kind"]


def test_check_dataset_returns_fatal_problems_as_command_writes_them(tmp_path):
    data = write_samples(tmp_path / "data", train=[CAT])
    write_file(data / "train/train_image.png", b"corrupt")
    summary = yj.check_dataset(data)
    assert [problem["fatal"] for problem in summary.problems] == [True]
    with pytest.raises(SystemExit, match="Training would stop"):
        main(["check", f"--data={data}", f"--json={tmp_path / 'check.json'}"])
    assert json.loads((tmp_path / "check.json").read_text()) == summary.to_dict()
