import jax
import jax.numpy as jnp
import numpy as np
import pytest

from yolo_jax.ops.fast.chunking import map_chunks


@pytest.mark.parametrize(
    ("batch_size", "device_count", "min_chunk_size", "expected_size"),
    [(12, 1, 1, 1), (12, 1, 2.5, 3), (12, 2, 2, 4), (12, 4, 1, 4), (13, 1, 2, 13), (2, 1, 5, 2), (0, 1, 1, 0)],
)
def test_map_chunks_preserves_order(batch_size, device_count, min_chunk_size, expected_size, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: device_count)
    chunk_sizes = []

    def double(chunk):
        chunk_sizes.append(len(chunk))
        return {"doubled": 2 * chunk}

    batch = jnp.arange(2 * batch_size).reshape(batch_size, 2)
    np.testing.assert_array_equal(map_chunks(double, batch, min_chunk_size)["doubled"], 2 * batch)
    assert chunk_sizes == [expected_size]
