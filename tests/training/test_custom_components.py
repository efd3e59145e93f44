"""`yj.train` with a caller's trunk, loss, optimizer and callbacks, on four devices."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import yolo_jax as yj
from tests.support.training_process import read_run_result
from tests.support.training_setup import create_tiny_config
from yolo_jax.training.config import load_config
from yolo_jax.training.optimizer import CustomOptimizer, StepInfo
from yolo_jax.training.run.metrics import read_log


class CustomTrunk(nn.Module):
    channels: int = 8

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(self.channels, (8, 8), strides=8)(x)
        x = nn.BatchNorm(use_running_average=not train)(x)
        return nn.Dropout(0.1, deterministic=not train)(nn.relu(x))


class PooledTrunk(nn.Module):
    def __call__(self, x, train):
        return x.mean((1, 2))


def compute_loss(output, objects, grid):
    """Per image, so that `train` must average it."""
    output_penalty = jnp.square(output).mean((1, 2, 3))
    return {"loss": yj.yolo_loss(output, objects, grid).total + output_penalty, "output_penalty": output_penalty}


def create_parts(**replacements):
    optimizer = optax.chain(optax.add_noise(1e-4, 0.5, key=0), optax.adamw(optax.linear_schedule(1e-2, 0, 4)))
    return {"trunk": CustomTrunk(), "loss_fn": compute_loss, "optimizer": optimizer} | replacements


def create_config(data):
    """The recipe's pretrained start, cached features and optimizer are all superseded."""
    overrides = {"data": str(data), "input_size": 32, "network.head": "dense_tiny", "network.head_width": 0.01}
    return load_config("finetune", overrides | {"steps": 4, "log_every": 1, "augment.enabled": False, "report": False})


@pytest.fixture(scope="module")
def finished_run(scenes, tmp_path_factory):
    """Returns the run directory, the returned detector, and the callback's calls."""
    workdir, calls = tmp_path_factory.mktemp("custom"), []
    callbacks = [lambda step, metrics: calls.append((step, metrics))]
    return workdir, yj.train(create_config(scenes), workdir, **create_parts(), callbacks=callbacks), calls


def test_callbacks_receive_every_log_row(finished_run):
    workdir, _, calls = finished_run
    rows = read_log(workdir / "log.jsonl")
    assert calls == [(row["step"], row) for row in rows]
    assert [row["step"] for row in rows] == [1, 2, 3, 4]
    assert {"loss", "output_penalty", "map", "val_loss"} <= rows[-1].keys()
    assert not {"centre", "learning_rate"} & rows[-1].keys()


def test_custom_trunk_supersedes_recipe_trunk_options(finished_run):
    saved_config = json.loads((finished_run[0] / "config.json").read_text())
    assert (saved_config["network"]["trunk"], saved_config["start"]) == ("custom", "random")
    assert (saved_config["freeze"], saved_config["cached_views"], saved_config["optimizer"]["trunk_rate"]) == (0, 0, 1)
    assert saved_config["grid"]["size"] == 32 // 8
    assert {"input_size", "steps"} <= set(saved_config["derived"]["overrides"])


def test_load_with_trunk_returns_trained_detector(finished_run):
    workdir, detector, _ = finished_run
    jax.tree.map(np.testing.assert_array_equal, yj.load(workdir, trunk=CustomTrunk()), detector)
    assert detector.variables["batch_stats"]["trunk"]["BatchNorm_0"]["mean"].any()
    assert detector.variables["params"]["trunk"]["Conv_0"]["bias"].any()
    with pytest.raises(yj.UserError, match="trunk="):
        yj.load(workdir)


def test_ctrl_c_raises_keyboard_interrupt_and_resume_is_bitwise_identical(finished_run, scenes, tmp_path, caplog):
    def interrupt_after_first_step(step, metrics):
        if step == 1:
            signal.raise_signal(signal.SIGINT)

    caplog.set_level("INFO", "yolo_jax")
    with pytest.raises(KeyboardInterrupt):
        yj.train(create_config(scenes), tmp_path, **create_parts(), callbacks=[interrupt_after_first_step])
    yj.train(yj.get_config(tmp_path / "config.json"), tmp_path, **create_parts())
    assert "resumed from step 2" in caplog.text
    assert read_run_result(tmp_path) == read_run_result(finished_run[0])


KILLED_RUN_SCRIPT = """
import signal, sys
import yolo_jax as yj
from tests.training.test_custom_components import create_config, create_parts

data, workdir, kill_step = sys.argv[1:]
config = create_config(data)
config.update(steps=6, checkpoint_every_seconds=0)
callbacks = [lambda step, metrics: step == int(kill_step) and signal.raise_signal(signal.SIGKILL)]
yj.train(config, workdir, **create_parts(), callbacks=callbacks)
"""


@pytest.mark.stress
def test_resume_after_sigkill_is_bitwise_identical(scenes, tmp_path):
    def run_script(name, kill_step):
        command = [sys.executable, "-c", KILLED_RUN_SCRIPT, scenes, tmp_path / name, str(kill_step)]
        return subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode

    assert run_script("expected", kill_step=0) == 0
    assert run_script("actual", kill_step=5) == -signal.SIGKILL
    assert list(tmp_path.glob("actual/checkpoints/[1-4]"))
    assert run_script("actual", kill_step=0) == 0
    assert read_run_result(tmp_path / "actual") == read_run_result(tmp_path / "expected")


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"trunk": None}, "started with the trunk= argument"),
        ({"loss_fn": None}, "started with the loss_fn= argument"),
        ({"optimizer": None}, "started with the optimizer= argument"),
        ({"trunk": CustomTrunk(channels=4)}, "other shapes"),
        ({"optimizer": optax.sgd(0.1)}, "other shapes"),
    ],
)
def test_resume_with_other_parts_is_rejected(finished_run, scenes, tmp_path, replacements, message):
    workdir = shutil.copytree(finished_run[0], tmp_path / "run")
    with pytest.raises(yj.UserError, match=message):
        yj.train(create_config(scenes), workdir, **create_parts(**replacements))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"trunk": CustomTrunk}, "instance of a Linen module"),
        ({"trunk": PooledTrunk()}, r"one array \[N, H, W, C\]"),
        ({"loss_fn": yj.yolo_loss}, "must return a dict"),
        ({"loss_fn": lambda output, objects, grid: {"total": output.sum()}}, "must return a dict"),
        ({"loss_fn": lambda output, objects, grid: {"loss": output.sum(), "step": 1.0}}, "already uses"),
        ({"optimizer": optax.adamw}, "optax transformation"),
        ({"callbacks": print}, "list of functions"),
    ],
)
def test_invalid_part_is_rejected_before_workdir_is_written(scenes, tmp_path, parts, message):
    with pytest.raises(yj.UserError, match=message):
        yj.train(create_tiny_config(data=str(scenes)), tmp_path / "run", **parts)
    assert not (tmp_path / "run").exists()


def test_custom_optimizer_skips_nonfinite_steps_and_continues_schedule_across_stages():
    optimizer = CustomOptimizer(optax.sgd(lambda step: 1.0 + step, momentum=0.5))

    def apply_unit_gradients(state, params, is_finite=True):
        step_info = StepInfo(jnp.array(is_finite), jnp.ones(()), jnp.zeros(()), jnp.zeros((), int))
        return optimizer.apply_gradients(jax.tree.map(jnp.ones_like, params), state, params, step_info)[:2]

    params = {"params/trunk/kernel": jnp.zeros(())}
    params, state = apply_unit_gradients(optimizer.init(params), params)
    _, state = apply_unit_gradients(state, params, is_finite=False)
    params["params/head/kernel"] = jnp.zeros(())  # The next stage trains the head too.
    params, _ = apply_unit_gradients(optimizer.init(params, state), params)
    assert jax.tree.map(float, params) == {"params/trunk/kernel": -1 - 2 * 1.5, "params/head/kernel": -2}
