"""The audit (dataset validation): opens every image of a split, and validates and repairs its labels against it.

It runs before training or evaluation starts. Elsewhere, an "audited" split or sample is one that it has returned.
"""

import collections
import dataclasses
import hashlib
import logging
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float

from yolo_jax.data.coordinates import (
    FIRST_TRANSPOSED_ORIENTATION,
    CoordinateFrame,
    CoordinateFrameVotes,
    convert_to_image_coordinates,
    describe_corrections,
    infer_coordinate_frame,
)
from yolo_jax.data.inspection import ImageInfo, inspect_images
from yolo_jax.data.samples import Problem, Sample, Split
from yolo_jax.errors import UserError

logger = logging.getLogger(__name__)

MAX_REPORTED_ERRORS = 10
CLIP_TOLERANCE_PIXELS = 0.01  # Clipping a box by less than this is rounding, and is not reported.


def audit_split(split: Split, other_samples: Iterable[Sample] = ()) -> tuple[Split, list[Problem]]:
    """Opens the images of `split` and converts its boxes to the pixels of the EXIF-corrected images.

    Args:
      split: as a reader returned it.
      other_samples: the rest of the dataset. These are opened only if `split` alone does not show which coordinate
        frame the labeling tool used.

    Returns:
      The audited split, without the samples that have fatal problems, and every problem that was found or repaired.
    """
    inspected, problems = _inspect_samples(split.samples, split.name)
    votes = CoordinateFrameVotes()
    votes.add(inspected)
    if votes.is_inconclusive():
        samples_with_size = [sample for sample in other_samples if sample.size]
        other_inspected, _ = _inspect_samples(samples_with_size, "the other splits")
        votes.add(other_inspected)

    samples = []
    for sample, info, frame in inspected:
        exif_swaps_axes = info.orientation >= FIRST_TRANSPOSED_ORIENTATION
        if frame.resized and sample.size == (info.height, info.width) and not exif_swaps_axes:
            detail = f"{sample.image} was rotated by 90 degrees after {sample.origin} was written. Label it again."
            problems.append(Problem(sample.origin, "image rotated after it was labeled", detail, fatal=True))
            continue
        resolved_frame = votes.resolve_frame(frame)
        boxes = convert_to_image_coordinates(sample, info, resolved_frame)
        repaired_sample, box_repairs = _repair_boxes(sample, boxes, info)
        samples.append(repaired_sample)
        kinds = [info.decode_warning, *describe_corrections(sample, info, frame, resolved_frame), *box_repairs]
        problems += [Problem(sample.origin, kind) for kind in kinds if kind]
    split, duplicate_problems = merge_duplicate_labels(dataclasses.replace(split, samples=samples))
    return split, problems + duplicate_problems


def merge_duplicate_labels(split: Split) -> tuple[Split, list[Problem]]:
    """Returns `split` with identical labels of an image merged into one object, and a problem for each duplicate."""
    samples, problems = [], []
    for sample in split.samples:
        objects = zip(
            map(tuple, sample.boxes.tolist()),
            sample.labels.tolist(),
            sample.difficult.tolist(),
            sample.crowd.tolist(),
            sample.shape_hashes or [0] * len(sample.labels),
            strict=True,
        )
        rows_by_object: dict[tuple[object, ...], int] = {}
        source_rows = [rows_by_object.setdefault(key, len(rows_by_object)) for key in objects]
        duplicate_count = len(source_rows) - len(rows_by_object)
        if duplicate_count:
            _, first_indices = np.unique(source_rows, return_index=True)
            sample = dataclasses.replace(_select_objects(sample, first_indices.tolist()), source_rows=source_rows)
            problems += [Problem(sample.origin, "duplicate label: merged into one object")] * duplicate_count
        samples.append(sample)
    return dataclasses.replace(split, samples=samples), problems


def audit_and_report(split: Split, other_samples: Iterable[Sample] = ()) -> Split:
    """Returns the split from `audit_split`, after passing its problems to `report_problems`."""
    split, problems = audit_split(split, other_samples)
    report_problems(problems)
    return split


def report_problems(problems: Sequence[Problem]) -> None:
    """Logs the number of problems of each kind.

    Raises:
      UserError: if any problem is fatal.
    """
    errors = [problem.detail for problem in problems if problem.fatal]
    if errors:
        lines = errors[:MAX_REPORTED_ERRORS]
        if len(errors) > len(lines):
            lines.append(f"... and {len(errors) - len(lines)} more; `yolo-jax check` lists them all.")
        raise UserError(*lines)
    problems_by_kind = collections.defaultdict(list)
    for problem in problems:
        problems_by_kind[problem.kind].append(problem)
    for kind, occurrences in problems_by_kind.items():
        first = occurrences[0]
        example = f"{first.file} {first.detail}".strip()
        logger.warning(f"note: {len(occurrences):,} x {kind} (first: {example})")


def compute_fingerprint(splits: Iterable[Split]) -> str:
    """Returns a hash of the images and labels of audited `splits` that does not depend on their paths.

    A run stores the fingerprint in config.json and resumes only if it is unchanged. The hashed bytes are therefore a
    stored format: each image's CRC-32, and its labels before duplicates were merged.
    """
    digest = hashlib.sha256()
    for split in splits:
        digest.update(repr((split.class_names, len(split))).encode())
        for sample in split.samples:
            rows = np.column_stack([sample.boxes.round(2), sample.labels, sample.difficult, sample.crowd])
            if sample.source_rows:
                rows = rows[list(sample.source_rows)]
            digest.update(repr((sample.crc32, len(rows))).encode() + rows.astype("<f8").tobytes())
    return digest.hexdigest()[:16]


def _inspect_samples(
    samples: Sequence[Sample], description: str
) -> tuple[list[tuple[Sample, ImageInfo, CoordinateFrame]], list[Problem]]:
    """Returns each readable sample with its image's properties and coordinate frame, and a problem for each other."""
    inspected, problems = [], []
    infos = inspect_images([sample.image for sample in samples], description)
    for sample, info in zip(samples, infos, strict=True):
        if info.error:
            problems.append(Problem(str(sample.image), "unusable image", info.error, fatal=True))
        else:
            inspected.append((sample, info, infer_coordinate_frame(sample, info)))
    return inspected, problems


def _repair_boxes(sample: Sample, boxes: Float[np.ndarray, "objects 4"], info: ImageInfo) -> tuple[Sample, list[str]]:
    """Returns `sample` with its image's properties and with `boxes` ordered and clipped, and a list of the repairs."""
    repairs, kept_boxes, kept_indices = [], [], []
    # Plain Python is faster than NumPy for the few objects of one image.
    for index, (left, top, right, bottom) in enumerate(boxes.tolist()):
        if left > right or top > bottom:
            repairs.append("box with its corners in the wrong order: swapped")
            left, right = sorted((left, right))
            top, bottom = sorted((top, bottom))
        box = max(left, 0), max(top, 0), min(right, info.width), min(bottom, info.height)
        if box[2] <= box[0] or box[3] <= box[1]:
            repairs.append("box with no area inside its image: dropped")
            continue
        if max(-left, -top, right - info.width, bottom - info.height) > CLIP_TOLERANCE_PIXELS:
            repairs.append("box reaching outside its image: clipped")
        kept_boxes.append(box)
        kept_indices.append(index)

    if len(kept_indices) < len(boxes):
        sample = _select_objects(sample, kept_indices)
    repaired_sample = dataclasses.replace(
        sample,
        size=(info.width, info.height),
        boxes=np.array(kept_boxes, np.float64).reshape(-1, 4),
        relative=False,
        checksum=info.checksum,
        thumbnail=bytes.fromhex(info.thumbnail),
    )
    return repaired_sample, repairs


def _select_objects(sample: Sample, indices: Sequence[int]) -> Sample:
    rows = np.array(indices, int)
    return dataclasses.replace(
        sample,
        boxes=sample.boxes[rows],
        labels=sample.labels[rows],
        difficult=sample.difficult[rows],
        crowd=sample.crowd[rows],
        shape_hashes=sample.shape_hashes and [sample.shape_hashes[index] for index in indices],
    )
