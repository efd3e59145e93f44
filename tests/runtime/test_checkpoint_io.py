import json
import subprocess
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

import yolo_jax as yj
from yolo_jax.runtime import checkpoint_io

ARRAYS = {
    "trained.params.head.kernel": np.full((2, 3), 1, np.float32),
    "frozen.params.trunk.kernel": np.full(2, 2, np.float32),
    "statistics.batch_stats.head.mean": np.full(3, 3, np.float32),
    "optimizer.0.count": np.array(4, np.int32),
    "optimizer.0.mu.params.head.kernel": np.full((2, 3), 5, jnp.bfloat16),
    "average.params.head.kernel": np.full((2, 3), 6, np.float32),
}
RECORD = {"step": 7, "settings": {"score_threshold": 0.3}}


@pytest.fixture
def checkpoint_path(tmp_path):
    checkpoint_io.write_checkpoint(tmp_path / "7", ARRAYS, RECORD)
    return tmp_path / "7"


def update_record(checkpoint_path, **values):
    path = checkpoint_path / "progress/metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("shapes", [ARRAYS, None], ids=["given_shapes", "stored_shapes"])
def test_read_checkpoint_returns_written_values(checkpoint_path, shapes):
    arrays, record = checkpoint_io.read_checkpoint(checkpoint_path, shapes)
    assert record == RECORD
    for name, expected in ARRAYS.items():
        np.testing.assert_array_equal(arrays[name], expected, strict=True)


def test_read_checkpoint_weights_prefers_ema(checkpoint_path):
    assert checkpoint_io.is_checkpoint_directory(checkpoint_path)
    assert not checkpoint_io.is_checkpoint_directory(checkpoint_path.parent)
    weights, thresholds = checkpoint_io.read_checkpoint_weights(checkpoint_path)
    values = {path: array.max() for path, array in weights.items()}
    assert values == {"params/head/kernel": 6, "params/trunk/kernel": 2, "batch_stats/head/mean": 3}
    assert thresholds == {"score_threshold": 0.3}


@pytest.mark.parametrize(
    ("values", "message"), [({"checksums": dict.fromkeys(ARRAYS, 0)}, "is corrupt"), ({"format_version": 3}, "Upgrade")]
)
def test_read_checkpoint_weights_rejects_invalid_record(checkpoint_path, values, message):
    update_record(checkpoint_path, **values)
    with pytest.raises(yj.UserError, match=message):
        checkpoint_io.read_checkpoint_weights(checkpoint_path)


def test_read_checkpoint_retries_transient_error(checkpoint_path):
    results = [ValueError("UNAVAILABLE"), mock.DEFAULT]
    with mock.patch.object(
        checkpoint_io, "_read_and_verify", wraps=checkpoint_io._read_and_verify, side_effect=results
    ):
        assert checkpoint_io.read_checkpoint(checkpoint_path)[1] == RECORD


def test_checkpoint_io_leaves_logging_configuration_unchanged(tmp_path):
    program = """
import logging, pathlib, sys
import numpy as np
from yolo_jax.runtime.checkpoint_io import read_checkpoint, write_checkpoint
path = pathlib.Path(sys.argv[1])
write_checkpoint(path, {"a": np.ones(2)}, {})
absl_logger = logging.getLogger("absl")
print(logging.root.handlers, absl_logger.level, absl_logger.filters)
logging.basicConfig()
absl_logger.setLevel(logging.INFO)
read_checkpoint(path)
"""
    result = subprocess.run([sys.executable, "-c", program, tmp_path / "1"], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[] 0 []\n", "")
