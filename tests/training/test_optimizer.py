"""The schedules, the configured optimizers, and Muon's orthogonalization."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from yolo_jax.ops.fast import sharded_matrices
from yolo_jax.ops.fast.newton_schulz import orthogonalize, orthogonalize_stacked
from yolo_jax.runtime import devices
from yolo_jax.training.config import apply_overrides, defaults
from yolo_jax.training.optimizer import compute_learning_rate, create_transform


def create_options(**options):
    return apply_overrides(defaults(), {f"optimizer.{name}": value for name, value in options.items()}).optimizer


def test_paper_schedule():
    steps = (0, 300, 600, 7499, 7500, 10499, 10500)
    rates = [float(compute_learning_rate(create_options(), step, 13500, step)) for step in steps]
    assert rates == pytest.approx([1e-3, 5.5e-3, 1e-2, 1e-2, 1e-3, 1e-3, 1e-4])


def test_linear_schedule_warms_up_in_each_stage():
    options = create_options(schedule="linear", warmup_steps=10)
    positions = ((0, 0), (40, 40), (70, 70), (70, 0))
    rates = [float(compute_learning_rate(options, step, 100, stage_step)) for step, stage_step in positions]
    assert rates == pytest.approx([1e-3, 1e-2, 5e-3, 5e-4])


def test_sgd_decays_only_kernels():
    transform = create_transform(create_options())
    params = {"params/a/kernel": np.float32(100), "params/a/bias": np.float32(100)}
    state = transform.init(params)
    for _ in range(2):
        updates, state = transform.update(dict.fromkeys(params, np.float32(1)), state, params, is_finite=True)
    assert [float(updates[path]) for path in params] == pytest.approx([-1.9 * 1.05, -1.9])


@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_muon_uses_momentum_option(momentum):
    transform = create_transform(create_options(name="muon", momentum=momentum, weight_decay=0))
    path = "params/head/conv1/kernel"
    params = {path: np.eye(2, dtype=np.float32)}
    state, update = transform.init(params), jax.jit(functools.partial(transform.update, is_finite=True))
    for diagonal in ([1, 0], [0, 1]):
        updates, state = update({path: np.diag(np.float32(diagonal))}, state, params)
    assert (updates[path][0, 0] < -1e-3) == (momentum > 0)


@jax.jit
def orthogonalize_with_optax(matrix):
    muon = optax.contrib.scale_by_muon(beta=0)
    return muon.update(matrix, muon.init(matrix))[0]


@pytest.mark.parametrize("shape", [(288, 32), (16, 40)])
def test_orthogonalize_matches_optax(shape):
    matrix = np.float32(np.random.default_rng(0).normal(size=shape) * np.logspace(0, -3, shape[1]))
    actual = jax.jit(orthogonalize)({"x": jnp.asarray(matrix / np.linalg.norm(matrix))})["x"]
    np.testing.assert_allclose(actual, orthogonalize_with_optax(matrix), atol=1e-4)


def test_orthogonalize_stacked_approximates_optax():
    generator, shapes = np.random.default_rng(0), {"a": (288, 32), "b": (40, 16), "c": (288, 32)}
    matrices = {name: generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    actual = jax.jit(orthogonalize_stacked)({name: x / np.linalg.norm(x) for name, x in matrices.items()})
    for name, matrix in matrices.items():
        expected = orthogonalize_with_optax(matrix)
        assert np.linalg.norm(actual[name] - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("function", "device_count", "tolerance"),
    [(orthogonalize, 4, 1e-4), (orthogonalize, 3, 1e-4), (orthogonalize_stacked, 4, 0.05)],
)
def test_sharded_orthogonalization_matches_optax(monkeypatch, function, device_count, tolerance):
    """On 4 devices, the stacks of 1, 2 and 4 matrices use groups of 4, 2 and 1 devices. 3 devices need padding."""
    monkeypatch.setattr(sharded_matrices, "MIN_SHARDED_SIZE", 0)
    monkeypatch.setattr(sharded_matrices, "MIN_SHARED_COLUMNS", 0)
    generator, shapes = np.random.default_rng(0), [(288, 32)] + [(40, 16)] * 2 + [(37, 12)] * 4
    matrices = {str(index): generator.standard_normal(shape, np.float32) for index, shape in enumerate(shapes)}
    with jax.set_mesh(devices.create_batch_mesh(jax.devices()[:device_count])):
        actual = jax.device_get(jax.jit(function)({name: x / np.linalg.norm(x) for name, x in matrices.items()}))
    for name, matrix in matrices.items():
        expected = orthogonalize_with_optax(matrix)
        assert np.linalg.norm(actual[name] - expected) < tolerance * np.linalg.norm(expected)
