import jax
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.factories import create_tiny_detector
from yolo_jax.models.architectures import DENSE, HEADS, PAPER
from yolo_jax.models.layers import LEAKY, Conv, LayerConfig, assign_layer_names
from yolo_jax.models.network import STORED_COLLECTIONS, flatten_variables, get_submodule_variables, get_variable_shapes
from yolo_jax.models.trunks import TRUNKS


def test_paper_network_parameter_and_layer_counts():
    network = yj.Network(yj.Trunk(batch_norm=False), yj.Head(batch_norm=False))
    shapes = flatten_variables(get_variable_shapes(network, 448))
    assert sum(leaf.size for leaf in shapes.values()) == 271_703_550
    assert sorted(leaf.ndim for path, leaf in shapes.items() if path.endswith("kernel")) == [2] * 2 + [4] * 24


def test_paper_convolutions_use_leaky_relu():
    convolutions = [layer for layers in [*PAPER, DENSE] for layer in layers if isinstance(layer, Conv)]
    assert {layer.negative_slope for layer in convolutions} == {LEAKY}
    variables = {"params": {"kernel": np.ones((1, 1, 1, 1), np.float32), "bias": np.zeros(1, np.float32)}}
    y = jax.jit(lambda x: Conv(1, 1).apply(variables, x, LayerConfig()))(np.float32([-2, 3]).reshape(1, 1, 2, 1))
    assert np.ravel(y).tolist() == pytest.approx([-0.2, 3])


@pytest.mark.parametrize("kind", TRUNKS)
def test_trunk_feature_size_matches_stride(kind):
    stride = TRUNKS[kind].stride
    assert yj.Trunk(kind, width=1 / 32).get_feature_shape(2 * stride)[:2] == (2, 2)


@pytest.mark.parametrize("kind", [kind for kind in HEADS if kind != "dense_tied"])
def test_head_maps_any_features_to_any_grid(kind):
    head = yj.Head(kind, width=0.05, grid=yj.Grid(5, 3, 2))
    output, _ = jax.eval_shape(
        lambda x: head.init_with_output(jax.random.key(0), x, mutable=STORED_COLLECTIONS),
        jax.ShapeDtypeStruct((2, 4, 4, 7), np.float32),
    )
    assert output.shape == (2, 5, 5, 17)


def test_layer_names_match_released_model_files():
    def get_names(layers):
        return " ".join(name for name, _ in assign_layer_names(layers))

    assert get_names(HEADS["conv_fine"]) == "dropout1 quarters1 togrid1 context1 dilated1 dilated2 output1"
    assert get_names(HEADS["local"][3:]) == "conv1 local1 dropout1 output1"
    assert get_names(HEADS["dense"][4:]) == "dense1 dropout1 output1"
    assert get_names(TRUNKS["resnet18"].stages[1]) == "residual1 residual2"
    assert get_names(TRUNKS["dinov2_small"].stages[0]) == "patches1 block1 block2 block3"
    assert get_names(TRUNKS["dinov2_small"].stages[-1][-1:]) == "readout1"


def test_trunk_frozen_stages_keep_batch_statistics():
    detector = create_tiny_detector(size=16, width=0.125)
    variables = get_submodule_variables(detector.variables, "trunk")
    x = np.random.default_rng(0).random((2, 16, 16, 3), np.float32)
    trunk = detector.network.trunk
    _, updates = jax.jit(lambda x: trunk.apply(variables, x, train=True, frozen=2, mutable=["batch_stats"]))(x)
    initial_arrays = flatten_variables(variables)
    changed_paths = [
        path for path, array in flatten_variables(updates).items() if not np.array_equal(array, initial_arrays[path])
    ]
    assert {path.split("/")[1] for path in changed_paths} == {"conv3", "conv4"}


@pytest.mark.parametrize(
    ("kind", "input_size", "message"), [("dinov2_small", 100, "multiple of 14"), ("fast", 32, "at least 64")]
)
def test_trunk_rejects_unsupported_input_size(kind, input_size, message):
    with pytest.raises(yj.UserError, match=message):
        yj.Trunk(kind).validate_input_size(input_size)
