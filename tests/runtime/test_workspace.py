import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.tiny_runs import train_tiny_run
from tests.support.training_process import read_run_result
from yolo_jax.runtime import devices, workspace
from yolo_jax.runtime.huge_pages import HUGE_PAGES_TUNABLE
from yolo_jax.runtime.workspace import Buffer, add_workspace, choose_workspace_sizes, list_temporaries

MEBIBYTE = 1 << 20
HLO_TEXT = """HloModule example

%fused (a: f32[4]) -> f32[4] {
  %inner = f32[1000]{0} negate(%a)
}

ENTRY %main (x: f32[2,3]) -> (f32[6]) {
  %x = f32[2,3]{1,0} parameter(0)
  %half = bf16[2,3]{1,0} convert(%x)
  %view = bf16[6]{0} bitcast(%half)
  %mask = pred[6]{0} fusion(%x), kind=kLoop, calls=%fused
  %result = f32[2,3]{1,0} fusion(%view, /*index=1*/%mask), kind=kLoop, calls=%fused
  %flat = f32[6]{0} bitcast(%result)
  ROOT %tuple = (f32[6]{0}) tuple(%flat)
}
"""


@pytest.fixture
def mesh():
    return devices.create_batch_mesh(jax.devices()[:1])


@pytest.fixture
def small_workspace(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    monkeypatch.setattr(workspace, "MIN_WORKSPACE_BYTES", 1)
    monkeypatch.setattr(workspace, "MIN_BUFFER_BYTES", 1 << 12)


@functools.partial(jax.jit, donate_argnums=0)
def train_perceptron(weights, x):
    def compute_loss(weights):
        return functools.reduce(lambda y, matrix: jnp.tanh(y @ matrix), weights, x).var()

    loss, gradients = jax.value_and_grad(compute_loss)(weights)
    return [matrix - gradient for matrix, gradient in zip(weights, gradients, strict=True)], loss


def create_weights():
    return list(jnp.asarray(np.random.default_rng(0).normal(0, 0.2, (4, 16, 16)), jnp.float32))


def create_inputs(row_count):
    return np.random.default_rng(1).normal(size=(row_count, 16)).astype(np.float32)


def test_list_temporaries_follows_views_and_omits_arguments_and_outputs():
    actual = [(buffer.byte_count, buffer.first_index, buffer.last_index) for buffer in list_temporaries(HLO_TEXT)]
    assert actual == [(12, 2, 5), (6, 4, 5)]


@given(st.lists(st.tuples(st.integers(128, 999), st.integers(0, 20), st.integers(0, 5)), min_size=1))
def test_workspace_has_array_for_each_live_buffer(specs):
    buffers = [Buffer(size * MEBIBYTE, index, index + duration) for size, index, duration in specs]
    sizes = choose_workspace_sizes(buffers)
    for index in range(26):
        live_sizes = [buffer.byte_count for buffer in buffers if buffer.first_index <= index <= buffer.last_index]
        assert len(live_sizes) <= len(sizes)
        assert all(np.less_equal(sorted(live_sizes, reverse=True), sizes[: len(live_sizes)]))


def test_workspace_reuses_arrays_and_is_empty_for_small_program():
    buffers = [Buffer(100 * MEBIBYTE, 0, 1), Buffer(90 * MEBIBYTE, 2, 3), Buffer(30 * MEBIBYTE, 1, 2), Buffer(8, 0, 3)]
    assert choose_workspace_sizes(buffers) == [100 * MEBIBYTE, 30 * MEBIBYTE]
    assert choose_workspace_sizes(buffers[:2]) == []


@pytest.mark.usefixtures("small_workspace")
def test_xla_stores_temporaries_in_workspace(mesh, monkeypatch):
    jitted_functions = []
    jit = jax.jit

    def record_jit(**options):
        return lambda function: jitted_functions.append(jit(function, **options)) or jitted_functions[-1]

    with monkeypatch.context() as patch:
        patch.setattr(jax, "jit", record_jit)
        add_workspace(train_perceptron, mesh)
    arguments = create_weights(), create_inputs(4096)
    plain = train_perceptron.lower(*arguments).compile()
    arrays = [np.empty(size // 4, np.float32) for size in choose_workspace_sizes(list_temporaries(plain.as_text()))]
    compiled = jitted_functions[0].lower(arrays, *arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < plain.memory_analysis().temp_size_in_bytes / 4


@pytest.mark.usefixtures("small_workspace")
def test_workspace_serves_inputs_of_other_shapes(mesh):
    step = add_workspace(train_perceptron, mesh)
    actual, expected = create_weights(), create_weights()
    for row_count in (512, 512, 4096, 8):
        actual, _ = step(actual, create_inputs(row_count))
        expected, _ = train_perceptron(expected, create_inputs(row_count))
    np.testing.assert_array_equal(actual, expected)


def test_step_is_unchanged_with_huge_pages_or_several_devices(mesh, monkeypatch):
    assert add_workspace(train_perceptron, devices.create_batch_mesh(jax.devices())) is train_perceptron
    monkeypatch.setenv("GLIBC_TUNABLES", HUGE_PAGES_TUNABLE)
    assert add_workspace(train_perceptron, mesh) is train_perceptron


@pytest.mark.usefixtures("one_device", "small_workspace")
def test_run_with_workspace_is_bitwise_identical(scenes, tmp_path, monkeypatch):
    train_tiny_run(scenes, tmp_path / "workspace")
    monkeypatch.setenv("GLIBC_TUNABLES", HUGE_PAGES_TUNABLE)
    train_tiny_run(scenes, tmp_path / "plain")
    assert read_run_result(tmp_path / "workspace") == read_run_result(tmp_path / "plain")
