"""Summarizes the results of `predict`: detection counts for still images, and frame counts for videos."""

import collections
import statistics

from yolo_jax.inference.result import Result
from yolo_jax.runtime.console import format_count

ALL_VIDEOS = "videos"


class _VideoCounts:
    """For each class, the number of frames that have each number of detections of it.

    Detections are not summed over frames, because that would count one object once in each frame.
    """

    def __init__(self) -> None:
        self._frame_count = 0
        self._histograms: dict[str, collections.Counter[int]] = collections.defaultdict(collections.Counter)

    def add_frame(self, class_counts: collections.Counter[str]) -> None:
        self._frame_count += 1
        for name, detection_count in class_counts.items():
            self._histograms[name][detection_count] += 1

    def format_counts(self) -> str:
        parts = []
        for name, histogram in sorted(self._histograms.items(), key=lambda item: -item[1].total()):
            median, maximum = statistics.median_low(histogram.elements()), max(histogram)
            per_frame = f"{median:,} per frame" if len(histogram) == 1 else f"median {median:,}, at most {maximum:,}"
            parts.append(f"{name} in {format_count(histogram.total(), 'frame')} ({per_frame})")
        return f"{format_count(self._frame_count, 'frame')} processed: {', '.join(parts) or 'no detections'}"


class PredictionSummary:
    """Accumulates results. With `lists_videos`, each video has its own line; otherwise all share one."""

    def __init__(self, lists_videos: bool) -> None:
        self._lists_videos = lists_videos
        self._image_count = 0
        self._class_counts = collections.Counter[str]()
        self._counts_by_video: dict[str, _VideoCounts] = collections.defaultdict(_VideoCounts)

    def add_result(self, result: Result) -> None:
        class_counts = count_classes(result)
        if result.frame is None:
            self._image_count += 1
            self._class_counts.update(class_counts)
        else:
            self._counts_by_video[str(result.path) if self._lists_videos else ALL_VIDEOS].add_frame(class_counts)

    def format_lines(self) -> list[str]:
        """Returns the lines of the videos, and then one line for all still images."""
        lines = [f"{video}: {counts.format_counts()}" for video, counts in self._counts_by_video.items()]
        if self._image_count:
            class_counts = self._class_counts
            totals = f"{format_count(class_counts.total(), 'detection')} in {format_count(self._image_count, 'image')}"
            lines.append(f"{totals}: {format_class_counts(class_counts)}" if class_counts else totals)
        return lines


def count_classes(result: Result) -> collections.Counter[str]:
    """Returns the number of detections by class name."""
    return collections.Counter(result.names.tolist())


def format_class_counts(class_counts: collections.Counter[str]) -> str:
    """Returns text such as "3 person, 1 dog"."""
    return ", ".join(f"{count:,} {name}" for name, count in class_counts.most_common())
