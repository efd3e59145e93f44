"""Presents an evaluation as a text table, and as a directory of charts and annotated images."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Integer
from PIL import Image

from yolo_jax.data.images import decode_image
from yolo_jax.data.labels import MissingImage
from yolo_jax.data.samples import Sample
from yolo_jax.evaluation.coco_ap import compute_coco_ap
from yolo_jax.evaluation.error_analysis import count_errors_per_image
from yolo_jax.evaluation.matching import DetectionTable, Matches
from yolo_jax.evaluation.report import Report
from yolo_jax.ops.boxes import box_iou
from yolo_jax.reports import drawing
from yolo_jax.reports.fonts import get_display_name
from yolo_jax.reports.image_files import save_image
from yolo_jax.reports.label_error_report import draw_label_errors, format_label_errors
from yolo_jax.reports.output_signatures import EVALUATION_REPORT_PATTERN, LABEL_ERRORS_PATTERN
from yolo_jax.runtime.console import escape_control_characters, format_count
from yolo_jax.runtime.overwrite_guard import Signature
from yolo_jax.runtime.storage import write_text

logger = logging.getLogger(__name__)

METRIC_DESCRIPTIONS = {"voc07": "11-point", "area": "area under the curve"}
SHEET_IMAGE_COUNT = 12
REPORT_NAME = "report.json"
LABEL_ERRORS_NAME = "label_errors.json"
IMAGE_NAMES = ("precision_recall.png", "confusion.png", "errors.png", "detections.jpg", "worst.jpg", "label_errors.jpg")


def log_ap_table(report: Report, coco_ap: Mapping[str, float] | None = None) -> None:
    """Logs `format_ap_table`, one record per line."""
    for line in format_ap_table(report, coco_ap).split("\n"):
        logger.info(line)


def log_report_location(report: Report, directory_name: str) -> None:
    """Logs what `write_report` has written to the directory."""
    logger.info("Charts and annotated images are in %s", directory_name)
    if report.label_errors:
        logger.info("Suspected label errors are ranked in %s/%s", directory_name, LABEL_ERRORS_NAME)


def format_ap_table(report: Report, coco_ap: Mapping[str, float] | None = None) -> str:
    """Returns the AP of each class under both metrics and a summary, or the false positives if there are no objects."""
    split = report.matches.split
    if not report.curves:
        summary = f"The {len(split):,} images of {split.name} have no objects, so mAP is undefined"
        return "\n".join(map(escape_control_characters, [summary, _format_false_positives(report)]))

    voc07_report, area_report = report.with_metric("voc07"), report.with_metric("area")
    voc07_aps, area_aps = voc07_report.ap, area_report.ap
    rows = [("class", "objects", "11-point", "area")]
    for name in split.class_names:
        if name in report.curves:
            object_count = report.curves[name].object_count
            rows.append((name, f"{object_count:,}", f"{100 * voc07_aps[name]:.2f}", f"{100 * area_aps[name]:.2f}"))
        else:
            rows.append((name, "0", "-", "-"))
    total_count = sum(curve.object_count for curve in report.curves.values())
    rows.append(("mean", f"{total_count:,}", f"{100 * voc07_report.map:.2f}", f"{100 * area_report.map:.2f}"))
    width = max(len(name) for name, *_ in rows)
    lines = [f"{name:<{width}}  {objects:>7}  {voc07:>8}  {area:>6}" for name, objects, voc07, area in rows]

    metric = f"{METRIC_DESCRIPTIONS[report.metric]}, IoU {report.matches.min_iou:g}"
    lines.append(f"mAP {100 * report.map:.2f} ({metric}) on {len(split):,} images of {split.name}")
    if coco_ap:
        lines.append(
            f"COCO AP {100 * coco_ap['ap']:.2f}, AP50 {100 * coco_ap['ap50']:.2f}, AP75 {100 * coco_ap['ap75']:.2f} "
            f"(at most {coco_ap['max_detections']:,} detections per image and class)"
        )
    best = report.threshold
    if best.recall:
        nms_scope = "across classes" if best.across_classes else "per class"
        lines.append(
            f"best F1 above score {best.score:.2f}, with NMS {nms_scope} at IoU {best.iou}: "
            f"precision {best.precision:.1%}, recall {best.recall:.1%}"
        )
        lines.append(_format_error_analysis(report))
    return "\n".join(map(escape_control_characters, lines))


def list_report_outputs(directory: Path) -> list[tuple[Path, Signature]]:
    """Returns each file that `write_report` may write, with its signature for `validate_outputs`."""
    report_path = directory / REPORT_NAME
    # The images belong to an earlier report if its JSON file is beside them.
    image_outputs = [(directory / name, lambda _: report_path.exists()) for name in IMAGE_NAMES]
    return [
        (report_path, EVALUATION_REPORT_PATTERN),
        (directory / LABEL_ERRORS_NAME, LABEL_ERRORS_PATTERN),
        *image_outputs,
    ]


def write_report(report: Report, directory: Path) -> dict[str, Any]:
    """Writes report.json, label_errors.json, the charts and, if the images are available, the contact sheets.

    Returns:
      The content of report.json.
    """
    from yolo_jax.reports import charts  # Matplotlib takes half a second to import.

    matches = report.matches
    document = report.to_dict() | {"coco": compute_coco_ap(matches.detections, matches.split)}
    write_text(directory / REPORT_NAME, json.dumps(document, indent=2) + "\n")
    write_text(directory / LABEL_ERRORS_NAME, format_label_errors(report.label_errors, matches.split))
    for name in IMAGE_NAMES:  # This report may have fewer files than the previous one.
        (directory / name).unlink(missing_ok=True)

    score_threshold = _get_display_threshold(report)
    charts.plot_confusion_matrix(report, score_threshold, directory / "confusion.png")
    if report.curves:
        charts.plot_precision_recall(report, directory / "precision_recall.png")
        charts.plot_error_analysis(report, directory / "errors.png")
    if not any(isinstance(sample.image, MissingImage) for sample in matches.split.samples):
        first_samples = matches.split.samples[:SHEET_IMAGE_COUNT]
        thumbnails = [(sample.name, draw_detections(report, index)) for index, sample in enumerate(first_samples)]
        save_image(drawing.make_contact_sheet(thumbnails), directory / "detections.jpg")
        save_image(_draw_worst_images(matches, score_threshold), directory / "worst.jpg")
        if report.label_errors:
            save_image(draw_label_errors(report.label_errors, matches.split), directory / "label_errors.jpg")
    return document


def draw_detections(report: Report, image_index: int) -> Image.Image:
    """Returns a thumbnail of one evaluated image with its detections above the best-F1 score threshold."""
    matches = report.matches
    detections = matches.detections.take(_select_rows(matches, image_index, _get_display_threshold(report)))
    annotations = drawing.create_annotations(detections, matches.split.class_names)
    return _draw_thumbnail(matches.split.samples[image_index], annotations)


def _format_error_analysis(report: Report) -> str:
    paper_errors = report.paper_errors
    parts = [
        f"{name} {fraction:.1%}" + (f" ({paper_errors[name]:.1%})" if paper_errors else "")
        for name, fraction in report.errors.items()
    ]
    heading = "top detections (the paper's on VOC)" if paper_errors else "top detections"
    return f"{heading}: {', '.join(parts)}"


def _format_false_positives(report: Report) -> str:
    false_positives = report.false_positives
    line = (
        f"{format_count(false_positives['count'], 'false positive')} above score {report.score_threshold:.3g}, "
        f"in {false_positives['images']:,} of {report.images:,} images"
    )
    class_counts = ", ".join(f"{name} {count:,}" for name, count in false_positives["by_class"].items())
    return f"{line}: {class_counts}" if class_counts else line


def _get_display_threshold(report: Report) -> float:
    """Returns the score above which detections are drawn: the one with the best F1, if that is defined."""
    return report.threshold.score if report.curves else report.score_threshold


def _draw_worst_images(matches: Matches, score_threshold: float) -> Image.Image:
    error_counts = count_errors_per_image(matches, score_threshold)
    thumbnails = []
    for index in np.argsort(-error_counts, kind="stable")[:SHEET_IMAGE_COUNT].tolist():
        sample = matches.split.samples[index]
        rows = _select_rows(matches, index, score_threshold)
        false_positives = matches.detections.take(rows[matches.is_false_positive[rows]])
        true_positives = matches.detections.take(rows[matches.is_true_positive[rows]])
        annotations = [
            annotation._replace(color=drawing.FALSE_POSITIVE_COLOR)
            for annotation in drawing.create_annotations(false_positives, matches.split.class_names)
        ]
        annotations += [drawing.BoxAnnotation(box, "", drawing.TRUE_POSITIVE_COLOR) for box in true_positives.boxes]
        annotations += _annotate_objects(sample, true_positives, matches.split.class_names)
        caption = f"{sample.name[-16:]}: {error_counts[index]} errors (red: FP, white: truth)"
        thumbnails.append((caption, _draw_thumbnail(sample, annotations)))
    return drawing.make_contact_sheet(thumbnails)


def _annotate_objects(
    sample: Sample, true_positives: DetectionTable, class_names: Sequence[str]
) -> list[drawing.BoxAnnotation]:
    """Returns the non-difficult objects of `sample`. The missed ones have their class name."""
    is_same_class = true_positives.labels[:, None] == sample.labels[None]
    ious = box_iou(true_positives.boxes[:, None], sample.boxes[None]) * is_same_class
    detected_rows = {int(row.argmax()) for row in ious}
    annotations = []
    for row in np.flatnonzero(~sample.difficult).tolist():
        text = "" if row in detected_rows else get_display_name(class_names, int(sample.labels[row]))
        box = sample.boxes[row]
        annotations.append(drawing.BoxAnnotation(box, text, drawing.GROUND_TRUTH_COLOR, is_text_below=True))
    return annotations


def _select_rows(matches: Matches, image_index: int, score_threshold: float) -> Integer[np.ndarray, " rows"]:
    detections = matches.detections
    return np.flatnonzero((detections.images == image_index) & (detections.scores >= score_threshold))


def _draw_thumbnail(sample: Sample, annotations: list[drawing.BoxAnnotation]) -> Image.Image:
    image = decode_image(sample.image, drawing.THUMBNAIL_SIZE)
    return drawing.make_thumbnail(image.pixels, annotations, image.size)
