"""Runs a detector on every image of a split. Each process takes a shard, and all receive every detection."""

from collections.abc import Callable
from typing import Any

import numpy as np

from yolo_jax.data.samples import Split
from yolo_jax.detector import Detector, NmsOptions, forward
from yolo_jax.evaluation.matching import DetectionTable
from yolo_jax.inference.batching import choose_batch_size
from yolo_jax.inference.pipeline import TiledInput, detect_tiled_inputs, load_tiled_input
from yolo_jax.inference.tiles import AUTO
from yolo_jax.ops.grid import Grid
from yolo_jax.runtime import distributed
from yolo_jax.runtime.console import show_progress
from yolo_jax.runtime.threads import prefetch_map

EVAL_THRESHOLDS = NmsOptions(score_threshold=0.001, iou_threshold=0.5, max_detections=None)


def detect_split(
    detector: Detector, split: Split, tiles: int | str = AUTO, across_classes: bool = False
) -> DetectionTable:
    """Returns the detections of `detector` on an audited `split`, at `EVAL_THRESHOLDS`."""

    def load_input(index: int) -> TiledInput:
        return load_tiled_input(split.samples[index].image, detector, tiles)

    return detect_inputs(forward, detector, load_input, split, detector.grid, across_classes=across_classes)


def detect_inputs(
    apply_fn: Callable[..., Any],
    weights: Any,
    load_input: Callable[[int], TiledInput],
    split: Split,
    grid: Grid,
    *static_args: Any,
    across_classes: bool = False,
) -> DetectionTable:
    """Like `detect_split`, for any network inputs, such as cached features.

    `load_input` returns the input for a sample's index. The other arguments are as for `detect_tiled_inputs`.
    """
    local_indices = distributed.get_local_shard(range(len(split)))
    batch_size = choose_batch_size(len(local_indices))
    inputs = zip(local_indices, prefetch_map(load_input, local_indices, buffer_size=2 * batch_size), strict=True)
    nms_options = EVAL_THRESHOLDS._replace(across_classes=across_classes)
    results = detect_tiled_inputs(apply_fn, weights, inputs, batch_size, grid, nms_options, *static_args)
    # The empty table sets the dtypes on a process whose shard is empty.
    tables = [DetectionTable(np.zeros(0, int), np.zeros(0, np.int32), np.zeros(0), np.zeros((0, 4)))]
    for index, detections in show_progress(results, split.name, len(local_indices)):
        image_indices = np.full(len(detections.scores), index)
        labels, scores, boxes = map(np.asarray, (detections.labels, detections.scores, detections.boxes))
        tables.append(DetectionTable(image_indices, labels, scores, boxes))
    columns = [np.concatenate(column) for column in zip(*tables, strict=True)]
    return DetectionTable(*map(distributed.all_gather_rows, columns))
