"""Converts detections and labels to COCO's JSON formats."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from yolo_jax.data.samples import Split
from yolo_jax.errors import UserError
from yolo_jax.evaluation.matching import DetectionTable
from yolo_jax.ops.class_names import lookup_by_class_name

logger = logging.getLogger(__name__)

GROUND_TRUTH_INFO = {"description": "Written by yolo_jax"}
GROUND_TRUTH_PATTERN = rb'\{"info": \{"description": "Written by yolo_jax"\}'  # For the overwrite guard.


def xyxy_to_xywh(box: Sequence[float]) -> list[float]:
    """Converts a box to COCO's format: left, top, width, height."""
    left, top, right, bottom = box
    return [left, top, right - left, bottom - top]


def create_coco_record(image_id: Any, category_id: Any, box: Sequence[float], **fields: Any) -> dict[str, Any]:
    """Returns a COCO annotation or result for the xyxy `box`, with the additional `fields`."""
    return {"image_id": image_id, "category_id": category_id, "bbox": xyxy_to_xywh(box), **fields}


def get_category_ids(class_names: Sequence[str], ids_by_name: Mapping[str, Any]) -> list[Any]:
    """Returns the COCO category id of each class, or None, with a warning, if `ids_by_name` has none."""
    category_ids = lookup_by_class_name(class_names, ids_by_name)
    missing_names = [name for name, category_id in zip(class_names, category_ids, strict=True) if category_id is None]
    if missing_names:
        logger.warning(f"note: the COCO labels have no id for {', '.join(missing_names)}: omitted from COCO results")
    return category_ids


def has_coco_ids(split: Split) -> bool:
    """Returns whether every sample of `split` comes from a COCO file."""
    return all(sample.coco_id is not None and sample.coco_category_ids is not None for sample in split.samples)


def validate_unique_image_ids(split: Split) -> None:
    """Raises `UserError` if `split` joins COCO files that use the same id for different images."""
    if not has_coco_ids(split):
        return
    samples_by_id = {sample.coco_id: sample for sample in split.samples}
    for sample in split.samples:
        other = samples_by_id[sample.coco_id]
        if other is not sample:
            raise UserError(
                f"{sample.origin} and {other.origin} both use the image id {sample.coco_id!r}, so one file of COCO "
                f"results for {split.name} would be ambiguous. Pass --coco for one split or label file at a time."
            )


def build_coco_results(detections: DetectionTable, split: Split) -> list[dict[str, Any]]:
    """Returns `detections` as COCO results.

    If `has_coco_ids(split)`, each result has the image and category ids of its image's own COCO file. Otherwise it has
    the ids of `build_coco_ground_truth(split)`.
    """
    image_ids: Sequence[Any]
    category_ids_by_image: list[Sequence[Any]] = []
    if has_coco_ids(split):
        image_ids = [sample.coco_id for sample in split.samples]
        category_ids_by_file: dict[int, list[Any]] = {}  # The samples of one file share one mapping object.
        for sample in split.samples:
            file_key = id(sample.coco_category_ids)
            if file_key not in category_ids_by_file:
                category_ids_by_file[file_key] = get_category_ids(split.class_names, sample.coco_category_ids or {})
            category_ids_by_image.append(category_ids_by_file[file_key])
    else:
        image_ids = range(1, len(split) + 1)
        category_ids_by_image = [range(1, len(split.class_names) + 1)] * len(split)

    results = []
    for image_index, label, score, box in zip(*(column.tolist() for column in detections), strict=True):
        category_id = category_ids_by_image[image_index][label]
        if category_id is not None:
            results.append(create_coco_record(image_ids[image_index], category_id, box, score=score))
    return results


def build_coco_ground_truth(split: Split) -> dict[str, Any]:
    """Returns `split` as a COCO document with ids from 1. Difficult objects become crowds, which COCO ignores."""
    annotations: list[dict[str, Any]] = []
    for image_id, sample in enumerate(split.samples, 1):
        for box, label, difficult in zip(sample.boxes.tolist(), sample.labels.tolist(), sample.difficult, strict=True):
            annotation = create_coco_record(image_id, label + 1, box, iscrowd=int(difficult), id=len(annotations) + 1)
            _, _, width, height = annotation["bbox"]
            annotations.append(annotation | {"area": width * height})
    return {
        "info": GROUND_TRUTH_INFO,
        "images": [{"id": image_id, "file_name": sample.name} for image_id, sample in enumerate(split.samples, 1)],
        "categories": [{"id": category_id, "name": name} for category_id, name in enumerate(split.class_names, 1)],
        "annotations": annotations,
    }
