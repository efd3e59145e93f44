"""The synthetic demo dataset: one to five shapes per image, which may overlap, on a cluttered background."""

import dataclasses
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from yolo_jax.data import labels
from yolo_jax.data.images import encode_png
from yolo_jax.data.samples import DatasetIndex, Sample

CLASS_NAMES = ("cross", "disc", "square", "triangle")
IMAGE_SIZE = 160
MIN_SHAPE_SIZE = 24
MAX_SHAPE_SIZE = 72
CLUTTER_LINE_COUNT = 24
SPLIT_SIZES = {"train": 4000, "val": 200, "test": 200}
_CROSS_VERTICES = [(1, 0), (2, 0), (2, 1), (3, 1), (3, 2), (2, 2), (2, 3), (1, 3), (1, 2), (0, 2), (0, 1), (1, 1)]
# Each class's polygon, in the unit square.
POLYGONS: dict[str, list[tuple[float, float]]] = {
    "cross": [(x / 3, y / 3) for x, y in _CROSS_VERTICES],
    "disc": [(0.5 + np.cos(angle) / 2, 0.5 + np.sin(angle) / 2) for angle in np.linspace(0, 2 * np.pi, 33)],
    "square": [(0, 0), (1, 0), (1, 1), (0, 1)],
    "triangle": [(0.5, 0), (1, 1), (0, 1)],
}


class Shape(NamedTuple):
    label: int
    box: tuple[int, int, int, int]


@dataclasses.dataclass(frozen=True)
class SyntheticImage:
    """An image source that renders `shapes` on demand, deterministically."""

    seed: tuple[int, int]
    shapes: tuple[Shape, ...]

    def __str__(self) -> str:
        return f"scene {self.seed}"

    def read(self) -> bytes:
        """Returns the image as a PNG file."""
        rng = np.random.default_rng([*self.seed, 1])
        background = rng.integers(0, 140, (4, 4, 3), np.uint8)
        image = Image.fromarray(background).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
        draw = ImageDraw.Draw(image)
        for x, y, dx, dy, *line_color in rng.integers(0, 256, (CLUTTER_LINE_COUNT, 7)).tolist():
            start = x * IMAGE_SIZE / 256, y * IMAGE_SIZE / 256
            end = start[0] + (dx - 128) / 3, start[1] + (dy - 128) / 3
            draw.line([start, end], tuple(line_color), width=1 + dx % 3)
        for label, (left, top, right, bottom) in self.shapes:
            width, height = right - left - 1, bottom - top - 1
            vertices = [(left + x * width, top + y * height) for x, y in POLYGONS[CLASS_NAMES[label]]]
            # One bright channel keeps the shape distinct from the dark background.
            fill_color = rng.permutation([rng.integers(190, 256), *rng.integers(40, 256, 2)])
            draw.polygon(vertices, tuple(fill_color.tolist()), outline="black")
        return encode_png(np.asarray(image))


def create_synthetic_dataset() -> DatasetIndex:
    """Returns the dataset named "demo"."""
    splits = {}
    for split_index, (name, size) in enumerate(SPLIT_SIZES.items()):
        splits[name] = [_create_sample(f"{name}_{index:04d}", seed=(split_index, index)) for index in range(size)]
    return DatasetIndex("demo", CLASS_NAMES, splits)


def _create_sample(name: str, seed: tuple[int, int]) -> Sample:
    rng = np.random.default_rng(seed)
    shape_count = rng.integers(1, 6)
    shapes = []
    # Larger shapes are drawn first, so that none is completely hidden.
    for size in np.sort(rng.uniform(MIN_SHAPE_SIZE, MAX_SHAPE_SIZE, shape_count))[::-1]:
        width, height = (size * rng.uniform(0.85, 1.15, 2)).astype(int).tolist()
        left, top = rng.integers(0, [IMAGE_SIZE - width + 1, IMAGE_SIZE - height + 1]).tolist()
        shapes.append(Shape(int(rng.integers(len(CLASS_NAMES))), (left, top, left + width, top + height)))
    annotations = [labels.Annotation(shape.box, shape.label) for shape in shapes]
    return labels.make_sample(name, SyntheticImage(seed, tuple(shapes)), name, (IMAGE_SIZE, IMAGE_SIZE), annotations)
