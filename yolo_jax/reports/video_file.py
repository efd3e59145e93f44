"""Writes H.264 video in an MP4 container, with per-frame timestamps and no audio."""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from yolo_jax.errors import UserError
from yolo_jax.inference.video import DEFAULT_FRAME_RATE, import_pyav
from yolo_jax.runtime.storage import open_output_path

TIME_BASE = Fraction(1, 90_000)
# One-second fragments keep the file playable while it is being written.
FRAGMENTED_MP4_OPTIONS = {"movflags": "empty_moov", "frag_duration": "1000000", "flush_packets": "1"}
# No B-frames: MP4 derives the duration from decoding order, so reordered frames would shorten a variable-rate video.
ENCODER_OPTIONS = {"preset": "superfast", "bf": "0"}
FrameWriter = Callable[..., None]


@contextlib.contextmanager
def open_video_writer(
    path: Path, size: tuple[int, int], pixel_aspect: Fraction = Fraction(1), live: bool = False
) -> Iterator[FrameWriter]:
    """Opens an MP4 file for writing.

    Args:
      path: the output file.
      size: the width and height of the frames. An odd length is rounded up, as H.264 requires.
      pixel_aspect: the sample aspect ratio.
      live: writes a fragmented MP4 in place. Otherwise the file appears atomically on exit.

    Yields:
      `write_frame(image, seconds, duration)`, whose timestamp and duration are in seconds.

    Raises:
      UserError: if H.264 does not support `size`.
    """
    av = import_pyav(path)
    last_pts = -1
    durations_by_pts: dict[int, int] = {}

    def encode_frame(av_frame: Any) -> None:
        for packet in stream.encode(av_frame):
            packet.duration = durations_by_pts.pop(packet.pts)
            container.mux(packet)

    def write_frame(image: Image.Image, seconds: float, duration: float = 1 / DEFAULT_FRAME_RATE) -> None:
        nonlocal last_pts
        last_pts = max(last_pts + 1, round(seconds / TIME_BASE))  # Timestamps must increase strictly.
        durations_by_pts[last_pts] = round(duration / TIME_BASE)
        av_frame = av.VideoFrame.from_image(image)
        av_frame.pts = last_pts
        av_frame.time_base = TIME_BASE
        encode_frame(av_frame)

    container_options = FRAGMENTED_MP4_OPTIONS if live else {}
    with (
        open_output_path(path, live) as write_path,
        av.open(str(write_path.absolute()), "w", format="mp4", container_options=container_options) as container,
    ):
        stream = container.add_stream("libx264", options=ENCODER_OPTIONS)
        encoder = stream.codec_context
        width, height = size
        encoder.width = width + width % 2
        encoder.height = height + height % 2
        encoder.pix_fmt = "yuv420p"
        encoder.time_base = TIME_BASE
        encoder.sample_aspect_ratio = pixel_aspect
        try:
            encoder.open()
        except av.FFmpegError as error:
            raise UserError(f"{path} cannot be written: H.264 does not support {width} x {height} frames.") from error
        yield write_frame
        encode_frame(None)  # Flushes the encoder.
