"""Measures a run's resident memory over 5,000 steps, with evaluations and checkpoints."""

import collections
import contextlib
import statistics
import time

import psutil
import pytest

from tests.support.training_process import TrainingProcess, format_config_flags

pytestmark = pytest.mark.stress
OVERRIDES = {
    "steps": 5000, "batch_size": 8, "network.trunk_width": 0.5, "network.head_width": 0.1, "evaluations": 10,
    "checkpoint_every_seconds": 2, "report": False,
}  # fmt: skip
WINDOW_STEPS = 1000


def test_train_memory_does_not_grow(tmp_path):
    sizes_by_window = collections.defaultdict(list)
    with TrainingProcess(tmp_path / "run", ["--config=demo", *format_config_flags(OVERRIDES)]) as run:
        process = psutil.Process(run.process.pid)
        run.wait_until(run.get_logged_step)
        while run.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes_by_window[(run.get_logged_step() - 1) // WINDOW_STEPS].append(process.memory_info().rss)
            time.sleep(0.2)
        run.wait_for_exit()

    megabytes = [round(statistics.median(sizes) / 1e6) for sizes in sizes_by_window.values()]
    print(f"median resident MB in each {WINDOW_STEPS:,} steps: {megabytes}")
    assert megabytes[-1] < 1.1 * megabytes[1]  # The first window includes compiling the evaluation.
