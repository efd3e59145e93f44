import jax
import jax.numpy as jnp
import numpy as np
import pytest

import yolo_jax as yj
from yolo_jax.models.network import get_variable_shapes
from yolo_jax.runtime import trace_cache
from yolo_jax.runtime.trace_cache import enable_trace_cache, jit_with_trace_cache

pytestmark = pytest.mark.usefixtures("entry_directory")


@pytest.fixture
def entry_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_JAX_CACHE", str(tmp_path))
    return tmp_path / "traces"


def run_as_new_process(grid, x):
    """Returns whether the function was traced. Only the disk is shared between calls."""
    traced_grids = []

    @jit_with_trace_cache(static_count=1)
    def scale(grid, inputs):
        traced_grids.append(grid)
        return yj.Detections(inputs["x"] * grid.size, *[inputs["x"]] * 3)

    with enable_trace_cache():
        detections = scale(grid, {"x": x})
    np.testing.assert_array_equal(detections.boxes, np.asarray(x) * grid.size)
    return bool(traced_grids)


def test_entry_is_reused_only_for_equal_static_arguments_and_types():
    assert run_as_new_process(yj.Grid(3), jnp.ones(2))
    assert not run_as_new_process(yj.Grid(3), jnp.arange(2.0))
    assert run_as_new_process(yj.Grid(4), jnp.ones(2))
    assert run_as_new_process(yj.Grid(3), jnp.ones(3))
    assert run_as_new_process(yj.Grid(3), jnp.ones(2, int))


def test_changed_source_file_invalidates_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_cache, "PACKAGE_DIRECTORY", tmp_path)
    for source in ("a = 1", "a = 2"):
        (tmp_path / "module.py").write_text(source)
        assert run_as_new_process(yj.Grid(3), jnp.ones(2))


def test_corrupt_entry_is_replaced(entry_directory):
    run_as_new_process(yj.Grid(3), jnp.ones(2))
    (entry_path,) = entry_directory.iterdir()
    frame = bytearray(entry_path.read_bytes())
    frame[len(frame) // 2] ^= 1
    entry_path.write_bytes(frame)
    assert run_as_new_process(yj.Grid(3), jnp.ones(2))
    assert not run_as_new_process(yj.Grid(3), jnp.ones(2))


def test_unwritable_cache_is_ignored(entry_directory):
    entry_directory.write_text("not a directory")
    assert run_as_new_process(yj.Grid(3), jnp.ones(2))


def test_cached_shapes_equal_traced_shapes(entry_directory):
    trunks = [yj.Trunk("demo", width=width) for width in (0.25, 0.5)]
    expected = [get_variable_shapes(trunk, 32) for trunk in trunks]
    assert not entry_directory.exists()
    with enable_trace_cache():
        actual = [get_variable_shapes(trunk, 32) for trunk in trunks * 2]
    assert jax.tree.all(jax.tree.map(lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), actual, expected * 2))
    assert len(list(entry_directory.iterdir())) == 2
