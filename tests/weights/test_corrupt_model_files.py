"""Model files that are corrupt, or that describe an oversized network."""

import json

import pytest
import safetensors.numpy

import yolo_jax as yj
from tests.support import fuzzing
from yolo_jax import limits
from yolo_jax.weights.model_file import describe_model


def write_format_1_file(path, arrays, description):
    """Format 1 has no checksum, so a modified file reaches the later checks."""
    safetensors.numpy.save_file(arrays, path, {"yolo_jax": json.dumps({"format_version": 1} | description)})
    return path


def test_corrupt_model_files_load_or_raise_user_error():
    corpus = fuzzing.create_model_corpus()
    assert {fuzzing.run_case(fuzzing.load_mutated_model, corpus, seed) for seed in range(40)} == {"read", "rejected"}


@pytest.mark.parametrize(
    "overrides",
    [
        {"input_size": 10**6},
        {"input_size": 2800, "trunk": {"kind": "dinov2_small", "batch_norm": False, "width": 1}},
        {"grid": {"size": 128, "boxes": 32, "classes": 10_000}},
        {"class_names": ["a" * limits.MAX_HEADER_BYTES]},
    ],
)
def test_load_rejects_description_over_limit(overrides, detector, tmp_path):
    path = write_format_1_file(tmp_path / "a.safetensors", {}, describe_model(detector) | overrides)
    with pytest.raises(yj.UserError, match="over the limit"):
        yj.load(path)


@pytest.mark.parametrize(("dtype", "factor", "pattern"), [("float32", "nan", "not finite"), ("int32", "1", "type")])
def test_load_rejects_weights_that_are_not_finite_floats(dtype, factor, pattern, detector, model_file, tmp_path):
    arrays = safetensors.numpy.load_file(model_file)
    arrays["params/head/output1/bias"] = (arrays["params/head/output1/bias"] * float(factor)).astype(dtype)
    path = write_format_1_file(tmp_path / "a.safetensors", arrays, describe_model(detector))
    with pytest.raises(yj.UserError, match=pattern):
        yj.load(path)
