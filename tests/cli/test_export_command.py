import dataclasses
from pathlib import Path

import jax
import numpy as np

import yolo_jax as yj
from tests.support.commands import create_smooth_image, run_command


def test_export_uses_model_thresholds(detector):
    yj.save(dataclasses.replace(detector, score_threshold=0.3), "model.safetensors")
    run_command("export", "--model=model.safetensors", "--output=a.jax")
    image = np.asarray(create_smooth_image())
    exported = jax.export.deserialize(bytearray(Path("a.jax").read_bytes()))
    expected_count = yj.predict(detector, image, 0.3).valid.sum()
    assert exported.call(image)["valid"].sum() == expected_count < yj.predict(detector, image).valid.sum()

    run_command(
        "export", "--model=model.safetensors", "--output=a.safetensors", "--iou-threshold=0.6", "--across-classes"
    )
    reloaded = yj.load("a.safetensors")
    assert (reloaded.score_threshold, reloaded.iou_threshold, reloaded.across_classes) == (0.3, 0.6, True)
