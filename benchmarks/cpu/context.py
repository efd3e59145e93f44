"""Defines `Context`, which is passed to every CPU benchmark section."""

import dataclasses
from pathlib import Path

import yolo_jax as yj


@dataclasses.dataclass(frozen=True)
class Context:
    """The directories and options that every benchmark section receives.

    Attributes:
      voc_directory: the VOC2007 directory of a VOCdevkit.
      work_directory: an empty temporary directory.
      dry_run: whether to run a few small cases, whose timings are meaningless.
    """

    voc_directory: Path
    work_directory: Path
    dry_run: bool = False

    def list_image_paths(self, image_count: int) -> list[Path]:
        """Returns the paths of the first `image_count` images of trainval."""
        split = yj.open_dataset(self.voc_directory).split(f"trainval[:{image_count}]")
        return [Path(str(sample.image)) for sample in split.samples]
