import dataclasses
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import yolo_jax as yj
from tests.support.exports import IMAGES, NOISE_IMAGE, assert_detections_close
from tests.support.factories import create_tiny_detector
from tests.support.models import CustomTrunk, create_custom_detector, create_tied_detector, patch_shallow_trunks
from yolo_jax.ops.grid import decode_bounded_scores
from yolo_jax.weights.tied_heads import untie_head

onnxruntime = pytest.importorskip("onnxruntime")
BATCH = np.stack([IMAGES[0], IMAGES[0][::-1], 255 - IMAGES[0]])
LOGISTIC_GRID = yj.Grid(4, 2, 4, "sides", "logistic")
# The detector's factory, and across_classes.
CASES = {
    "local": (lambda: create_tiny_detector("fast", "local", 130, 0.125, rule="darknet"), False),
    "resnet": (lambda: create_tiny_detector("resnet18", "dense", 64, 0.125), True),
    "dinov2": (lambda: create_tiny_detector("dinov2_small", "conv", 42, 0.125, LOGISTIC_GRID), False),
    "tied": (lambda: untie_head(create_tied_detector()), False),
    "custom": (lambda: create_custom_detector(CustomTrunk()), False),
}


class Export(NamedTuple):
    detector: yj.Detector
    directory: Path  # Has image.onnx, batch.onnx and raw.onnx.
    images: list[np.ndarray]
    expected: list[Any]  # The detections of `images`, then those of each image of BATCH.


@pytest.fixture(scope="module", autouse=True)
def _use_shallow_trunks():
    with pytest.MonkeyPatch.context() as patch:
        patch_shallow_trunks(patch)
        yield


@pytest.fixture(scope="module", params=CASES)
def export(request, tmp_path_factory):
    create_detector, across_classes = CASES[request.param]
    detector = create_detector()
    options = {"score_threshold": 0.1, "across_classes": across_classes}
    directory = tmp_path_factory.mktemp("onnx")
    for form in ("image", "batch"):
        yj.export_model(detector, directory / f"{form}.onnx", form=form, **options)
    yj.export_model(detector, directory / "raw.onnx", form="raw")
    # Each image size compiles the network again, so only one case of each resize method has both.
    images = IMAGES if request.param in ("local", "custom") else IMAGES[:1]
    expected = [yj.predict(detector, image, **options) for image in (*images, *BATCH)]
    return Export(detector, directory, images, expected)


def run_in_onnx_runtime(jobs):
    """Returns the outputs for each (model path, input array) in `jobs`."""
    sessions = {path: onnxruntime.InferenceSession(path) for path in {path for path, _ in jobs}}
    return [sessions[path].run(None, {sessions[path].get_inputs()[0].name: array}) for path, array in jobs]


def run_in_openvino(jobs):
    python = os.environ.get("OPENVINO_PYTHON")
    if not python:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("OPENVINO_PYTHON does not name a Python with OpenVINO")
    command = [python, "-P", Path(__file__).parents[1] / "support/run_openvino.py"]
    output_paths = [path.with_name(f"output{index}.npz") for index, (path, _) in enumerate(jobs)]
    for (model_path, array), output_path in zip(jobs, output_paths, strict=True):
        np.save(output_path.with_suffix(".npy"), array)
        command += [model_path, output_path.with_suffix(".npy"), output_path]
    subprocess.run(command, check=True)
    results = []
    for output_path in output_paths:
        with np.load(output_path) as outputs:
            results.append(list(outputs.values()))
    return results


@pytest.mark.parametrize("run_jobs", [run_in_onnx_runtime, run_in_openvino])
def test_onnx_export_matches_predict(export, run_jobs):
    jobs = [(export.directory / "image.onnx", image) for image in export.images]
    *image_outputs, batch_outputs = run_jobs([*jobs, (export.directory / "batch.onnx", BATCH)])
    for actual, expected in zip([*image_outputs, *zip(*batch_outputs, strict=True)], export.expected, strict=True):
        assert_detections_close(actual, expected)


def test_onnx_export_uses_operators_that_runtimes_fuse(export):
    onnx = pytest.importorskip("onnx")
    operators = {node.op_type for node in onnx.load(export.directory / "raw.onnx").graph.node}
    expected = {
        "fast": {"MaxPool", "LeakyRelu"},
        "resnet18": {"MaxPool", "Relu"},
        "dinov2_small": {"Softmax"},
    }.get(getattr(export.detector.network.trunk, "kind", None), {"Conv"})
    assert expected <= operators


def test_onnx_raw_form_runs_in_opencv(export):
    cv2 = pytest.importorskip("cv2")
    image = np.asarray(NOISE_IMAGE.resize([export.detector.input_size] * 2))
    network = cv2.dnn.readNet(str(export.directory / "raw.onnx"))
    network.setInput(cv2.dnn.blobFromImage(image, 1 / 255))
    expected = decode_bounded_scores(yj.forward(export.detector, image[None]), export.detector.grid)
    for actual_array, expected_array in zip(network.forward(["boxes", "scores"]), expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-4)


@pytest.mark.parametrize(("value", "expected_score"), [(-0.5, 0), (0.5, 0.25)])
def test_onnx_export_ignores_product_of_negative_values(detector, tmp_path, value, expected_score):
    params = detector.variables["params"]
    cell = np.float32([0.5, 0.5, 0.5, 0.5, value] * 2 + [value] * 4)
    output_layer = {"kernel": np.zeros_like(params["head"]["output1"]["kernel"]), "bias": np.tile(cell, 9)}
    params = params | {"head": params["head"] | {"output1": output_layer}}
    yj.export_model(
        dataclasses.replace(detector, variables=detector.variables | {"params": params}), tmp_path / "a.onnx"
    )
    ((_, scores, _, valid),) = run_in_onnx_runtime([(tmp_path / "a.onnx", IMAGES[0])])
    assert scores.max() == expected_score
    assert valid.any() == (value > 0)


@pytest.mark.parametrize(
    ("operation", "primitive"),
    [
        (jnp.sin, "sin"),
        (lambda x: nn.ConvTranspose(3, (3, 3), strides=(2, 2))(x), "conv_general_dilated"),
        (lambda x: x[:, np.array([0, 1]), np.array([1, 0])][:, None], "gather"),
    ],
)
def test_onnx_export_rejects_untranslatable_operation(tmp_path, operation, primitive):
    class Trunk(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return operation(x)

    with pytest.raises(yj.UserError, match=f"{primitive} .* no ONNX translation"):
        yj.export_model(create_custom_detector(Trunk()), tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())
