"""Charts of a training run and of an evaluation."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.text import Text

from yolo_jax.evaluation.error_analysis import ERROR_CATEGORIES, compute_confusion_matrix
from yolo_jax.evaluation.report import Report
from yolo_jax.reports.fonts import find_font_file, get_display_name
from yolo_jax.runtime.storage import atomic_write

MAX_PLOTTED_CLASSES = 20
MAX_LABEL_LENGTH = 30
ERROR_COLORS = ("#4c9f70", "#4f81bd", "#f2c14e", "#9b6bb3", "#d1495b")
LOSS_TERMS = ("centre", "size", "object", "no_object", "classes")  # Keys of log.jsonl.
STYLE: Any = {
    "text.parse_math": False,  # A class name may contain dollar signs.
    "font.family": "DejaVu Sans",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def plot_training_curves(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Plots the loss and the mAP in the `rows` of log.jsonl against the step, and saves a PNG to `path`."""

    def get_series(key: str, scale: float = 1) -> tuple[list[int], list[float]]:
        rows_with_key = [row for row in rows if key in row]
        return [row["step"] for row in rows_with_key], [scale * row[key] for row in rows_with_key]

    with _open_figure(path, width=11, height=4) as figure:
        loss_axes, map_axes = figure.subplots(1, 2)
        loss_axes.plot(*get_series("loss"), label="loss", color="black")
        for term in LOSS_TERMS:
            loss_axes.plot(*get_series(term), label=term, linewidth=1)
        loss_axes.set(xlabel="step", yscale="log", title="Loss and its unweighted terms")
        loss_axes.yaxis.set_major_formatter(_format_log_tick)
        loss_axes.yaxis.set_minor_formatter(_format_log_tick)
        figure.legend(loc="outside lower center", frameon=False, ncols=6)
        map_axes.plot(*get_series("map", scale=100), marker="o")
        map_axes.set(xlabel="step", ylim=(0, 100), xlim=(0, None), title="mAP")
        map_axes.grid(alpha=0.3)


def plot_precision_recall(report: Report, path: Path) -> None:
    """Plots the precision-recall curves of the classes with the most objects, and saves a PNG to `path`."""
    ap, class_names = report.ap, report.matches.split.class_names
    most_frequent = sorted(report.curves, key=lambda name: -report.curves[name].object_count)[:MAX_PLOTTED_CLASSES]
    with _open_figure(path, width=9, height=5.5) as figure:
        axes = figure.subplots()
        for index, name in enumerate(sorted(most_frequent, key=class_names.index)):
            curve = report.curves[name]
            class_label = _format_class_label(class_names, class_names.index(name))
            legend_label = f"{class_label}  {100 * ap[name]:.1f} (n={curve.object_count})"
            line_style = "-" if index < 10 else "--"  # The color cycle has 10 colors.
            axes.plot(curve.recall, curve.precision, line_style, label=legend_label)
        title = f"Precision and recall at IoU {report.matches.min_iou:g}"
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02), title=title)
        legend = figure.legend(loc="outside right upper", frameon=False, fontsize=9, title="class, AP")
        _set_fallback_fonts(legend.get_texts())


def plot_confusion_matrix(report: Report, score_threshold: float, path: Path) -> None:
    """Plots the confusion matrix of the most frequent classes at `score_threshold`, and saves a PNG to `path`."""
    class_names = report.matches.split.class_names
    matrix = compute_confusion_matrix(report.matches, score_threshold)
    class_totals = (matrix.sum(0) + matrix.sum(1))[:-1]
    labels = sorted(np.argsort(-class_totals, kind="stable")[:MAX_PLOTTED_CLASSES].tolist())
    tick_labels = [_format_class_label(class_names, label) for label in labels]
    indices = [*labels, len(class_names)]  # The last is the background.
    matrix = matrix[np.ix_(indices, indices)]
    row_fractions = matrix / np.maximum(1, matrix.sum(1, keepdims=True))
    size = 4 + 0.3 * len(indices)
    with _open_figure(path, width=size, height=size) as figure:
        axes = figure.subplots()
        axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(matrix).tolist():
            color = "white" if row_fractions[row, column] > 0.6 else "black"
            axes.text(column, row, str(matrix[row, column]), ha="center", va="center", color=color, fontsize=8)
        axes.set_xticks(range(len(indices)), [*tick_labels, "(missed)"], rotation=60, ha="right")
        axes.set_yticks(range(len(indices)), [*tick_labels, "(no object)"])
        axes.set(xlabel="detected as", ylabel="true class", title=f"Confusion matrix at score {score_threshold:.2f}")
        _set_fallback_fonts([*axes.get_xticklabels(), *axes.get_yticklabels()])


def plot_error_analysis(report: Report, path: Path) -> None:
    """Plots `report.errors`, on VOC beside the paper's, and saves a PNG to `path`."""
    bars = {"the paper's YOLO,\nVOC 2007 test": report.paper_errors} if report.paper_errors else {}
    bars["this detector"] = report.errors
    with _open_figure(path, width=10, height=1.2 + 0.8 * len(bars)) as figure:
        axes = figure.subplots()
        offsets = np.zeros(len(bars))
        for category, color in zip(ERROR_CATEGORIES, ERROR_COLORS, strict=True):
            percentages = np.array([100 * fractions[category] for fractions in bars.values()])
            segments = axes.barh(list(bars), percentages, left=offsets, color=color, label=category)
            segment_labels = [f"{percentage:.1f}" if percentage >= 2.5 else "" for percentage in percentages]
            axes.bar_label(segments, segment_labels, label_type="center", fontsize=8)
            offsets += percentages
        axes.set(xlim=(0, 100), xlabel="% of each class's top N detections, where N is its number of objects")
        figure.legend(loc="outside upper center", ncols=5, frameon=False)


@contextlib.contextmanager
def _open_figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yields a figure of the given size in inches, and saves it to `path` on exit."""
    with matplotlib.rc_context(STYLE):
        figure = Figure((width, height), dpi=110, layout="constrained")
        yield figure
        with atomic_write(path) as temporary_path:
            figure.savefig(temporary_path, format="png")


def _set_fallback_fonts(texts: Iterable[Text]) -> None:
    """Gives each non-ASCII text a font that has its glyphs, without changing Matplotlib's global font list."""
    for text in texts:
        if not text.get_text().isascii():
            text.get_fontproperties().set_file(find_font_file(text.get_text()))


def _format_class_label(class_names: Sequence[str], label: int) -> str:
    # Matplotlib omits a legend entry that starts with an underscore. The space prevents that.
    return " " + get_display_name(class_names, label)[:MAX_LABEL_LENGTH]


def _format_log_tick(value: float, _position: int) -> str:
    """Labels only the ticks at 1 and 3 times a power of 10."""
    return f"{value:g}" if f"{value:e}"[0] in "13" else ""
