"""The output of `yolo-jax check`: a text summary and a contact sheet of samples."""

import collections
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float, Integer
from PIL import Image

from yolo_jax.data.batches import ResizedImageDataset, stack_examples
from yolo_jax.data.check import DatasetSummary
from yolo_jax.data.images import decode_image
from yolo_jax.data.samples import Split
from yolo_jax.ops.augment import Augmentation, augment
from yolo_jax.reports import drawing
from yolo_jax.reports.fonts import get_display_name

MAX_LISTED_PER_KIND = 20
SHEET_SAMPLE_COUNT = 8


def format_summary(summary: DatasetSummary) -> list[str]:
    """Returns the lines of a table of counts by split, followed by the problems grouped by kind."""
    collision_rates = [f"{rate:.1%} at {size} x {size}" for size, rate in summary.lost_to_shared_cells.items()]
    return [
        *_format_count_table(summary),
        f"objects lost to shared cells: {', '.join(collision_rates)}",
        *(_format_problems(summary) or ["no problems found"]),
    ]


def draw_sample_sheet(split: Split, augmentation: Augmentation) -> Image.Image:
    """Returns a contact sheet of evenly spaced samples with their labels, each beside an augmented version."""
    indices = np.unique(np.linspace(0, len(split) - 1, SHEET_SAMPLE_COUNT).astype(int)).tolist()
    dataset = ResizedImageDataset(split, drawing.THUMBNAIL_SIZE, "antialiased", use_difficult=True)
    images, objects = stack_examples([dataset[index] for index in indices])
    augmented_images, augmented_objects = jax.device_get(augment(jax.random.key(0), images, objects, augmentation))

    thumbnails = []
    for index, pixels, boxes, labels, valid in zip(indices, augmented_images, *augmented_objects, strict=True):
        sample = split.samples[index]
        original = decode_image(sample.image, drawing.THUMBNAIL_SIZE)
        annotations = _create_annotations(sample.boxes, sample.labels, split.class_names)
        thumbnails.append((sample.name, drawing.make_thumbnail(original.pixels, annotations, original.size)))

        augmented = Image.fromarray((pixels.clip(0, 1) * 255).astype(np.uint8))
        annotations = _create_annotations(boxes[valid], labels[valid], split.class_names)
        thumbnails.append(("augmented", drawing.make_thumbnail(augmented, annotations, (1, 1))))
    return drawing.make_contact_sheet(thumbnails)


def _format_count_table(summary: DatasetSummary) -> list[str]:
    split_counts = summary.splits.values()
    rows = [("", list(summary.splits))]
    for key in ("images", "images_with_no_objects", "objects"):
        rows.append((key.replace("_", " "), [f"{counts[key]:,}" for counts in split_counts]))
    for class_name in summary.classes:
        rows.append((f"  {class_name}", [f"{counts['by_class'][class_name]:,}" for counts in split_counts]))
    width = max(len(heading) for heading, _ in rows)
    return [f"{heading:<{width}}" + "".join(f"{cell:>10}" for cell in cells) for heading, cells in rows]


def _format_problems(summary: DatasetSummary) -> list[str]:
    entries_by_kind = collections.defaultdict(list)
    for problem in summary.problems:
        if problem["fatal"]:
            entries_by_kind["error", problem["kind"]].append(problem["detail"])
        else:
            entries_by_kind["note", problem["kind"]].append(f"{problem['file']} {problem['detail']}".strip())
    lines = []
    for (level, kind), entries in sorted(entries_by_kind.items()):
        lines.append(f"{level}: {len(entries):,} x {kind}")
        lines += [f"  {entry}" for entry in entries[:MAX_LISTED_PER_KIND]]
        if len(entries) > MAX_LISTED_PER_KIND:
            lines.append(f"  ... and {len(entries) - MAX_LISTED_PER_KIND:,} more, all listed by --json")
    return lines


def _create_annotations(
    boxes: Float[np.ndarray, "objects 4"], labels: Integer[np.ndarray, " objects"], class_names: Sequence[str]
) -> list[drawing.BoxAnnotation]:
    return [
        drawing.BoxAnnotation(box, get_display_name(class_names, label), drawing.get_class_color(label))
        for box, label in zip(boxes.tolist(), labels.tolist(), strict=True)
    ]
