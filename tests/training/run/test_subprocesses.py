"""Runs that need their own processes: killed runs and multi-process runs."""

import contextlib
import json
import re
import signal
import socket

import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.factories import TINY_CONFIG_OVERRIDES
from tests.support.training_process import TrainingProcess, format_config_flags, read_run_result
from yolo_jax.cli.main import main
from yolo_jax.training.run.metrics import MetricWriter


def format_flags(data, **overrides):
    return ["--config=demo", f"--data={data}", *format_config_flags(TINY_CONFIG_OVERRIDES | overrides)]


@contextlib.contextmanager
def start_two_processes(workdir, flags, device_count):
    """The second process gets a different --workdir, which it must not create."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        flags = [*flags, f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--processes=2"]
    environment = {"JAX_NUM_CPU_DEVICES": str(device_count)}
    with (
        TrainingProcess(workdir, [*flags, "--process-id=0"], **environment) as primary,
        TrainingProcess(workdir.with_name("unused"), [*flags, "--process-id=1"], **environment) as secondary,
    ):
        yield primary, secondary


def test_killed_fine_tuning_run_resumes_bitwise_identical(scenes, tmp_path, monkeypatch, capsys):
    overrides = {"steps": 20, "freeze": "all", "cached_views": 2, "keep": "best", "optimizer.average": 0.9}
    flags = format_flags(scenes, **overrides)
    workdir = tmp_path / "killed"
    monkeypatch.setenv("YOLO_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", str(jax.device_count()))  # Rounding depends on the device count.
    with TrainingProcess(workdir, [*flags, "--config.checkpoint_every_seconds=0"]) as run:
        run.wait_until(lambda: run.get_logged_step() >= 4 and run.is_saving())
    assert run.process.returncode == -signal.SIGKILL

    main(["train", *flags, f"--workdir={workdir}"])
    assert "resumed from step" in capsys.readouterr().out
    assert not run.is_saving()
    monkeypatch.setenv("YOLO_JAX_CACHE", str(tmp_path / "reference_cache"))
    main(["train", *flags, f"--workdir={tmp_path / 'reference'}"])
    assert read_run_result(workdir) == read_run_result(tmp_path / "reference")


def test_two_processes_match_one_and_stop_when_peer_dies(scenes, tmp_path, monkeypatch, capsys, one_device):
    overrides = {"optimizer.name": "sgd", "network.head_width": 0.25}  # At this width, one kernel is sharded.
    flags = format_flags(scenes, batch_size=8, steps=6, report=True, **overrides)
    workdir, reference_workdir = tmp_path / "distributed", tmp_path / "reference"
    with start_two_processes(workdir, flags, device_count=2) as (primary, secondary):
        main(["train", *flags, f"--workdir={reference_workdir}"])
        assert "4 x cpu on 2 hosts" in primary.wait_for_exit()
        assert "step" not in secondary.wait_for_exit()
    assert not secondary.workdir.exists()
    for row, expected_row in zip(read_run_result(workdir)[0], read_run_result(reference_workdir)[0], strict=True):
        assert row == pytest.approx(expected_row, rel=1e-3)
    variables, expected_variables = yj.load(workdir).variables, yj.load(reference_workdir).variables
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), variables, expected_variables)
    report = json.loads((workdir / "report/report.json").read_text())
    expected_report = json.loads((reference_workdir / "report/report.json").read_text())
    assert (report["images"], report["detections"]) == (7, expected_report["detections"])

    flags += ["--config.steps=100000", "--config.checkpoint_every_seconds=0.2"]
    # One device each, as on real CPU hosts. Gloo aborts or hangs if only one device of a process sees the failure.
    with start_two_processes(workdir, flags, device_count=1) as (primary, secondary):
        primary.wait_until(lambda: not (workdir / "checkpoints/6").exists())
        secondary.process.kill()
        assert re.search("Another host has stopped|another task died", primary.wait_for_exit((1, -signal.SIGABRT)))

    monkeypatch.setattr(MetricWriter, "write", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        main(["train", *flags, f"--workdir={workdir}"])
    assert "resumed from step" in capsys.readouterr().out
