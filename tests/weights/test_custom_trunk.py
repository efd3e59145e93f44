import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.models import CustomTrunk, assert_models_equal, create_custom_detector
from yolo_jax.cli.main import main
from yolo_jax.weights.transfer import transfer_weights


class UnusualTrunk(nn.Module):
    """Has a bfloat16 `nn.Partitioned` parameter, a scalar parameter and an integer in `batch_stats`."""

    @nn.compact
    def __call__(self, x, train=False):
        self.variable("batch_stats", "count", jnp.zeros, (), jnp.int32)
        kernel_init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, "model"))
        x = nn.Dense(4, param_dtype=jnp.bfloat16, kernel_init=kernel_init)(x[:, ::8, ::8])
        return x * self.param("gain", nn.initializers.ones, ())


class TrunkSubclass(yj.Trunk):
    def __call__(self, x, train=False):
        return -super().__call__(x, train)


@pytest.fixture(scope="module")
def custom_detector():
    return create_custom_detector(CustomTrunk())


@pytest.fixture(scope="module")
def custom_file(custom_detector, tmp_path_factory):
    path = tmp_path_factory.mktemp("custom") / "model.safetensors"
    yj.save(custom_detector, path)
    return path


@pytest.mark.parametrize(
    "trunk", [CustomTrunk(), UnusualTrunk(), TrunkSubclass("demo", width=0.1)], ids=lambda trunk: type(trunk).__name__
)
def test_save_and_load_round_trip_custom_trunk(tmp_path, trunk, caplog):
    detector = create_custom_detector(trunk)
    yj.save(detector, tmp_path / "a.safetensors")
    assert_models_equal(yj.load(tmp_path / "a.safetensors", trunk=trunk), detector)
    assert not caplog.records
    with pytest.raises(yj.UserError, match=rf"custom trunk, {type(trunk).__name__}\(.*trunk=\.\.\."):
        yj.load(tmp_path / "a.safetensors")


def test_command_explains_custom_trunk(custom_file, tmp_path):
    with pytest.raises(SystemExit, match=r"CustomTrunk\(channels=8, stride=2\).*in Python"):
        main(["export", f"--model={custom_file}", f"--output={tmp_path}/a.safetensors"])


@pytest.mark.parametrize(
    ("trunk", "message"),
    [(CustomTrunk(channels=4), "wrong shape: params/trunk/Conv_0"), (CustomTrunk, "instance"), (yj.Trunk(), "custom")],
)
def test_load_rejects_mismatched_trunk(custom_file, trunk, message):
    with pytest.raises(yj.UserError, match=message):
        yj.load(custom_file, trunk=trunk)


def test_load_warns_about_changed_trunk_attribute(tmp_path, caplog):
    yj.save(create_custom_detector(CustomTrunk(), head="conv"), tmp_path / "a.safetensors")
    yj.load(tmp_path / "a.safetensors", trunk=CustomTrunk(stride=1))
    assert "stride=2), and is loaded with trunk=CustomTrunk(channels=8, stride=1)" in caplog.text


def test_load_rejects_custom_trunk_for_builtin_model(model_file):
    with pytest.raises(yj.UserError, match="built-in trunk 'demo'"):
        yj.load(model_file, trunk=CustomTrunk())


def test_save_rejects_variables_of_other_trunk(custom_detector, tmp_path):
    network = yj.Network(CustomTrunk(channels=4), custom_detector.network.head)
    with pytest.raises(yj.UserError, match="wrong shape"):
        yj.save(dataclasses.replace(custom_detector, network=network), tmp_path / "a.safetensors")


def test_save_rejects_inexact_integers(tmp_path):
    detector = create_custom_detector(UnusualTrunk())
    detector.variables["batch_stats"]["trunk"]["count"] = np.int32(2**24 + 1)
    with pytest.raises(yj.UserError, match="integers in batch_stats/trunk/count"):
        yj.save(detector, tmp_path / "a.safetensors")


def test_transfer_weights_keeps_custom_trunk():
    detector = create_custom_detector(UnusualTrunk())
    transferred, summary = transfer_weights(detector, detector)
    assert_models_equal(transferred, detector)
    assert "new" not in summary


def test_with_input_size_accepts_custom_trunk():
    resized = yj.with_input_size(create_custom_detector(CustomTrunk(), head="conv"), 64)
    assert (resized.input_size, resized.grid.size) == (64, 6)
