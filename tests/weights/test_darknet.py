import runpy
import struct

import numpy as np
import pytest

import yolo_jax as yj
from tests.support import reference_ops
from tests.support.models import CustomTrunk
from yolo_jax.detector import PretrainedTrunk
from yolo_jax.models.network import flatten_variables
from yolo_jax.weights.darknet import LAYOUTS, create_darknet_template
from yolo_jax.weights.loading import load_model
from yolo_jax.weights.model_file import get_model_shapes

HEADER = struct.pack("<4i", 0, 1, 0, 0)
TINY_FLOAT_COUNT = 27_099_950


def write_zero_weights(path, float_count, first_bytes=b""):
    with path.open("wb") as file:
        file.write(HEADER + first_bytes)
        file.truncate(len(HEADER) + 4 * float_count)
    return path


@pytest.mark.parametrize("name", ["paper", "small", "fast", "v1_1", "tiny_v1_1"])
def test_darknet_forward_matches_reference(darknet, tmp_path, name):
    generator = runpy.run_path(str(darknet / "random_weights.py"))
    path = tmp_path / "net.weights"
    generator["write"](name, path)
    detector = yj.load(path)
    path.unlink()
    with np.load(darknet / "forward.npz") as reference_outputs:
        expected = reference_ops.convert_darknet_output(reference_outputs[name].ravel(), detector.grid.boxes)
    assert np.abs(yj.forward(detector, generator["picture"]()) - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("name", [name for name in LAYOUTS if "classifier" not in name])
def test_darknet_layout_size_matches_network(name):
    shapes = flatten_variables(get_model_shapes(create_darknet_template(LAYOUTS[name], ("a", "b", "c"))))
    assert sum(leaf.size for leaf in shapes.values()) == LAYOUTS[name].count_floats(3)


@pytest.mark.parametrize("float_count", [TINY_FLOAT_COUNT - 1, TINY_FLOAT_COUNT + 1])
def test_load_rejects_darknet_file_of_unknown_size(tmp_path, float_count):
    with pytest.raises(yj.UserError, match=rf"(?s){float_count:,} floats.*271,703,550.*27,099,950"):
        yj.load(write_zero_weights(tmp_path / "net.weights", float_count))


def test_load_rejects_nonfinite_darknet_weights(tmp_path):
    with pytest.raises(yj.UserError, match="not finite"):
        yj.load(write_zero_weights(tmp_path / "net.weights", TINY_FLOAT_COUNT, np.float32("nan").tobytes()))


def test_load_rejects_trunk_for_darknet_file(tmp_path):
    with pytest.raises(yj.UserError, match="Omit the trunk"):
        yj.load(write_zero_weights(tmp_path / "net.weights", TINY_FLOAT_COUNT), trunk=CustomTrunk())


def test_load_reads_darknet_file_with_custom_classes(tmp_path):
    path = write_zero_weights(tmp_path / "custom.backup", TINY_FLOAT_COUNT - 18 * 49 * (49 * 256 + 1))
    with pytest.raises(yj.UserError, match="give their names"):
        yj.load(path)
    assert yj.load(path, class_names=["ant", "bee"]).grid == yj.Grid(7, 2, 2)


@pytest.mark.parametrize(("float_count", "bias_name"), [(22_403_136, "bias"), (23_455_400, "norm/bias")])
def test_load_model_reads_imagenet_file_as_trunk(tmp_path, float_count, bias_name):
    path = write_zero_weights(tmp_path / "extraction.conv.20", float_count, np.arange(64, dtype="<f4").tobytes())
    trunk = load_model(path)
    assert isinstance(trunk, PretrainedTrunk)
    assert flatten_variables(trunk.variables)[f"params/conv1/{bias_name}"].tolist() == list(range(64))
    with pytest.raises(yj.UserError, match=r"--config\.start"):
        yj.load(path)
