import dataclasses

import numpy as np
import pytest
import safetensors.numpy

import yolo_jax as yj
from tests.support.factories import create_tiny_detector
from yolo_jax.models.network import flatten_variables, unflatten_variables
from yolo_jax.weights.model_file import get_model_shapes
from yolo_jax.weights.quantization import choose_bits, is_quantized_shape

# The quantization step for unit normal weights. At 8 bits, a column's largest value sets it.
STEP_BY_BITS = {4: 4.13 / 16, 8: 3.2 / 127}


def get_quantized_bits(network, input_size):
    """Returns the size and the bits, at bits=5, of each array that is quantized."""
    shapes = flatten_variables(get_model_shapes(yj.Detector({}, network, input_size, tuple("abcdefghijklmnopqrst"))))
    sizes = {name: leaf.size for name, leaf in shapes.items() if is_quantized_shape(leaf.shape)}
    return {name: (size, choose_bits(name, size, 5)) for name, size in sizes.items()}


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_file_has_expected_size_and_error(tmp_path, bits):
    rng = np.random.default_rng(0)
    path = tmp_path / "a.safetensors"
    detector = create_tiny_detector("fast", "conv", 64, width=0.5)
    arrays = flatten_variables(detector.variables)
    large_names = [name for name, array in arrays.items() if array.size >= 20_000]
    arrays |= {name: rng.standard_normal(arrays[name].shape, np.float32) for name in large_names}
    arrays["params/trunk/conv6/kernel"][..., 0] = 0
    yj.save(dataclasses.replace(detector, variables=unflatten_variables(arrays)), path, bits=bits)

    stored_arrays = safetensors.numpy.load_file(path)
    for name, array in flatten_variables(yj.load(path).variables).items():
        error = np.std(np.asarray(array) - arrays[name])
        if name in large_names:
            expected_bits = bits if "trunk" in name else 8
            assert error == pytest.approx(STEP_BY_BITS[expected_bits] / 12**0.5, rel=0.2)
            assert stored_arrays[f"{name}/codes"].size < array.size * (expected_bits + 0.1) / 8
        else:
            assert error == 0

    data = path.read_bytes()
    path.write_bytes(data[:-8192] + bytes(4096) + data[-4096:])
    with pytest.raises(yj.UserError, match="corrupt"):
        yj.load(path)


def test_save_rejects_bits_out_of_range(detector, tmp_path):
    with pytest.raises(yj.UserError, match="from 4 to 8"):
        yj.save(detector, tmp_path / "a.safetensors", bits=3)


@pytest.mark.parametrize(("width", "max_bytes"), [(1.0, 38e6), (0.5, 10e6)])
def test_choose_bits_compresses_paper_head(width, max_bytes):
    bits = get_quantized_bits(yj.Network(yj.Trunk(width=width), yj.Head("dense_tied", width=width)), 448)
    assert sum(size * array_bits / 8 for size, array_bits in bits.values()) < max_bytes


def test_choose_bits_keeps_sensitive_arrays_in_8_bits():
    bits = get_quantized_bits(yj.Network(yj.Trunk("dinov2_small_fine"), yj.Head("conv_fine")), 182)
    assert {array_bits for name, (_, array_bits) in bits.items() if "/block" not in name} == {8}
    assert {array_bits for name, (_, array_bits) in bits.items() if "/block" in name} == {5}
    assert choose_bits("params/head/output1/kernel", 4096 * 1470, 5) == 8
