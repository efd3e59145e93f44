"""Parses split specifications in TFDS's syntax, such as "test[:16]" or "train[:80%]+val"."""

import re
from typing import NamedTuple

from yolo_jax.errors import UserError

# Maps each accepted spelling to the canonical split name.
SPLIT_NAMES = {
    "train": "train", "training": "train", "trainval": "trainval", "val": "val", "valid": "val", "validation": "val",
    "test": "test", "testing": "test",
}  # fmt: skip
_BOUND = r"-?\d(?:_?\d){0,17}|-?\d{1,3}(?:\.\d{1,9})?%"
_SELECTOR = re.compile(rf"(?P<name>[^\[\]]*?)\s*(?:\[\s*(?P<start>{_BOUND})?\s*:\s*(?P<stop>{_BOUND})?\s*\])?")


class SplitSelector(NamedTuple):
    """One term of a split specification.

    Attributes:
      name: the canonical split name.
      start, stop: the slice's bounds as written, such as "16" or "-10%"; "" for an open end.
    """

    name: str
    start: str = ""
    stop: str = ""

    def __str__(self) -> str:
        return f"{self.name}[{self.start}:{self.stop}]" if self.is_sliced else self.name

    @property
    def is_sliced(self) -> bool:
        return bool(self.start or self.stop)

    def resolve_slice(self, image_count: int) -> slice:
        """Returns the selected indices of a split of `image_count` images, with percentages rounded as TFDS does.

        Raises:
          UserError: if a bound is out of range or the slice is empty.
        """
        start = _resolve_bound(self.start or "0", image_count)
        stop = _resolve_bound(self.stop or "100%", image_count)
        if max(abs(start), abs(stop)) > image_count:
            raise UserError(f"The split {self} is out of range: {self.name} has {image_count:,} images.")
        if not range(image_count)[start:stop]:
            raise UserError(f"The split {self} selects none of the {image_count:,} images of {self.name}.")
        return slice(start, stop)


def parse_split_spec(spec: str) -> list[SplitSelector]:
    """Returns the distinct terms of `spec`, which are separated by "+".

    Raises:
      UserError: if a term has an invalid slice.
    """
    selectors = []
    for term in spec.split("+"):
        match = _SELECTOR.fullmatch(term.strip())
        if not match:
            raise UserError(
                f"split={spec!r} is not valid. A slice counts images or percent, as in test[:16], train[:80%] or "
                "train[-100:], and + joins splits."
            )
        name = SPLIT_NAMES.get(match["name"].lower(), match["name"])
        bounds = [match["start"] or "", match["stop"] or ""]
        if any(bound.endswith("%") for bound in bounds):  # In TFDS, [10:20%] means [10%:20%].
            bounds = [bound and bound.removesuffix("%") + "%" for bound in bounds]
        selectors.append(SplitSelector(name, *bounds))
    return list(dict.fromkeys(selectors))


def get_split_names(spec: str) -> set[str]:
    """Returns the canonical names of the splits that `spec` selects from."""
    return {selector.name for selector in parse_split_spec(spec)}


def _resolve_bound(bound: str, image_count: int) -> int:
    if bound.endswith("%"):
        return round(float(bound.removesuffix("%")) * image_count / 100)
    return int(bound)
