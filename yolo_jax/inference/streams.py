"""Reads cameras and network streams with PyAV. A live source yields its most recent frame and drops older ones."""

import contextlib
import dataclasses
import logging
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from yolo_jax.errors import UserError
from yolo_jax.inference.protocols import open_url
from yolo_jax.inference.result import Frame
from yolo_jax.inference.video import FrameConverter, decode_frames, import_pyav, read_container_frames

logger = logging.getLogger(__name__)

RECONNECT_INTERVAL_SECONDS = 1.0
CAMERA_PATTERN = re.compile(r"\d+|/dev/(video\d+|v4l/.+)")
# The user information, the query, the fragment, and credentials that some cameras take in the path.
CREDENTIALS_PATTERN = re.compile(
    r"(?<=://).*@|[?#].*|(pass|pwd|token|key|secret|auth)\w*=.*", re.IGNORECASE | re.DOTALL
)


@dataclasses.dataclass(frozen=True)
class Stream:
    """A camera or a network stream. `str` and `repr` omit credentials.

    Attributes:
      location: a camera index, a V4L2 device path, or a URL.
    """

    location: str = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return f"camera {self.location}" if self.location.isdecimal() else CREDENTIALS_PATTERN.sub("", self.location)

    def open(self) -> Any:
        """Returns a new PyAV input container for this source."""
        if not CAMERA_PATTERN.fullmatch(self.location):
            return open_url(self.location, str(self))
        av = import_pyav(self)
        if sys.platform == "darwin":
            return av.open(self.location, format="avfoundation", container_options={"framerate": "30"})
        if sys.platform == "win32":
            return av.open(self.location, format="vfwcap")
        device_path = f"/dev/video{self.location}" if self.location.isdecimal() else self.location
        return av.open(device_path, format="v4l2")


def is_stream(value: object) -> bool:
    """Returns whether `value` is a URL or a camera. A file or directory named "0" takes precedence over camera 0."""
    if not isinstance(value, str):
        return False
    is_camera = bool(CAMERA_PATTERN.fullmatch(value)) and not os.path.isfile(value) and not os.path.isdir(value)
    return is_camera or "://" in value


def read_stream_frames(stream: Stream, every: int = 1) -> Iterator[Frame]:
    """Reads a camera, a live stream, or a recording at a URL.

    Args:
      stream: the source.
      every: the frame stride.

    Yields:
      Every frame of a recording. For a live source, the most recent frame, indefinitely and across reconnections.

    Raises:
      UserError: if the source cannot be opened or has no frames.
    """
    av = import_pyav(stream)
    try:
        container = stream.open()
        if _is_recording(container):
            with container:
                yield from read_container_frames(str(stream), container, every)
            return
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"{stream} cannot be read: {error.strerror}.") from None  # The cause contains the password.

    latest_frame: queue.Queue[Frame | Exception] = queue.Queue(maxsize=1)
    stop_event = threading.Event()
    receiver_args = (stream, container, every, latest_frame, stop_event)
    threading.Thread(target=_receive_frames, args=receiver_args, daemon=True).start()
    try:
        while True:
            frame = latest_frame.get()
            if isinstance(frame, Exception):
                raise frame
            yield frame
    finally:
        stop_event.set()


def _is_recording(container: Any) -> bool:
    is_playlist = container.format.name in ("hls", "dash")  # The size of a playlist is not that of its media.
    return container.duration is not None or (not is_playlist and (container.size or 0) > 0)


def _receive_frames(
    stream: Stream,
    container: Any,
    every: int,
    latest_frame: queue.Queue[Frame | Exception],
    stop_event: threading.Event,
) -> None:
    """Runs in a background thread. Frame indices and timestamps follow arrival, and continue across reconnections."""

    def replace_latest(item: Frame | Exception) -> None:
        with contextlib.suppress(queue.Empty):
            latest_frame.get_nowait()
        latest_frame.put(item)

    av = import_pyav(stream)
    display_name = str(stream)
    start_time = time.monotonic()
    frame_index = 0
    while not stop_event.is_set():
        index_at_connect = frame_index
        try:
            with container or stream.open() as connection:
                converter = FrameConverter(display_name, connection)
                for _, av_frame in decode_frames(display_name, connection, is_live=True):
                    if stop_event.is_set():
                        return
                    if frame_index % every == 0:
                        frame = converter.convert_frame(frame_index, av_frame)
                        replace_latest(dataclasses.replace(frame, seconds=time.monotonic() - start_time))
                    frame_index += 1
        except (av.FFmpegError, OSError, UserError) as error:
            if frame_index == 0:
                replace_latest(error if isinstance(error, UserError) else UserError(f"{display_name} sent no frames."))
                return
        except Exception as error:  # Forwarded, since the consumer would otherwise block forever.
            replace_latest(error)
            return
        if frame_index > index_at_connect:
            logger.warning("note: %s disconnected; reconnecting until Ctrl-C", display_name)
        container = None
        stop_event.wait(RECONNECT_INTERVAL_SECONDS)
