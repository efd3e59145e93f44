"""Creates six-step training runs for the tests of the run directory."""

import json

import pytest

import yolo_jax as yj
from tests.support.training_setup import create_tiny_config
from yolo_jax.training import loop

TOTAL_STEPS = 6
OVERRIDES = {"steps": TOTAL_STEPS, "checkpoint_every_seconds": 0, "optimizer.average": 0.5, "eval_split": ""}
# In these tests, these options do not affect the compiled step.
HOST_OPTIONS = {"data", "start", "checkpoint_every_seconds", "eval_split", "keep"}

_train_steps = {}
_make_train_step = loop.make_train_step


def make_cached_train_step(task, stage, mesh):
    """Returns a training step that runs with equal configs share, since tracing dominates the time of a tiny run."""
    options = {name: value for name, value in task.config.to_dict().items() if name not in HOST_OPTIONS}
    key = json.dumps(options), stage.name, mesh
    if key not in _train_steps:
        _train_steps[key] = _make_train_step(task, stage, mesh)
    return _train_steps[key]


def train_tiny_run(data, workdir, callbacks=(), **overrides):
    config = create_tiny_config(**OVERRIDES | {"data": str(data)} | overrides)
    with pytest.MonkeyPatch.context() as patch:
        if loop.make_train_step is _make_train_step:  # The test has not replaced it.
            patch.setattr(loop, "make_train_step", make_cached_train_step)
        return yj.train(config, workdir, callbacks=callbacks)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}
