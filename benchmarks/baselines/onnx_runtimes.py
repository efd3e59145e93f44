"""Runs the forward pass of an ONNX model in OpenVINO and in ONNX Runtime.

This module imports neither JAX nor PyTorch, which would add to the peak memory of the process.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import numpy as np

from benchmarks.timing import Workload
from yolo_jax.runtime.threads import CPU_COUNT

MODEL_FILENAME = "model.onnx"
INPUTS_FILENAME = "inputs.npy"  # Normalized, NCHW.
INPUT_NAME = "x"
BATCH_AXIS_NAME = "batch"
OPENVINO_PRECISIONS = {"float32": "f32", "bfloat16": "bf16"}


def create_openvino_workload(model_directory: Path, batch_size: int, dtype: str, stream_count: int) -> Workload:
    """Returns a function that runs a batch as `stream_count` parallel requests, and returns the first output."""
    openvino = _import_openvino()
    inputs = np.load(model_directory / INPUTS_FILENAME)[:batch_size]
    core = openvino.Core()
    model = core.read_model(model_directory / MODEL_FILENAME)
    model.reshape([batch_size // stream_count, *inputs.shape[1:]])
    options = {"INFERENCE_PRECISION_HINT": OPENVINO_PRECISIONS[dtype], "NUM_STREAMS": stream_count}
    requests = openvino.AsyncInferQueue(core.compile_model(model, "CPU", options), stream_count)

    def run_forward_pass() -> np.ndarray:
        for index, shard in enumerate(np.split(inputs, stream_count)):
            requests[index].start_async(shard, share_inputs=True)
        for request in requests:
            request.wait()
        return np.array(requests[0].get_output_tensor().data)

    return run_forward_pass


def create_onnx_runtime_workload(model_directory: Path, batch_size: int) -> Workload:
    """Returns a function that runs one batch in float32 on all cores, and returns the output."""
    import onnxruntime

    inputs = np.load(model_directory / INPUTS_FILENAME)[:batch_size]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CPU_COUNT
    options.add_free_dimension_override_by_name(BATCH_AXIS_NAME, batch_size)
    session = onnxruntime.InferenceSession(model_directory / MODEL_FILENAME, options)
    return lambda: session.run(None, {INPUT_NAME: inputs})[0]


def create_exported_workload(runtime: str, path: Path, image: np.ndarray) -> Workload:
    """Returns a function that runs the result of `yj.export_model` in float32, in "onnxruntime" or "openvino"."""
    if runtime == "openvino":
        model = _import_openvino().Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return lambda: model(image).to_tuple()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CPU_COUNT
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {"image": image})


def _import_openvino() -> ModuleType:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Makes its import fail, which disables it.
    return importlib.import_module("openvino")
