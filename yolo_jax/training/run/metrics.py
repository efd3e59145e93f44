"""A run's metrics: one row per logged step in log.jsonl, in TensorBoard's event file and in the log output."""

import contextlib
import json
import logging
import os
import textwrap
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from jaxtyping import UInt8
from tensorboardX import event_file_writer, summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from yolo_jax.runtime import distributed
from yolo_jax.runtime.console import escape_control_characters, format_count, format_duration
from yolo_jax.runtime.storage import write_text

logger = logging.getLogger(__name__)

# The order in which the built-in loss terms are printed. The terms of a custom loss follow them.
LOSS_TERMS = ("loss", "centre", "size", "object", "no_object", "classes", "neighbours", "imitation", "extents")
SCORE_LABELS = {"map": "mAP", "accuracy": "accuracy"}
NON_LOSS_KEYS = {
    "step",
    "epoch",
    "learning_rate",
    "skipped",
    "images_per_second",
    "data_wait",
    "val_loss",
    *SCORE_LABELS,
}


def read_log(path: Path) -> list[dict[str, Any]]:
    """Returns the valid rows of the log.jsonl at `path`, which may be missing, and warns about corrupt rows."""
    rows, corrupt_count = parse_log(path.read_bytes() if path.exists() else b"")
    if corrupt_count:
        logger.warning("note: skipped %s of %s", format_count(corrupt_count, "corrupt row"), path)
    return rows


def parse_log(content: bytes) -> tuple[list[dict[str, Any]], int]:
    """Returns the valid rows of a log.jsonl and the number of corrupt ones. An unterminated last line is ignored."""
    lines = [line for line in content.split(b"\n")[:-1] if line.strip()]
    rows = []
    for line in lines:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            row = json.loads(line.strip(b"\0"))  # A power failure can leave zeros in a file.
            if isinstance(row["step"], int):
                rows.append(row)
    return rows, len(lines) - len(rows)


class ThroughputTimer:
    """Measures the training speed and the time spent waiting for data, starting at `step`."""

    def __init__(self, step: int) -> None:
        self.restart(step)

    def restart(self, step: int) -> None:
        """Starts a new measurement at `step`."""
        self._start_step = step
        self._start_time = time.perf_counter()
        self._data_wait_seconds = 0.0

    @contextlib.contextmanager
    def measure_data_wait(self) -> Iterator[None]:
        """Counts the block's duration as time spent waiting for data."""
        start_time = time.perf_counter()
        yield
        self._data_wait_seconds += time.perf_counter() - start_time

    def get_metrics(self, step: int, batch_size: int) -> dict[str, float]:
        """Returns "images_per_second" and "data_wait" (a fraction of the time), or {} if no step has completed."""
        seconds = time.perf_counter() - self._start_time
        image_count = (step - self._start_step) * batch_size
        if not image_count:
            return {}
        return {"images_per_second": image_count / seconds, "data_wait": self._data_wait_seconds / seconds}


class MetricWriter:
    """A context manager that writes a run's metrics from the primary process.

    Args:
      path: The run's log.jsonl. TensorBoard's events go to the directory "tensorboard" beside it.
      step: The step that the run starts or resumes from. Later rows are deleted, since the run writes them again.
      total_steps: The run's length.
    """

    def __init__(self, path: Path, step: int, total_steps: int) -> None:
        self._path = path
        self._start_step = step
        self._total_steps = total_steps
        self._open_files()

    @distributed.primary_only
    def _open_files(self) -> None:
        rows = [row for row in read_log(self._path) if row["step"] <= self._start_step]
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in rows))
        events_directory = self._path.with_name("tensorboard")
        events_directory.mkdir(exist_ok=True)
        # Not a SummaryWriter: on a full disk its thread dies, and its queue then blocks forever.
        self._events = event_file_writer.EventsWriter(str(events_directory / "events"), f".{self._start_step}")
        # This event makes TensorBoard discard the earlier events that have this step or a later one.
        self._write_event(self._start_step + 1, session_log=SessionLog(status=SessionLog.START))

    def __enter__(self) -> Self:
        return self

    @distributed.primary_only
    def __exit__(self, *_: object) -> None:
        self._events.close()

    @distributed.primary_only
    def write(self, row: dict[str, Any], remaining_images: float = 0) -> None:
        """Writes one row to log.jsonl, to TensorBoard and to the logger.

        Args:
          row: "step", "skipped" and any other scalars.
          remaining_images: The remaining work, in images of the current input size, for the time estimate.
        """
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self.write_scalars(row["step"], {name: value for name, value in row.items() if name != "step"})
        logger.info(self._format_row(row, remaining_images))

    @distributed.primary_only
    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """Writes `scalars` to TensorBoard only, by tag."""
        # Not summary.scalar, which replaces punctuation in a tag, and so would merge the classes "A+" and "A*".
        values = [Summary.Value(tag=escape_control_characters(tag), simple_value=x) for tag, x in scalars.items()]
        self._write_event(step, summary=Summary(value=values))

    @distributed.primary_only
    def write_images(self, step: int, images: Mapping[str, UInt8[np.ndarray, "_ _ 3"]]) -> None:
        """Writes RGB `images` to TensorBoard only, by tag."""
        for tag, image in images.items():
            self._write_event(step, summary=summary.image(tag, image, dataformats="HWC"))

    @distributed.primary_only
    def write_config(self, config: Mapping[str, Any]) -> None:
        """Writes `config` to TensorBoard's text tab."""
        code_block = textwrap.indent(json.dumps(config, indent=2), "    ")  # The tab renders Markdown.
        self._write_event(self._start_step, summary=summary.text("config", code_block))

    def _write_event(self, step: int, **content: Any) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=step, **content))
        self._events.flush()

    def _format_row(self, row: dict[str, Any], remaining_images: float) -> str:
        step_width = len(str(self._total_steps))
        parts = [f"step {row['step']:>{step_width}}/{self._total_steps}"]
        term_names = [name for name in dict.fromkeys([*LOSS_TERMS, *row]) if name in row and name not in NON_LOSS_KEYS]
        if term_names:
            parts.append("  ".join(f"{name} {row[name]:.3f}" for name in term_names))
        images_per_second = row.get("images_per_second")
        if images_per_second:
            duration = format_duration(remaining_images / images_per_second)
            parts.append(f"{images_per_second:.1f} images/s, {row['data_wait']:.0%} waiting for data, {duration} left")
        if row["skipped"]:
            parts.append(f"{format_count(row['skipped'], 'non-finite step')} skipped")
        if "val_loss" in row:
            parts.append(f"val_loss {row['val_loss']:.3f}")
        parts += [f"{label} {100 * row[name]:.1f}" for name, label in SCORE_LABELS.items() if name in row]
        return " | ".join(parts)
