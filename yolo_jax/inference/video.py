"""Reads the frames of videos with PyAV, and of animated images with Pillow."""

import importlib.util
import itertools
import logging
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps, ImageSequence

from yolo_jax import limits
from yolo_jax.data.color import convert_to_rgb
from yolo_jax.data.files import IMAGE_SUFFIXES, File
from yolo_jax.data.images import open_image, translate_decode_errors
from yolo_jax.errors import UserError
from yolo_jax.inference.result import Frame
from yolo_jax.runtime.console import format_count

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".asf", ".ts", ".mts", ".m2ts", ".m2t",
    ".m2v", ".flv", ".f4v", ".3gp", ".3g2", ".ogv", ".vob", ".mxf", ".dv", ".dav", ".h264", ".264", ".h265", ".265",
    ".hevc", ".mjpeg", ".mjpg", ".y4m", ".ivf", ".nut", ".rm", ".rmvb", ".qt", ".divx",
)  # fmt: skip
# A file may be a playlist, which FFmpeg would follow to other files and hosts. FFmpeg therefore receives an open file
# object, and no protocol with which to open another.
NO_PROTOCOLS = {"protocol_whitelist": "none"}
DEFAULT_FRAME_RATE = 25
DEFAULT_ANIMATION_FRAME_MILLISECONDS = 100
TIFF_SUBFILE_TYPE_TAG = 254
TIFF_THUMBNAIL_OR_MASK_BITS = 0b101
# FFmpeg reads the duration of these formats from the header. For others it estimates it from the data that is present.
FORMATS_WITH_DECLARED_DURATION = {"matroska", "mov", "flv", "avi", "asf", "mxf", "rm"}
# A complete file may end early by the sum of these: packets may lack durations, and audio codecs add a delay.
DURATION_TOLERANCE_FRAMES = 2.5
DURATION_TOLERANCE_FRACTION = 0.1
MAX_DURATION_TOLERANCE_SECONDS = 1.0  # Caps the fraction.
TS_PACKET_BYTES = (188, 192, 204)  # Plain MPEG-TS, M2TS, and MPEG-TS with error correction.


def is_video(path: Path) -> bool:
    """Returns whether `path` is a video or an animation. A non-image with an unknown extension counts as a video."""
    suffix = path.suffix.lower()
    if suffix in (*VIDEO_SUFFIXES, ".jpg", ".jpeg"):
        return suffix in VIDEO_SUFFIXES
    try:
        with path.open("rb") as file, open_image(file) as image:
            # The additional images of MPO and HEIF files are previews and depth maps.
            return image.format not in ("MPO", "HEIF") and len(list(itertools.islice(_iterate_pages(image), 2))) > 1
    except Exception:  # Pillow's plugins raise many exception types. Decoding the file later reports the error.
        return suffix not in IMAGE_SUFFIXES


def import_pyav(source: object) -> Any:
    """Returns the optional `av` module, or raises a `UserError` that names `source` if it is not installed."""
    if not importlib.util.find_spec("av"):
        raise UserError(f"{source} is treated as a video, which requires PyAV: pip install av")
    return importlib.import_module("av")


def read_frames(path: Path, every: int = 1) -> Iterator[Frame]:
    """Reads a video or an animated image.

    Args:
      path: a local file.
      every: the frame stride.

    Yields:
      RGB frames. Corrupt frames and a truncated file are logged as warnings.

    Raises:
      UserError: if the file cannot be read.
    """
    if path.suffix.lower() in IMAGE_SUFFIXES:
        yield from _read_animation_frames(path, every)
        return
    av = import_pyav(path)
    try:
        with path.open("rb") as file, av.open(file, container_options=NO_PROTOCOLS) as container:
            yield from read_container_frames(path, container, every)
    except (av.FFmpegError, OSError) as error:
        hint = " The file may be truncated or corrupt." if isinstance(error, av.FFmpegError) else ""
        raise UserError(f"{path} cannot be read as an image or a video: {error.strerror}.{hint}") from error


def read_container_frames(source: Path | str, container: Any, every: int = 1) -> Iterator[Frame]:
    """Yields every `every`-th frame of the open PyAV `container` of a finite video named `source`."""
    converter = FrameConverter(source, container)
    for frame_index, av_frame in decode_frames(source, container):
        if frame_index % every == 0:
            yield converter.convert_frame(frame_index, av_frame)


def decode_frames(source: Path | str, container: Any, is_live: bool = False) -> Iterator[tuple[int, Any]]:
    """Decodes the first video stream of a container.

    Args:
      source: the container's name in messages.
      container: an open PyAV input container.
      is_live: disables the check for truncation.

    Yields:
      Each PyAV frame with its index. A corrupt frame is skipped, but still occupies an index.

    Raises:
      UserError: if there is no decodable frame, or a frame exceeds `limits.MAX_IMAGE_PIXELS`.
    """
    if not container.streams.video or container.format.name == "tty":  # FFmpeg's tty demuxer renders text files.
        raise UserError(f"{source} is not an image, and has no video stream.")
    av = import_pyav(source)
    stream = container.streams.video[0]
    frame_index = corrupt_count = 0
    end_seconds = 0.0
    ends_in_partial_packet = False
    for packet in container.demux():  # All streams, since the container's duration is that of the longest.
        if packet.size:
            ends_in_partial_packet = packet.is_corrupt
            end_timestamp = (packet.pts or packet.dts or 0) + (packet.duration or 0)
            end_seconds = max(end_seconds, float(end_timestamp * packet.time_base))
        if packet.stream.index != stream.index:
            continue
        pixel_count = stream.codec_context.width * stream.codec_context.height
        limits.validate_limit(limits.MAX_IMAGE_PIXELS, pixel_count, f"{source}: the number of pixels")
        try:
            av_frames = packet.decode()
        except av.FFmpegError:
            corrupt_count += 1
            frame_index += 1
            continue
        for av_frame in av_frames:
            yield frame_index, av_frame
            frame_index += 1

    if frame_index == corrupt_count:
        raise UserError(f"{source} has no decodable frame.")
    if corrupt_count:
        logger.warning("note: skipped %s of %s", format_count(corrupt_count, "corrupt frame"), source)
    if not is_live:
        _warn_if_truncated(source, container, end_seconds, ends_in_partial_packet)


def _warn_if_truncated(source: Path | str, container: Any, end_seconds: float, ends_in_partial_packet: bool) -> None:
    declared_seconds = _get_declared_seconds(container)
    tolerance_seconds = min(DURATION_TOLERANCE_FRACTION * declared_seconds, MAX_DURATION_TOLERANCE_SECONDS)
    tolerance_seconds += DURATION_TOLERANCE_FRAMES * _get_frame_period(container.streams.video[0])
    message = f"note: {source} is truncated: its data ends at {end_seconds:.2f} s"
    if end_seconds + tolerance_seconds < declared_seconds:
        logger.warning("%s, but its header declares %.2f s", message, declared_seconds)
    elif ends_in_partial_packet:
        logger.warning("%s, in the middle of a packet", message)
    elif container.format.name == "mpegts" and _has_partial_ts_packet(container.size):
        logger.warning("note: %s may be truncated: its size is not a multiple of the MPEG-TS packet size", source)
    elif container.format.name == "asf" and not declared_seconds:
        # FFmpeg discards the duration of an ASF file whose size differs from the size in its header.
        logger.warning("note: %s may be truncated: its header does not match its size", source)


def _has_partial_ts_packet(file_bytes: int) -> bool:
    """`file_bytes` is negative if the size is unknown."""
    return file_bytes > 0 and all(file_bytes % packet_bytes for packet_bytes in TS_PACKET_BYTES)


def _get_declared_seconds(container: Any) -> float:
    """Returns the duration in the container's header, or 0 if there is none."""
    stream = container.streams.video[0]
    format_name = container.format.name.partition(",")[0]
    if format_name not in FORMATS_WITH_DECLARED_DURATION:
        return 0.0
    if format_name == "avi":  # FFmpeg scales the duration of a truncated AVI file, but keeps the frame count.
        return float(stream.frames * stream.time_base)
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return float(container.duration or 0) / 1e6  # Microseconds.


def _get_frame_period(stream: Any) -> float:
    return 1 / float(stream.guessed_rate or DEFAULT_FRAME_RATE)


class FrameConverter:
    """Converts PyAV frames to RGB `Frame`s, with display rotation applied and timestamps that start at 0."""

    def __init__(self, source: Path | str, container: Any) -> None:
        self._source = source
        self._container = container
        # Shared between frames; `frame.reformat` would create a new scaler context for each.
        self._reformatter = import_pyav(source).video.reformatter.VideoReformatter()

    def convert_frame(self, frame_index: int, av_frame: Any) -> Frame:
        """Returns `av_frame` as the `Frame` with index `frame_index`."""
        stream = self._container.streams.video[0]
        image = Image.fromarray(self._reformatter.reformat(av_frame, format="rgb24").to_ndarray())
        pixel_aspect = Fraction(stream.sample_aspect_ratio or 1)
        if av_frame.rotation:
            image = image.rotate(av_frame.rotation, expand=True)
        if av_frame.rotation % 180:
            pixel_aspect = 1 / pixel_aspect
        frame_period = _get_frame_period(stream)
        start_seconds = float((stream.start_time or 0) * stream.time_base)
        seconds = frame_index * frame_period if av_frame.time is None else av_frame.time - start_seconds
        duration = float((av_frame.duration or 0) * stream.time_base) or frame_period
        return Frame(self._source, image.size, frame_index, seconds, image, duration, pixel_aspect)


def _iterate_pages(image: Image.Image) -> Iterator[Image.Image]:
    """Yields the frames of an animation or the pages of a TIFF file, without TIFF thumbnails and masks."""
    for page in ImageSequence.Iterator(image):
        subfile_type = getattr(page, "tag_v2", {}).get(TIFF_SUBFILE_TYPE_TAG, 0)
        if page.tell() == 0 or not subfile_type & TIFF_THUMBNAIL_OR_MASK_BITS:
            yield page


def _read_animation_frames(path: Path, every: int) -> Iterator[Frame]:
    seconds = 0.0
    with translate_decode_errors(File.from_path(path), b""), path.open("rb") as file, open_image(file) as animation:
        for frame_index, page in enumerate(_iterate_pages(animation)):
            limits.validate_limit(limits.MAX_IMAGE_PIXELS, page.width * page.height, f"{path}: the number of pixels")
            image = convert_to_rgb(ImageOps.exif_transpose(page))
            duration = (page.info.get("duration") or DEFAULT_ANIMATION_FRAME_MILLISECONDS) / 1000
            if frame_index % every == 0:
                yield Frame(path, image.size, frame_index, seconds, image, duration)
            seconds += duration
