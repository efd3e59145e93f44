"""Behavior that all commands share: help, error messages, path flags and the overwrite guard."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import read_json, run_command, write_smooth_image
from tests.support.factories import write_file
from yolo_jax.cli.flags import parse_flags
from yolo_jax.training.config.schema import OPTIONS

PATH_FLAGS = {
    "predict x.jpg": ["model", "output", "json", "csv", "yolo", "labels", "coco", "coco_ids"],
    "evaluate": ["model", "detections", "json", "report", "comp4", "coco"],
    "check --data=x": ["json", "sheet"],
    "export": ["model", "output"],
}
OVERWRITE_ERROR = "not an earlier result"


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "--config=nothing"],
        ["train", "--config=demo", "--config.grid.sise=3"],
        ["train", "--config=finetune"],
        ["train", "--config=demo", "--data=/no/such/directory"],
        ["pretrain", "--config=demo"],
        ["evaluate", "--model=absent"],
        ["evaluate", "--detections=absent"],
        ["predict", "absent.jpg"],
        ["export", "--output=model.pt"],
    ],
)
def test_main_reports_user_error_and_writes_nothing(arguments):
    with pytest.raises(SystemExit, match=r"^error: "):
        run_command(*arguments)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("script", ["train.py", "evaluate.py", "predict.py"])
def test_help_does_not_import_jax(script):
    command = [sys.executable, "-X", "importtime", Path(__file__).parents[2] / script, "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage" in process.stdout
    assert "jaxlib" not in process.stderr


@pytest.mark.parametrize("command", ["train", "pretrain"])
def test_training_help_lists_every_config_option(command, capsys):
    with pytest.raises(SystemExit):
        parse_flags([command, "--help"])
    help_text = capsys.readouterr().out
    assert [name for name in OPTIONS if f"--config.{name}=" not in help_text] == []


@pytest.mark.parametrize(("command", "names"), PATH_FLAGS.items())
def test_path_flags_expand_home_directory(command, names, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    flags = parse_flags([*command.split(), *(f"--{name}=~/{name}" for name in names)])
    assert [getattr(flags, name) for name in names] == [tmp_path / name for name in names]


@pytest.mark.parametrize("flag", ["--output=", "--json=gs://bucket/a.json", "--every=0", "--iou-threshold=high"])
def test_invalid_flag_value_names_the_flag(flag, capsys):
    with pytest.raises(SystemExit):
        parse_flags(["predict", "x.jpg", flag])
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err


def test_config_overrides_accept_every_value_syntax():
    flags = parse_flags(["train", "--config.a=1", "--config.b", "2", "--config.c", "--config=demo", "--config.d"])
    assert flags.overrides == {"a": "1", "b": "2", "c": "true", "d": "true"}


def test_result_files_overwrite_only_previous_results(model_file, scenes):
    labels_path = write_file(Path("labels.json"), '{"images": [], "annotations": []}')
    for arguments, output_flags in (
        (["predict", write_smooth_image('x"y.jpg'), f"--model={model_file}"], ["--json", "--csv", "--coco"]),
        (["evaluate", f"--data={scenes}", f"--model={model_file}"], ["--json", "--coco"]),
        (["check", f"--data={scenes}"], ["--json"]),
    ):
        for _ in range(2):
            run_command(*arguments, *(f"{flag}={arguments[0]}{flag}" for flag in output_flags))
        for flag in output_flags:
            with pytest.raises(SystemExit, match=OVERWRITE_ERROR):
                run_command(*arguments, f"{flag}={labels_path}")
    assert read_json(labels_path) == {"images": [], "annotations": []}


@pytest.mark.parametrize("name", ["a.onnx", "a.jax", "a.safetensors"])
def test_export_overwrites_only_previous_exports(name, model_file):
    for _ in range(2):
        run_command("export", f"--model={model_file}", f"--output={name}")
    unrelated_path = write_file(Path("unrelated", name), "unrelated content")
    with pytest.raises(SystemExit, match=OVERWRITE_ERROR):
        run_command("export", f"--model={model_file}", f"--output={unrelated_path}")


def test_export_does_not_overwrite_run_model(model_file):
    write_file(Path("run/config.json"), '{"derived": {}}')
    shutil.copy(model_file, "run/model.safetensors")
    with pytest.raises(SystemExit, match="the model of a run"):
        run_command("export", f"--model={model_file}", "--output=run/model.safetensors")


def test_report_and_sheet_do_not_overwrite_unrelated_image(model_file, scenes):
    original_bytes = write_smooth_image("unrelated/worst.jpg").read_bytes()
    with pytest.raises(SystemExit, match=r"worst\.jpg"):
        run_command("evaluate", f"--model={model_file}", f"--data={scenes}", "--report=unrelated")
    run_command("check", f"--data={scenes}", "--sheet=unrelated/worst.jpg")
    assert Path("unrelated/worst.jpg").read_bytes() == original_bytes
    assert Path("unrelated/worst_2.jpg").exists()
