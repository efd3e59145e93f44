"""One train step: sharding, gradient accumulation, non-finite steps and freezing."""

import functools

import jax
import numpy as np
import pytest

from tests.support.factories import create_synthetic_splits, create_tiny_detector
from tests.support.training_setup import create_task, create_tiny_config
from yolo_jax.data.audit import audit_and_report
from yolo_jax.data.batches import stack_examples
from yolo_jax.models.network import flatten_variables
from yolo_jax.runtime import devices
from yolo_jax.training.step import create_train_state, make_train_step

OUTPUT_KERNEL = "params/head/output1/kernel"
NO_AUGMENTATION = {"augment.enabled": False}


@functools.cache
def get_initial_variables():
    return create_tiny_detector(width=0.1).variables


def create_step(device_count=1, **overrides):
    """Returns a train step, its initial state and a batch of 8 images."""
    config = create_tiny_config(**{"batch_size": 8, "network.head_width": 0.02} | overrides)
    task = create_task(config, audit_and_report(create_synthetic_splits(train=8)[0]))
    (stage,) = task.stages
    dataset = task.load_examples(stage)
    train_step = make_train_step(task, stage, devices.create_batch_mesh(jax.devices()[:device_count]))
    state = create_train_state(task, stage, get_initial_variables())
    return train_step, state, stack_examples([dataset[index] for index in range(8)])


def run_step(**overrides):
    train_step, state, batch = create_step(**overrides)
    return jax.device_get(train_step(state, None, batch, 0))


def assert_trees_close(actual, expected):
    def assert_close(actual_leaf, expected_leaf):
        np.testing.assert_allclose(np.float32(actual_leaf), np.float32(expected_leaf), atol=2e-5, rtol=1e-4)

    jax.tree.map(assert_close, actual, expected)


def test_step_on_four_devices_matches_one():
    assert_trees_close(run_step(device_count=4, **NO_AUGMENTATION), run_step(device_count=1, **NO_AUGMENTATION))


def test_accumulation_matches_one_batch_given_equal_batch_stats():
    def compute_momentum(accumulate):
        train_step, state, batch = create_step(accumulate=accumulate, **NO_AUGMENTATION)
        batch = jax.tree.map(lambda x: np.repeat(x[:4], 2, axis=0), batch)  # Both microbatches get the same images.
        return train_step(state, None, batch, 0)[0].opt_state

    assert_trees_close(compute_momentum(accumulate=2), compute_momentum(accumulate=1))


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_nonfinite_step_leaves_state_unchanged(name):
    train_step, state, batch = create_step(**NO_AUGMENTATION | {"optimizer.name": name, "optimizer.average": 0.9})
    state = jax.tree.map(np.array, train_step(state, None, batch, 0)[0])
    overflowing_state = state._replace(params=state.params | {OUTPUT_KERNEL: state.params[OUTPUT_KERNEL] * 1e38})
    new_state, metrics = train_step(jax.tree.map(np.array, overflowing_state), None, batch, 1)
    assert not metrics["finite"]
    jax.tree.map(np.testing.assert_array_equal, new_state, overflowing_state)


def test_freeze_and_zero_trunk_rate_keep_trunk_parameters():
    before = flatten_variables(get_initial_variables())
    state, _ = run_step(freeze=2, **NO_AUGMENTATION | {"optimizer.trunk_rate": 0})
    after = flatten_variables(state.get_eval_variables())
    changed_layers = {"/".join(path.split("/")[:3]) for path in before if (before[path] != after[path]).any()}
    changed_trunk_layers = {layer for layer in changed_layers if "trunk" in layer}
    assert changed_trunk_layers == {"batch_stats/trunk/conv3", "batch_stats/trunk/conv4"}
    assert "params/head/conv1" in changed_layers


def test_bfloat16_step_lowers_for_cuda_and_tpu():
    train_step, state, batch = create_step(precision="bfloat16")
    traced = train_step.trace(state, None, batch, 0)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
        assert convolutions
        assert all("bf16" in line for line in convolutions)
        assert "callback" not in text
        assert "f64" not in text
