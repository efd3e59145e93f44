"""Creates the models that are timed, and their inputs."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

import yolo_jax as yj
from yolo_jax.models.network import flatten_variables, get_variable_shapes, unflatten_variables
from yolo_jax.ops.class_names import VOC_CLASSES
from yolo_jax.reports.video_file import open_video_writer

VIDEO_FRAME_RATE = 30
VIDEO_PAN_PIXELS = 200


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A network and its input size. The defaults are the paper's. Dropout is off, so training is deterministic."""

    trunk: str = "paper"
    head: str = "dense"
    batch_norm: bool = False
    grid_size: int = 7
    boxes_per_cell: int = 2
    input_size: int = 448
    head_width: float = 1.0

    def get_config_overrides(self) -> dict[str, Any]:
        """Returns the training options that select this architecture."""
        return {
            "network.trunk": self.trunk,
            "network.head": self.head,
            "network.batch_norm": self.batch_norm,
            "network.head_width": self.head_width,
            "grid.size": self.grid_size,
            "grid.boxes": self.boxes_per_cell,
            "input_size": self.input_size,
        }


ARCHITECTURES = {
    "YOLOv1": Architecture(),
    "YOLOv1 with batch norm": Architecture(batch_norm=True),
    "Fast YOLO": Architecture("fast", "dense_fast", batch_norm=True),
    "VGG-16": Architecture("vgg16", batch_norm=True),
    "ResNet-18": Architecture("resnet18", "conv", batch_norm=True, grid_size=14),
    "ResNet-50": Architecture("resnet50", "conv", batch_norm=True, grid_size=14),
    "DINOv2-S": Architecture("dinov2_small", "conv", batch_norm=True, grid_size=32),
    "Tiny": Architecture("demo", "dense_tiny", batch_norm=True, input_size=64, head_width=0.05),  # For dry runs.
}


def create_benchmark_model(name: str) -> yj.Detector:
    """Returns `ARCHITECTURES[name]` with random weights, or else the bundled detector `name`."""
    return create_random_detector(ARCHITECTURES[name]) if name in ARCHITECTURES else yj.load(name)


def create_random_detector(architecture: Architecture, class_names: tuple[str, ...] = VOC_CLASSES) -> yj.Detector:
    """Returns a detector with random kernels, scaled so that activations neither vanish nor explode.

    The biases are 0. A large output bias would make the relative error between implementations look small.
    """
    grid = yj.Grid(architecture.grid_size, architecture.boxes_per_cell, len(class_names))
    head = yj.Head(architecture.head, architecture.batch_norm, architecture.head_width, dropout=0.0, grid=grid)
    network = yj.Network(yj.Trunk(architecture.trunk, architecture.batch_norm), head)

    rng = np.random.default_rng(0)
    arrays = {}
    for path, leaf in flatten_variables(get_variable_shapes(network, architecture.input_size)).items():
        if path.endswith("kernel"):
            scale = _get_kernel_gain(path) / math.sqrt(math.prod(leaf.shape[:-1]))
            array = (rng.random(leaf.shape, np.float32) - 0.5) * scale
        else:
            array = np.full(leaf.shape, 1 if path.endswith(("scale", "var")) else 0, np.float32)
        arrays[path] = jnp.asarray(array)
    return yj.Detector(unflatten_variables(arrays), network, architecture.input_size, class_names)


def _get_kernel_gain(path: str) -> float:
    if "output" in path:
        return 0.1
    return 2.0 if "residual" in path else 4.5


def create_random_images(image_count: int, size: int) -> UInt8[np.ndarray, "N size size 3"]:
    """Returns square images of uniform noise. They are the same on every call."""
    return np.random.default_rng(0).integers(0, 256, (image_count, size, size, 3), np.uint8)


def create_random_objects(image_count: int, max_object_count: int = 8) -> yj.Objects:
    """Returns ground truth in which about half of the rows are valid. It is the same on every call."""
    rng = np.random.default_rng(0)
    shape = (image_count, max_object_count)
    corners = np.sort(rng.random((*shape, 2, 2), np.float32), axis=2)
    labels = rng.integers(0, len(VOC_CLASSES), shape, np.int32)
    return yj.Objects(corners.reshape(*shape, 4), labels, rng.random(shape) < 0.5)


def normalize_to_nchw(
    images: UInt8[np.ndarray, "N H W 3"], preprocessing: yj.Preprocessing
) -> Float[np.ndarray, "N 3 H W"]:
    """Converts images to the baselines' input format."""
    mean = np.array(preprocessing.mean, np.float32)
    std = np.array(preprocessing.std, np.float32)
    normalized = (images / np.float32(255) - mean) / std
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2))


def write_panning_video(path: Path, image_path: Path, frame_count: int, size: tuple[int, int]) -> None:
    """Writes a video of `size` (width, height) that pans across an image by one pixel per frame."""
    width, height = size
    image = Image.fromarray(yj.read_image(image_path)).resize((width + VIDEO_PAN_PIXELS, height))
    with open_video_writer(path, size) as write_frame:
        for frame_index in range(frame_count):
            left = frame_index % VIDEO_PAN_PIXELS
            write_frame(image.crop((left, 0, left + width, height)), frame_index / VIDEO_FRAME_RATE)
