"""Predicts on one batch that is sharded over all devices of this host.

    python examples/predict_sharded.py [--model=voc_realtime] IMAGE...

On a CPU, set JAX_NUM_CPU_DEVICES=4 to get several devices.
"""

import argparse
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from PIL import Image

import yolo_jax as yj


def predict_sharded(detector: yj.Detector, images: np.ndarray) -> yj.Detections:
    """Returns detections that are sharded like the batch. The device count must divide `len(images)`."""
    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    detector = jax.device_put(detector, NamedSharding(mesh, PartitionSpec()))  # A pytree: replicate its weights.
    sharded_images = jax.device_put(images, NamedSharding(mesh, PartitionSpec("batch")))
    return jax.jit(yj.predict)(detector, sharded_images)


def print_detections(model: str, image_paths: Sequence[str]) -> None:
    """Prints one line per detection, with its box as xyxy in the pixels of the original image."""
    detector = yj.prepare(yj.load(model))
    size = detector.input_size

    # A batch needs one image size, and padding up to a multiple of the device count.
    images = [Image.fromarray(yj.read_image(path)) for path in image_paths]
    batch = np.stack([np.asarray(image.resize((size, size), Image.Resampling.BILINEAR)) for image in images])
    padding_count = -len(batch) % jax.device_count()
    batch = np.pad(batch, [(0, padding_count), (0, 0), (0, 0), (0, 0)])

    detections = predict_sharded(detector, batch)
    print(f"{len(batch)} images, including {padding_count} of padding; sharding: {detections.boxes.sharding}")

    boxes, scores, labels, valid = jax.device_get(detections)
    for image_index, (path, image) in enumerate(zip(image_paths, images, strict=True)):
        scale = np.tile(image.size, 2) / size
        for row in np.flatnonzero(valid[image_index]):
            class_name = detector.class_names[labels[image_index, row]]
            box = np.round(boxes[image_index, row] * scale).astype(int).tolist()
            print(f"{path}: {class_name} {scores[image_index, row]:.2f} {box}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", help="image files")
    parser.add_argument("--model", default="voc_realtime", help="a run directory, a model file or a bundled name")
    flags = parser.parse_args()
    print_detections(flags.model, flags.images)
