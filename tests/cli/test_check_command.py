import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.support.commands import read_json, run_command
from tests.support.factories import create_synthetic_splits


def test_check_lists_every_problem(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    run_command("check", f"--data={data}", "--json=check.json")
    summary = read_json("check.json")
    object_count = sum(split.objects for split in create_synthetic_splits(train=16, val=7))
    assert (summary["images"], summary["objects"], summary["problems"]) == (23, object_count, [])
    with Image.open("runs/check/samples.jpg") as sheet:
        assert sheet.width > 1000

    next(data.rglob("train_0001.xml")).write_text("<annotation>")
    next(data.rglob("train_0002.png")).write_bytes(b"")
    shutil.copy(next(data.rglob("train_0003.png")), next(data.rglob("val_0000.png")))
    with pytest.raises(SystemExit, match="Training would"):
        run_command("check", f"--data={data}", "--json=check.json")
    is_fatal = {Path(problem["file"]).name: problem["fatal"] for problem in read_json("check.json")["problems"]}
    assert is_fatal.items() >= {"train_0001.xml": True, "train_0002.png": True, "val_0000.png": False}.items()
