"""Writes a detector as a serialized `jax.export` function."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from yolo_jax.detector import Detector, NmsOptions, predict
from yolo_jax.runtime.storage import atomic_write

PLATFORMS = ("cpu", "cuda", "tpu")
FUNCTION_NAME = "detect"  # Stored in the file, where `is_stablehlo_export` looks for it.


def export_stablehlo(detector: Detector, nms_options: NmsOptions, path: Path) -> None:
    """Writes a function from one uint8 RGB image of any size to a dict of boxes, scores, labels and valid."""

    def predict_image(image: jax.Array) -> dict[str, Any]:
        return predict(detector, image, *nms_options)._asdict()

    predict_image.__name__ = FUNCTION_NAME
    image_shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("height, width, 3"), jnp.uint8)
    exported = jax.export.export(jax.jit(predict_image), platforms=PLATFORMS)(image_shape)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(exported.serialize())


def is_stablehlo_export(path: Path) -> bool:
    """Returns whether `export_stablehlo` wrote `path`.

    A file from another JAX version may not deserialize, so this searches its bytes for the length-prefixed names of the
    function and its results.
    """
    data = path.read_bytes()
    return all(len(name).to_bytes(4, "little") + name.encode() in data for name in (FUNCTION_NAME, "boxes", "valid"))
