"""Sharded weights and optimizer state. The size thresholds are lowered, so that a tiny network has sharded arrays."""

import math

import jax
import numpy as np
import pytest

from benchmarks.compiled_steps import parse_collectives
from tests.support.factories import create_synthetic_splits
from tests.support.training_setup import create_task, create_tiny_config
from yolo_jax.data.audit import audit_and_report
from yolo_jax.data.batches import stack_examples
from yolo_jax.models.architectures import HEADS
from yolo_jax.models.layers import Conv, Dense, Output
from yolo_jax.ops.fast import sharded_matrices
from yolo_jax.runtime import devices, distributed
from yolo_jax.training import weight_sharding
from yolo_jax.training.step import create_train_state, make_train_step, shard_train_state

DENSE_KERNEL = "params/head/dense1/kernel"
OVERRIDES = {
    "network.head_width": 1.0, "freeze": "all", "augment.enabled": False, "optimizer.name": "muon",
    "optimizer.average": 0.5,
}  # fmt: skip


@pytest.fixture(autouse=True)
def _shard_small_arrays(monkeypatch):
    monkeypatch.setitem(HEADS, "dense_tiny", [Conv(3, 64), Dense(128), Output()])
    monkeypatch.setattr(sharded_matrices, "MIN_SHARDED_SIZE", 1000)
    monkeypatch.setattr(sharded_matrices, "MIN_SHARED_COLUMNS", 0)
    monkeypatch.setattr(weight_sharding, "MIN_MODEL_PARALLEL_SIZE", 1000)


def test_step_shards_state_and_work_and_matches_one_device():
    task = create_task(create_tiny_config(**OVERRIDES), audit_and_report(create_synthetic_splits(train=4)[0]))
    (stage,) = task.stages
    dataset = task.load_examples(stage)
    batch = stack_examples([dataset[index] for index in range(4)], object_capacity=8)
    initial_state = jax.device_get(create_train_state(task, stage, task.initialize_variables()))

    def run_step(device_count):
        mesh = devices.create_batch_mesh(jax.devices()[:device_count])
        arguments = shard_train_state(jax.tree.map(np.copy, initial_state), mesh), None, batch, np.int32(0)
        compiled_step = make_train_step(task, stage, mesh).lower(*arguments).compile()
        return compiled_step, compiled_step(*arguments)[0]

    (sharded_step, state), (single_step, expected_state) = run_step(4), run_step(1)
    assert sharded_step.cost_analysis()["flops"] < 1.1 * single_step.cost_analysis()["flops"] / 4
    updated_arrays = jax.tree.leaves((state.params, state.opt_state, state.ema_params))
    local_size = sum(math.prod(array.sharding.shard_shape(array.shape)) for array in updated_arrays)
    assert local_size < 1.1 * sum(array.size for array in updated_arrays) / 4

    # Only Muon's Gram matrix, of half the kernel's size, comes near it.
    collectives = parse_collectives(sharded_step.as_text(), 4)
    assert collectives
    assert max(collective.result_bytes for collective in collectives) < initial_state.params[DENSE_KERNEL].nbytes

    for path, actual in distributed.get_local_replica(state.params).items():
        expected = np.asarray(expected_state.params[path])
        update_norm = np.linalg.norm(expected - initial_state.params[path])
        assert np.linalg.norm(np.asarray(actual) - expected) < 0.02 * update_norm, path
