"""Computes COCO's AP with pycocotools."""

import collections
import contextlib
import io
import math
from typing import Any

import numpy as np
from jaxtyping import Float
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from yolo_jax.data.samples import Split
from yolo_jax.evaluation.coco import build_coco_ground_truth, create_coco_record
from yolo_jax.evaluation.matching import DetectionTable, group_indices

COCO_MAX_DETECTIONS = 100
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)

type Records = list[dict[str, Any]]


def compute_coco_ap(detections: DetectionTable, split: Split) -> dict[str, float] | None:
    """Returns COCO's AP over IoU 0.5 to 0.95, at 0.5 and at 0.75, and the detection cap; or None without objects.

    Each class is evaluated separately, on only the images that have its objects or detections. Otherwise pycocotools
    would allocate an entry for every class of every image.
    """
    annotations_by_label = collections.defaultdict(list)
    for annotation in build_coco_ground_truth(split)["annotations"]:
        annotations_by_label[annotation["category_id"] - 1].append(annotation)
    rows_by_label = group_indices(detections.labels, len(split.class_names))
    max_detections = choose_max_detections(split)
    class_aps = [
        _compute_class_ap(annotations, detections.take(rows_by_label[label]), max_detections)
        for label, annotations in annotations_by_label.items()
        if not all(annotation["iscrowd"] for annotation in annotations)
    ]
    if not class_aps:
        return None
    ap_by_iou = np.mean(class_aps, axis=0)
    return {
        "ap": float(ap_by_iou.mean()),
        "ap50": float(ap_by_iou[0]),
        "ap75": float(ap_by_iou[5]),
        "max_detections": max_detections,
    }


def choose_max_detections(split: Split) -> int:
    """Returns the cap on detections per image and class: COCO's own, unless an image has more objects than that."""
    max_object_count = max((len(sample.labels) for sample in split.samples), default=0)
    if max_object_count <= COCO_MAX_DETECTIONS:
        return COCO_MAX_DETECTIONS
    # The factor of 2 leaves capacity for false positives that outscore true ones.
    return math.ceil(2 * max_object_count / COCO_MAX_DETECTIONS) * COCO_MAX_DETECTIONS


def _compute_class_ap(annotations: Records, detections: DetectionTable, max_detections: int) -> Float[np.ndarray, "10"]:
    """Returns one class's AP at each of `IOU_THRESHOLDS`."""
    if not len(detections.scores):
        return np.zeros(len(IOU_THRESHOLDS))
    category_id = annotations[0]["category_id"]
    results = [
        create_coco_record(image_index + 1, category_id, box, score=score)
        for image_index, _, score, box in zip(*(column.tolist() for column in detections), strict=True)
    ]
    if max_detections > COCO_MAX_DETECTIONS:
        annotations, results = _split_images_into_clusters(annotations, results, max_detections)
    image_ids = {record["image_id"] for record in annotations + results}
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
        ground_truth = COCO()
        ground_truth.dataset = {
            "info": {},
            "annotations": annotations,
            "images": [{"id": image_id} for image_id in image_ids],
            "categories": [{"id": category_id}],
        }
        ground_truth.createIndex()
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        evaluator.params.areaRng = evaluator.params.areaRng[:1]  # The first range has objects of every size.
        evaluator.params.maxDets = [max_detections]
        evaluator.evaluate()
        evaluator.accumulate()
    return np.asarray(evaluator.eval["precision"].mean((1, 2, 3, 4)))


def _split_images_into_clusters(annotations: Records, results: Records, max_detections: int) -> tuple[Records, Records]:
    """Applies the detection cap, and gives each cluster of overlapping objects and detections its own image id.

    pycocotools compares every detection of an image with every object in a Python loop, which is too slow for dense
    images. Boxes in different clusters cannot match, so the AP is the same, apart from the order of tied scores.
    """
    from scipy.sparse import coo_array, csgraph  # Slow to import, and only dense datasets need it.

    annotations_by_image, results_by_image = collections.defaultdict(list), collections.defaultdict(list)
    for annotation in annotations:
        annotations_by_image[annotation["image_id"]].append(annotation)
    for result in sorted(results, key=lambda result: -result["score"]):
        results_by_image[result["image_id"]].append(result)

    new_annotations, new_results, first_cluster_id = [], [], 1
    for image_id in sorted(annotations_by_image.keys() | results_by_image.keys()):
        image_annotations = annotations_by_image[image_id]
        image_results = results_by_image[image_id][:max_detections]
        object_count, box_count = len(image_annotations), len(image_annotations) + len(image_results)
        ious = mask.iou(
            [result["bbox"] for result in image_results],
            [annotation["bbox"] for annotation in image_annotations],
            [annotation["iscrowd"] for annotation in image_annotations],
        )
        can_match = np.reshape(ious, (len(image_results), object_count)) >= IOU_THRESHOLDS[0]
        # The graph's nodes are the objects, then the detections.
        result_indices, object_indices = np.nonzero(can_match)
        edges = object_indices, result_indices + object_count
        graph = coo_array((np.ones(len(object_indices)), edges), shape=(box_count, box_count))
        cluster_count, clusters = csgraph.connected_components(graph, directed=False)
        clusters[object_count:][~can_match.any(1)] = cluster_count  # One more cluster holds all unmatched detections.

        cluster_ids = (clusters + first_cluster_id).tolist()
        records = [
            record | {"image_id": cluster_id}
            for record, cluster_id in zip(image_annotations + image_results, cluster_ids, strict=True)
        ]
        new_annotations += records[:object_count]
        new_results += records[object_count:]
        first_cluster_id += cluster_count + 1
    return new_annotations, new_results
