"""The per-image result type of `detect`."""

import dataclasses
import functools
from fractions import Fraction
from pathlib import Path

import numpy as np
from jaxtyping import Float, Integer, Shaped, UInt8
from PIL import Image

from yolo_jax.data.images import to_pil_image


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """A still image, or one frame of a video.

    Attributes:
      path: the file's path, a stream's URL without credentials, or None for an in-memory image.
      size: the width and height, after EXIF or display rotation.
      frame: the frame's index in its video, or None for a still image.
      seconds: the frame's timestamp, relative to the start of the video.
      cached_image: the decoded pixels, if they cannot be read again from `path`.
      duration: the frame's display time in seconds.
      pixel_aspect: the sample aspect ratio (a pixel's display width / height). Boxes refer to the stored pixels.
    """

    path: Path | str | None
    size: tuple[int, int]
    frame: int | None = None
    seconds: float = 0.0
    cached_image: Image.Image | None = dataclasses.field(default=None, repr=False)
    duration: float = 0.0
    pixel_aspect: Fraction = Fraction(1)

    def load_pil_image(self) -> Image.Image:
        """Returns the pixels as an RGB Pillow image, decoding the file unless they are cached."""
        return self.cached_image or to_pil_image(self.path)

    @functools.cached_property
    def image(self) -> UInt8[np.ndarray, "H W 3"]:
        """The RGB pixels. An image file is decoded at full resolution on first access."""
        return np.array(self.load_pil_image())


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Result(Frame):
    """A frame with its detections, as unpadded NumPy arrays sorted by descending score.

    Attributes:
      boxes: xyxy, in the image's pixels.
      scores: in 0..1.
      labels: indices into the detector's `class_names`.
      names: the class name of each label.
    """

    boxes: Float[np.ndarray, "detections 4"]
    scores: Float[np.ndarray, " detections"]
    labels: Integer[np.ndarray, " detections"]
    names: Shaped[np.ndarray, " detections"]
