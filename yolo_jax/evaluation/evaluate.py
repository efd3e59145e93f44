"""Evaluates a detector on a dataset."""

import dataclasses
import logging
import os
from collections.abc import Mapping

from jax.typing import DTypeLike

from yolo_jax.data.dataset import Dataset, MembershipLike, open_dataset, to_split_membership
from yolo_jax.data.holdout import exclude_training_images
from yolo_jax.data.samples import Split
from yolo_jax.detector import Detector, prepare
from yolo_jax.evaluation.average_precision import choose_default_metric
from yolo_jax.evaluation.class_mapping import align_classes
from yolo_jax.evaluation.flipped_detection import redetect_training_images
from yolo_jax.evaluation.matching import MIN_IOU
from yolo_jax.evaluation.report import Report, evaluate_detections, validate_metric_options
from yolo_jax.evaluation.split_detection import EVAL_THRESHOLDS, detect_split
from yolo_jax.inference.tiles import AUTO, validate_tiles

logger = logging.getLogger(__name__)


def evaluate(
    detector: Detector,
    data: str | os.PathLike[str] | Dataset | Split,
    split: str | None = None,
    metric: str | None = None,
    dtype: DTypeLike | None = None,
    earlier: MembershipLike | None = None,
    iou: float = MIN_IOU,
    tiles: int | str = AUTO,
    class_map: Mapping[str, str] | None = None,
    across_classes: bool = False,
    review_labels: bool = False,
) -> Report:
    """Computes a detector's mAP by the rules of PASCAL VOC.

    Args:
      detector: from `load`, `train` or `prepare`. Its classes are matched to the dataset's by name.
      data: a source for `open_dataset`, a `Dataset`, or one of its splits.
      split: such as "test", "val+test" or "test[:10%]". The default is the split that the detector's run was
        evaluated on, if `data` has those images; otherwise test, else val, else all images. The default, val and test
        exclude the detector's training images.
      metric: "voc07" (11-point AP) or "area". The default is "voc07" on VOC 2007 and "area" on all other data.
      dtype: the precision to `prepare` the detector for.
      earlier: replaces `detector.split_membership`. See `Dataset.split`.
      iou: the minimum IoU of a true positive.
      tiles: as for `detect`.
      class_map: maps class names of the dataset to the detector's, as in {"motorcycle": "motorbike"}.
      across_classes: selects class-agnostic NMS. By default NMS is per class, whatever the detector stores, so that
        the mAP of any two detectors is comparable.
      review_labels: also runs on flipped copies of any training images in the split, without which the report's
        `label_errors` omits the errors that the detector has memorized. It does not affect the metrics.

    Returns:
      A report with `map` (0 to 1), `ap` by class name, `images`, `metric` and `false_positives`.

    Raises:
      UserError: if an argument or the dataset is invalid, if the dataset and the detector have no class in common, or
        if the detector was trained on every image of a split that must be held out.
    """
    validate_tiles(tiles)
    validate_metric_options(metric, iou)
    membership = to_split_membership(earlier) or detector.split_membership
    if isinstance(data, Split):
        eval_split = exclude_training_images(data, membership)
    else:
        dataset = data if isinstance(data, Dataset) else open_dataset(data)
        eval_split = dataset.load_eval_split(split, membership)
    if membership:
        train_count = sum(membership.is_train(sample.checksum) for sample in eval_split.samples)
        if train_count:
            logger.info(f"note: {train_count:,} of the {len(eval_split):,} images of {eval_split.name} were trained on")

    metric = metric or choose_default_metric(eval_split)  # Before the classes are renamed to the detector's.
    eval_split = align_classes(eval_split, detector.class_names, class_map)
    detector = prepare(detector, dtype or detector.dtype)
    logger.info(
        f"scoring {len(eval_split):,} images in {detector.dtype}: scores above {EVAL_THRESHOLDS.score_threshold}, "
        f"NMS {'across classes ' if across_classes else ''}at IoU {EVAL_THRESHOLDS.iou_threshold}"
    )
    detections = detect_split(detector, eval_split, tiles, across_classes)
    report = evaluate_detections(detections, eval_split, metric, iou, detector.score_threshold)
    review_detections = None
    if review_labels and membership:
        review_detections = redetect_training_images(detector, detections, eval_split, membership, tiles)
    return dataclasses.replace(report, across_classes=across_classes, review_detections=review_detections)
