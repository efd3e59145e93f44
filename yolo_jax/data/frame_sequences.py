"""Finds images that are numbered frames of a video. Neighboring frames in different splits would leak labels."""

import collections
import os
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Integer

from yolo_jax.data.duplicates import compute_contrast, get_original_name, stack_thumbnails
from yolo_jax.data.samples import Sample

SEQUENCE_COUNT = 15  # A dataset that is a single video is divided into about this many sequences.
# The median RMS change between consecutive video frames is below one of these.
MAX_FRAME_CHANGE = 4.0  # In 8-bit levels.
MAX_RELATIVE_FRAME_CHANGE = 0.5  # As a fraction of the contrast.
# Label Studio puts 8 hex digits before a file's name.
NUMBERED_NAME = re.compile(r"(?:[0-9a-f]{8}-)?(?P<prefix>.*?)(?P<number>\d{1,18})(?P<suffix>\D*)", re.DOTALL)


def find_frame_sequences(samples: Sequence[Sample]) -> Integer[np.ndarray, " samples"]:
    """Returns, for each audited sample, the index of its sequence's first frame, or its own if it is not a frame."""
    series = collections.defaultdict(list)
    for index, sample in enumerate(samples):
        match = NUMBERED_NAME.fullmatch(get_original_name(sample))
        if match:
            directory = os.path.dirname(str(sample.image))
            series[directory, match["prefix"], match["suffix"]].append((int(match["number"]), index))

    sequences = np.arange(len(samples))
    sequence_length = max(2, len(samples) // SEQUENCE_COUNT)
    for frames in series.values():
        frames.sort()
        # Augmented copies share a frame number. Only the first copy is compared with the neighboring frames.
        first_index_by_number = dict(reversed(frames))
        if len(frames) > 2 and _is_video([samples[index] for index in first_index_by_number.values()]):
            indices = np.array([index for _, index in frames])
            sequences[indices] = indices[np.arange(len(indices)) // sequence_length * sequence_length]
    return sequences


def _is_video(frames: Sequence[Sample]) -> bool:
    if len(frames) < 2:
        return False
    thumbnails = stack_thumbnails(frames)
    changes = np.sqrt((np.diff(thumbnails, axis=0) ** 2).mean((1, 2)))
    max_change = max(MAX_FRAME_CHANGE, MAX_RELATIVE_FRAME_CHANGE * np.median(compute_contrast(thumbnails)))
    return bool(np.median(changes) < max_change)
