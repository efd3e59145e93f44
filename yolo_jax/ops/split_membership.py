"""The record of which images a model was trained on and which were held out."""

import dataclasses
from typing import Any, Self

CRC32_MASK = 0xFFFF_FFFF


@dataclasses.dataclass(frozen=True, repr=False)
class SplitMembership:
    """The checksums of the images of a run, and of the runs that it started from.

    A checksum has 64 bits, of which the low 32 are the file's CRC-32. Entries below 2**32 are plain CRC-32 values, as
    older `splits.json` files store them, and match on those bits alone.

    Attributes:
      train: the images that the model was trained on.
      val: the images that it was evaluated on and never trained on.
      eval_split: the run's `config.eval_split`, or "" if it had none.
    """

    train: frozenset[int] = frozenset()
    val: frozenset[int] = frozenset()
    eval_split: str = ""

    def __repr__(self) -> str:
        return f"SplitMembership({len(self.train)} train, {len(self.val)} val, eval_split={self.eval_split!r})"

    def is_train(self, checksum: int) -> bool:
        """Returns whether the model was trained on the image with `checksum`."""
        return _contains_checksum(self.train, checksum)

    def is_val(self, checksum: int) -> bool:
        """Returns whether the image with `checksum` was held out."""
        return _contains_checksum(self.val, checksum) and not self.is_train(checksum)

    def to_dict(self) -> dict[str, list[int]]:
        """Returns the content of `splits.json`."""
        return {"train": sorted(self.train), "val": sorted(self.val)}

    @classmethod
    def from_dict(cls, document: Any, eval_split: str = "") -> Self:
        """Returns the membership that the parsed `splits.json` in `document` records.

        Raises:
          ValueError: if `document` does not map "train" and "val" to lists of unsigned 64-bit integers.
        """
        for key in ("train", "val"):
            checksums = document.get(key) if isinstance(document, dict) else None
            if not isinstance(checksums, list) or not all(map(_is_checksum, checksums)):
                raise ValueError(f"{key!r} must be a list of image checksums")
        return cls(frozenset(document["train"]), frozenset(document["val"]), eval_split)


def _contains_checksum(checksums: frozenset[int], checksum: int) -> bool:
    return checksum in checksums or checksum & CRC32_MASK in checksums


def _is_checksum(value: object) -> bool:
    return isinstance(value, int) and 0 <= value < 2**64
