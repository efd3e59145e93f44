"""Writes the two datasets of docs/small_objects.md, in YOLO and VOC format."""

import argparse
import shutil
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from yolo_jax.data.synthetic import CLASS_NAMES, POLYGONS

SCENE_SIZE = (1920, 1080)
OBJECT_SIZE = 12
OBJECT_COUNT_RANGE = (10, 30)
CLUTTER_LINE_COUNT = 300
NOISE_STD = 6
SCENE_COUNTS = {"train": 40, "test": 10}
# Each split takes every Nth image from an offset, in filename order. The splits are disjoint.
TRAP_SLICES = {"train": slice(0, None, 24), "val": slice(3, None, 96), "test": slice(6, None, 36)}


def create_scene(rng: np.random.Generator) -> tuple[Image.Image, list[str]]:
    """Returns shapes of random colors among lines on a noisy background, and their YOLO label rows."""
    width, height = SCENE_SIZE
    background = Image.fromarray(rng.integers(0, 140, (18, 32, 3), np.uint8))
    image = background.resize(SCENE_SIZE, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for start in rng.uniform(0, SCENE_SIZE, (CLUTTER_LINE_COUNT, 2)):
        color = tuple(rng.integers(0, 256, 3).tolist())
        end = start + rng.uniform(-60, 60, 2)
        draw.line(start.tolist() + end.tolist(), color, width=int(rng.integers(1, 4)))

    rows = []
    for _ in range(rng.integers(*OBJECT_COUNT_RANGE, endpoint=True)):
        label = int(rng.integers(len(CLASS_NAMES)))
        left, top = rng.integers(0, [width - OBJECT_SIZE, height - OBJECT_SIZE]).tolist()
        vertices = [
            (left + x * (OBJECT_SIZE - 1), top + y * (OBJECT_SIZE - 1)) for x, y in POLYGONS[CLASS_NAMES[label]]
        ]
        bright_channel = int(rng.integers(190, 256))
        channels: list[int] = [bright_channel, *rng.integers(40, 256, 2).tolist()]
        rng.shuffle(channels)
        draw.polygon(vertices, tuple(channels))
        center_x, center_y = (left + OBJECT_SIZE / 2) / width, (top + OBJECT_SIZE / 2) / height
        rows.append(f"{label} {center_x} {center_y} {OBJECT_SIZE / width} {OBJECT_SIZE / height}")
    pixels = np.asarray(image) + rng.normal(0, NOISE_STD, (height, width, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), rows


def write_scenes(output_directory: Path) -> None:
    for split_index, (split_name, scene_count) in enumerate(SCENE_COUNTS.items()):
        for kind in ("images", "labels"):
            (output_directory / kind / split_name).mkdir(parents=True)
        for index in range(scene_count):
            rng = np.random.default_rng([split_index, index])
            image, rows = create_scene(rng)
            name = rng.bytes(4).hex()  # Numbered files would be held out as sequences of video frames.
            image.save(output_directory / "images" / split_name / f"{name}.jpg", quality=90)
            (output_directory / "labels" / split_name / f"{name}.txt").write_text("\n".join(rows))
    (output_directory / "classes.txt").write_text("\n".join(CLASS_NAMES))


def write_trap_subset(source_directory: Path, output_directory: Path) -> None:
    """Copies `TRAP_SLICES` of a clone of md-121/yellow-sticky-traps-dataset."""
    image_paths = sorted((source_directory / "images").glob("*.jpg"))
    for split_name, image_slice in TRAP_SLICES.items():
        (output_directory / split_name).mkdir(parents=True)
        for image_path in image_paths[image_slice]:
            shutil.copy(image_path, output_directory / split_name)
            shutil.copy(source_directory / "annotations" / f"{image_path.stem}.xml", output_directory / split_name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="a directory that does not exist yet")
    parser.add_argument("--traps", type=Path, help="a clone of the Yellow Sticky Traps dataset (default: generate)")
    flags = parser.parse_args()
    if flags.traps:
        write_trap_subset(flags.traps, flags.output_directory)
    else:
        write_scenes(flags.output_directory)


if __name__ == "__main__":
    main()
