from pathlib import Path

import numpy as np

from yolo_jax.inference.result import Result
from yolo_jax.reports.prediction_summary import PredictionSummary


def create_result(path, frame, *names):
    count = len(names)
    arrays = {"boxes": np.zeros((count, 4)), "scores": np.ones(count), "labels": np.zeros(count, int)}
    return Result(Path(path), (8, 8), frame, names=np.array(names, str), **arrays)


def summarize_results(lists_videos):
    summary = PredictionSummary(lists_videos)
    frames = [["king"], ["king", "king", "ace"], [], ["king"]]
    results = [create_result("a.mp4", index, *names) for index, names in enumerate(frames)]
    for result in [*results, create_result("b.mp4", 0), create_result("c.jpg", None, "ace", "ace")]:
        summary.add_result(result)
    return summary.format_lines()


def test_summary_counts_frames_of_videos_and_detections_of_images():
    assert summarize_results(lists_videos=True) == [
        "a.mp4: 4 frames processed: king in 3 frames (median 1, at most 2), ace in 1 frame (1 per frame)",
        "b.mp4: 1 frame processed: no detections",
        "2 detections in 1 image: 2 ace",
    ]


def test_summary_pools_unlisted_videos():
    assert summarize_results(lists_videos=False)[0].startswith("videos: 5 frames processed: king in 3 frames")
