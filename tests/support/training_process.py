"""Runs `train` in a subprocess, and reads what a run produced."""

import os
import subprocess
import sys
import time
from pathlib import Path

import safetensors.numpy

from yolo_jax.training.run.metrics import read_log

TIMING_KEYS = ("images_per_second", "data_wait")
POLL_INTERVAL_SECONDS = 0.01


class TrainingProcess:
    """A context manager for one `train` command. It kills the process on exit.

    Args:
      workdir: The run directory. The output goes to a file beside it.
      arguments: The other flags.
      environment: Variables to add to the environment.
    """

    def __init__(self, workdir, arguments, **environment):
        self.workdir = workdir
        self._output_path = workdir.with_name(f"{workdir.name}_output.txt")
        command = [sys.executable, "-m", "yolo_jax", "train", f"--workdir={workdir}", *arguments]
        with self._output_path.open("w") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, env=os.environ | environment, cwd=Path(__file__).parents[2]
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def read_output(self):
        return self._output_path.read_text()

    def wait_until(self, condition, timeout_seconds=900):
        """Returns when `condition()` is true or the process has succeeded."""
        deadline = time.monotonic() + timeout_seconds
        while self.process.poll() is None and not condition():
            assert time.monotonic() < deadline, self.read_output()
            time.sleep(POLL_INTERVAL_SECONDS)
        assert not self.process.returncode, self.read_output()

    def wait_for_exit(self, expected_statuses=(0,), timeout_seconds=900):
        """Returns the output."""
        assert self.process.wait(timeout_seconds) in expected_statuses, self.read_output()
        return self.read_output()

    def is_training(self):
        return "first step" in self.read_output()

    def is_saving(self):
        return any(self.workdir.glob("checkpoints/*tmp*")) or any(self.workdir.glob(".model*.partial"))

    def get_logged_step(self):
        return max((row["step"] for row in read_log(self.workdir / "log.jsonl")), default=0)


def format_config_flags(overrides):
    return [f"--config.{name}={value}" for name, value in overrides.items()]


def read_run_result(workdir):
    """Returns the log's rows, without their timings, and the bytes of the model's arrays."""
    rows = [{key: row[key] for key in row if key not in TIMING_KEYS} for row in read_log(workdir / "log.jsonl")]
    arrays = safetensors.numpy.load_file(workdir / "model.safetensors")
    return rows, {name: array.tobytes() for name, array in arrays.items()}
