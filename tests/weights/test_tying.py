import numpy as np
import pytest
import safetensors.numpy

import yolo_jax as yj
from tests.support.factories import create_tiny_detector
from tests.support.models import assert_models_equal, create_tied_detector
from yolo_jax.models import tying
from yolo_jax.models.network import flatten_variables, unflatten_variables
from yolo_jax.weights.loading import load_model
from yolo_jax.weights.tied_heads import tie_head, untie_head


@pytest.fixture(scope="module")
def tied():
    return create_tied_detector()


@pytest.fixture(scope="module")
def dense(tied):
    return untie_head(tied)


def test_untie_head_computes_same_function(tied, dense):
    image = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    assert dense.network.head.kind == "dense"
    np.testing.assert_allclose(yj.forward(dense, image), yj.forward(tied, image), atol=1e-5)


def test_tie_head_inverts_untie_head(tied, dense):
    assert_models_equal(tie_head(dense), tied)


@pytest.mark.parametrize("name", ["dense1/kernel", "dense1/bias", "output1/kernel", "output1/bias"])
@pytest.mark.parametrize("flat_index", [5, 40, -2, -1])  # On and off the diagonal, and the unit without a cell.
def test_tie_head_rejects_one_changed_weight(dense, name, flat_index):
    arrays = flatten_variables(dense.variables)
    array = arrays[f"params/head/{name}"] = np.array(arrays[f"params/head/{name}"])
    array.flat[flat_index] += 1e-3
    assert tying.tie_dense_weights(dense.network, unflatten_variables(arrays)) is None


def test_tie_head_rejects_other_feature_size():
    detector = create_tiny_detector(head="dense", size=32)
    zeros = {name: np.zeros_like(array) for name, array in flatten_variables(detector.variables).items()}
    assert tying.tie_dense_weights(detector.network, unflatten_variables(zeros)) is None


@pytest.mark.parametrize("form", ["tied", "dense"])
def test_save_stores_tied_blocks(request, tied, dense, tmp_path, monkeypatch, form):
    path = tmp_path / "a.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr(tying, "_build_block_diagonal", lambda *_: pytest.fail("a dense matrix was built"))
        yj.save(request.getfixturevalue(form), path)
        assert_models_equal(load_model(path, untie=False), tied)
    assert safetensors.numpy.load_file(path)["params/head/dense1/kernel"].shape == (20, 9)
    assert_models_equal(yj.load(path), dense)


def test_load_rejects_tied_head_too_large_to_expand(tied, tmp_path, monkeypatch):
    monkeypatch.setattr(tying, "MAX_DENSE_MATRIX_SIZE", 1000)
    yj.save(tied, tmp_path / "a.safetensors")
    with pytest.raises(yj.UserError, match="over the limit"):
        yj.load(tmp_path / "a.safetensors")
