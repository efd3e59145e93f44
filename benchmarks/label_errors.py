"""Measures how many planted label errors are among the first rows of label_errors.json.

python -m benchmarks.label_errors corrupt --data=bccd --output=corrupted --seed=1
yolo-jax train --config=finetune --data=corrupted --workdir=runs/corrupted
yolo-jax evaluate --model=runs/corrupted --split=all --report=report
python -m benchmarks.label_errors score --data=corrupted --ranking=report/label_errors.json
"""

import argparse
import collections
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from yolo_jax.data.dataset import open_dataset
from yolo_jax.data.samples import Sample, Split
from yolo_jax.evaluation.coco import build_coco_ground_truth
from yolo_jax.ops.boxes import box_iou

KINDS = ("missing", "spurious", "wrong_class", "loose")
CORRUPTED_FRACTION = 0.05
REVIEWED_FRACTION = 0.1  # The number of rows that are scored, as a fraction of the labels.
LOOSE_IOU_RANGE = (0.3, 0.6)  # Of a loose box with the original.
MAX_SPURIOUS_IOU = 0.3  # Of a spurious box with any label.
MIN_MATCH_IOU = 0.5
MAX_ATTEMPTS = 1000
PLANTED_ERRORS_NAME = "planted_errors.jsonl"

type Box = Float[np.ndarray, "4"]
type PlantedError = dict[str, Any]  # "image" (the sample's name), "kind", and "boxes": the original and the corrupted.


def corrupt_labels(split: Split, seed: int) -> tuple[Split, list[PlantedError]]:
    """Returns `split` with `CORRUPTED_FRACTION` of its non-difficult labels corrupted, equally in each of `KINDS`."""
    rng = np.random.default_rng(seed)
    samples = list(split.samples)
    objects = [
        (index, row) for index, sample in enumerate(samples) for row in np.flatnonzero(~sample.difficult).tolist()
    ]
    selected = [objects[position] for position in rng.permutation(len(objects)).tolist()]
    selected = selected[: round(CORRUPTED_FRACTION * len(objects))]
    errors = []
    deleted_rows = collections.defaultdict(list)
    for position, (index, row) in enumerate(selected):
        kind, sample = KINDS[position % len(KINDS)], samples[index]
        boxes, labels = sample.boxes.copy(), sample.labels.copy()
        error_boxes = [sample.boxes[row]]
        if kind == "missing":
            deleted_rows[index].append(row)
        elif kind == "wrong_class":
            labels[row] = (labels[row] + rng.integers(1, len(split.class_names))) % len(split.class_names)
        elif kind == "loose":
            boxes[row] = _sample_loose_box(rng, boxes[row], sample)
            error_boxes.append(boxes[row])
        else:  # A copy of the selected label, at a random position of a random image.
            index, box = _sample_spurious_box(rng, boxes[row], samples)
            sample = samples[index]
            flags = np.append(sample.difficult, False), np.append(sample.crowd, False)
            sample = dataclasses.replace(sample, difficult=flags[0], crowd=flags[1])
            boxes, labels, error_boxes = np.vstack([sample.boxes, box]), np.append(sample.labels, labels[row]), [box]
        samples[index] = dataclasses.replace(sample, boxes=boxes, labels=labels)
        errors.append({"image": sample.name, "kind": kind, "boxes": np.array(error_boxes).tolist()})
    for index, rows in deleted_rows.items():
        samples[index] = _select_rows(samples[index], np.delete(np.arange(len(samples[index].labels)), rows).tolist())
    return dataclasses.replace(split, samples=samples), errors


def _select_rows(sample: Sample, rows: list[int]) -> Sample:
    fields = {name: getattr(sample, name)[rows] for name in ("boxes", "labels", "difficult", "crowd")}
    return dataclasses.replace(sample, **fields)


def _get_box_size(box: Box) -> tuple[float, float]:
    left, top, right, bottom = box.tolist()
    return right - left, bottom - top


def _sample_loose_box(rng: np.random.Generator, box: Box, sample: Sample) -> Box:
    """Moves each side by a random fraction of the box's size, more often outward than inward."""
    assert sample.size is not None
    width, height = _get_box_size(box)
    fractions = rng.uniform(-0.3, 0.6, (MAX_ATTEMPTS, 4))
    outward_sizes = np.array([[-width, -height, width, height]])
    max_coordinates = np.array([sample.size * 2])
    candidates: np.ndarray = box[None] + fractions * outward_sizes
    candidates = candidates.clip(0, max_coordinates)
    ious = box_iou(candidates, box[None])
    return np.asarray(candidates[(ious > LOOSE_IOU_RANGE[0]) & (ious < LOOSE_IOU_RANGE[1])][0])


def _sample_spurious_box(rng: np.random.Generator, box: Box, samples: Sequence[Sample]) -> tuple[int, Box]:
    """Returns an image index, and a box of the size of `box` that overlaps no label of that image much."""
    for index in rng.integers(len(samples), size=MAX_ATTEMPTS).tolist():
        image_size = samples[index].size
        assert image_size is not None
        width, height = map(min, _get_box_size(box), image_size, strict=True)
        left, top = rng.uniform(0, image_size[0] - width), rng.uniform(0, image_size[1] - height)
        candidate = np.array([left, top, left + width, top + height])
        if box_iou(samples[index].boxes, candidate[None]).max(initial=0) < MAX_SPURIOUS_IOU:
            return index, candidate
    raise ValueError(f"No image has space for a spurious box of the size of {box}.")


def score_ranking(rows: Sequence[dict[str, Any]], errors: Sequence[PlantedError], label_count: int) -> dict[str, Any]:
    """Returns how many `errors` the first rows locate, and how many of those rows also have the correct kind."""
    rows = rows[: round(REVIEWED_FRACTION * label_count)]
    rows_by_image = collections.defaultdict(list)
    for row in rows:
        rows_by_image[Path(row["image"]).stem].append(row)
    located_counts = dict.fromkeys(KINDS, 0)
    correct_kind_count = 0
    for error in errors:
        kinds = [
            row["kind"]
            for row in rows_by_image[error["image"]]
            if box_iou(np.array([row["box"]]), np.array(error["boxes"])).max() >= MIN_MATCH_IOU
        ]
        located_counts[error["kind"]] += bool(kinds)
        correct_kind_count += error["kind"] in kinds
    return {
        "labels": label_count,
        "rows": len(rows),
        "planted": len(errors),
        "recall": round(sum(located_counts.values()) / len(errors), 3),
        "recall_with_kind": round(correct_kind_count / len(errors), 3),
        "located": located_counts,
    }


def write_corrupted_dataset(source: str, spec: str, seed: int, output_directory: Path) -> None:
    """Writes a corrupted copy of the splits in `spec` as a COCO dataset, with the list of the planted errors."""
    dataset = open_dataset(source)
    parts = [dataset.split(name) for name in spec.split("+")]
    split, errors = corrupt_labels(dataset.split(spec), seed)
    samples_by_name = {sample.name: sample for sample in split.samples}
    (output_directory / "images").mkdir(parents=True)
    for part in parts:
        samples = [samples_by_name[sample.name] for sample in part.samples]
        document = build_coco_ground_truth(dataclasses.replace(part, samples=samples))
        for record, sample in zip(document["images"], samples, strict=True):
            record["file_name"] += Path(str(sample.image)).suffix
            (output_directory / "images" / record["file_name"]).write_bytes(sample.image.read())
        (output_directory / f"{part.name.partition('[')[0]}.json").write_text(json.dumps(document))
    (output_directory / PLANTED_ERRORS_NAME).write_text("".join(json.dumps(error) + "\n" for error in errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("corrupt", "score"))
    parser.add_argument("--data", required=True, help="the original dataset for corrupt, and its output for score")
    parser.add_argument("--split", default="train+val+test", help="the splits to corrupt")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--output", type=Path, default="corrupted", help="a new directory")
    parser.add_argument("--ranking", type=Path, default="report/label_errors.json")
    flags = parser.parse_args()
    if flags.command == "corrupt":
        write_corrupted_dataset(flags.data, flags.split, flags.seed, flags.output)
        return
    errors = [json.loads(line) for line in Path(flags.data, PLANTED_ERRORS_NAME).read_text().splitlines()]
    samples = open_dataset(flags.data).index.split("all").samples
    label_count = sum(int((~sample.difficult).sum()) for sample in samples)
    print(json.dumps(score_ranking(json.loads(flags.ranking.read_text()), errors, label_count)))


if __name__ == "__main__":
    main()
