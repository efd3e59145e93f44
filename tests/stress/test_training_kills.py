"""Kills the demo run at random times, including during saves, and compares it with an uninterrupted run."""

import collections
import random
import time

import pytest

from tests.support.training_process import TrainingProcess, read_run_result

pytestmark = pytest.mark.stress
KILL_COUNT = 20
# Every other option is the demo's own.
ARGUMENTS = ["--config=demo", "--config.checkpoint_every_seconds=1"]


def start_training(directory, name):
    """Each run has its own cache, so that the kills also interrupt cache writes."""
    return TrainingProcess(directory / name, ARGUMENTS, YOLO_JAX_CACHE=str(directory / f"{name}_cache"))


def test_train_is_bitwise_identical_after_random_kills(tmp_path):
    start_time = time.monotonic()
    with start_training(tmp_path, "reference") as reference:
        reference.wait_until(reference.is_training)
        startup_seconds = time.monotonic() - start_time
        reference.wait_for_exit(timeout_seconds=None)
    expected = read_run_result(reference.workdir)
    logged_steps = [row["step"] for row in expected[0]]
    seconds_per_row = (time.monotonic() - start_time - startup_seconds) / len(logged_steps)

    rng = random.Random(0)
    kill_steps = sorted(rng.uniform(0, 0.85 * logged_steps[-1]) - logged_steps[0] for _ in range(KILL_COUNT))
    phase_counts = collections.Counter()
    for index, step in enumerate(kill_steps):
        with start_training(tmp_path, "killed") as run:
            if index % 4 == 0:
                deadline = time.monotonic() + rng.uniform(0, startup_seconds)
                run.wait_until(lambda deadline=deadline: run.is_training() or time.monotonic() > deadline)
            else:
                run.wait_until(lambda step=step: run.is_training() and run.get_logged_step() >= step)
                time.sleep(rng.uniform(0, seconds_per_row))
                if index % 2:
                    run.wait_until(run.is_saving)
        phase_counts["starting" if not run.is_training() else "saving" if run.is_saving() else "training"] += 1
    with start_training(tmp_path, "killed") as run:
        run.wait_for_exit(timeout_seconds=None)

    print(f"kills by phase: {dict(phase_counts)}")
    assert {"starting", "saving"} <= set(phase_counts)
    assert read_run_result(run.workdir) == expected
