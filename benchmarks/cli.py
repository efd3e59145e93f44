"""Runs the yolo-jax commands in subprocesses."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

MAX_ERROR_LENGTH = 3000


def run_command(*arguments: object) -> str:
    """Runs `yolo-jax` with `arguments`, and returns its stdout. Raises RuntimeError if it fails."""
    words = [str(argument) for argument in arguments]
    process = subprocess.run([sys.executable, "-m", "yolo_jax", *words], capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"yolo-jax {' '.join(words)} failed:\n{process.stderr[-MAX_ERROR_LENGTH:]}")
    return process.stdout


def run_train_command(config_name: str, data: Path, run_directory: Path, overrides: Mapping[str, object]) -> None:
    """Runs `yolo-jax train`, with each of `overrides` as a --config.NAME flag."""
    override_flags = [f"--config.{name}={value}" for name, value in overrides.items()]
    run_command("train", f"--config={config_name}", f"--data={data}", f"--workdir={run_directory}", *override_flags)


def run_evaluate_command(report_path: Path, *flags: str) -> str:
    """Runs `yolo-jax evaluate --json=report_path`, and returns the mAP in percent, as a table cell."""
    run_command("evaluate", *flags, f"--json={report_path}")
    return f"{100 * json.loads(report_path.read_text())['map']:.2f}"
