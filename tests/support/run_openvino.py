"""Runs ONNX models in OpenVINO: `python run_openvino.py MODEL INPUT.npy OUTPUT.npz [MODEL INPUT.npy OUTPUT.npz ...]`.

OpenVINO pins an older NumPy than the package's users get, so the tests run this script in a separate environment.
"""

import functools
import itertools
import sys

import numpy as np

sys.modules["openvino_telemetry"] = None  # If this module can be imported, OpenVINO reports its use to Intel.
import openvino  # noqa: E402


@functools.cache
def compile_model(path):
    return openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


for model_path, input_path, output_path in itertools.batched(sys.argv[1:], 3, strict=True):
    np.savez(output_path, *compile_model(model_path)(np.load(input_path)).to_tuple())
