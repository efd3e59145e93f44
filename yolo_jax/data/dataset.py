"""The public dataset type, which audits each split when it is requested."""

import os
from collections.abc import Callable

from yolo_jax.data.audit import report_problems
from yolo_jax.data.holdout import exclude_training_images, load_split_parts, needs_holdout, remove_training_images
from yolo_jax.data.inspection import inspect_images
from yolo_jax.data.samples import DatasetIndex, Split, concatenate_splits
from yolo_jax.data.sources import read_dataset_index
from yolo_jax.data.split_spec import get_split_names
from yolo_jax.errors import UserError
from yolo_jax.ops.split_membership import SplitMembership

# The images that are checked first for a run's checksums. If the run used this dataset, one of them usually matches.
FIRST_SEARCH_SIZE = 64

type MembershipLike = SplitMembership | dict[str, list[int]]


class Dataset:
    """A dataset of labeled images.

    Attributes:
      class_names: the name of each label.
      split_names: the splits that the dataset itself defines.
      index: the unaudited samples, as the label files describe them.
    """

    def __init__(self, index: DatasetIndex) -> None:
        self.index = index
        self.class_names = index.class_names
        self.split_names = index.split_names

    def __repr__(self) -> str:
        return f"Dataset({self.index.source!r}, {len(self.class_names)} classes, splits {self.split_names})"

    def split(self, name: str, earlier: MembershipLike | None = None) -> Split:
        """Opens every image of a split, repairs its labels, and logs the repairs.

        Args:
          name: such as "train", "train+val" or "test[:10%]". If the dataset has no "val" split, "val" is the part of
            "train" that a run would hold out.
          earlier: a run's `detector.split_membership`, or its parsed splits.json. With it, "val" and "test" exclude
            the run's training images, and "train" excludes its hold-out.

        Returns:
          A split whose `samples` each have `image` (an image source, for `read_image`), `boxes` [N, 4] as xyxy in the
          EXIF-corrected image's pixels, `labels` [N] and `difficult` [N].

        Raises:
          UserError: if the split does not exist, has an unusable file, or has no image left after the exclusion.
        """
        if not name.strip():
            raise UserError(f"The split name is empty. The splits of {self.index.source}: {self.split_names}.")
        membership = to_split_membership(earlier)
        specs = [name]
        if membership and "train" in get_split_names(name) and self._contains_holdout(membership):
            specs.append("val")  # Requesting val too removes the hold-out from train.
        parts = load_split_parts(self.index, *specs, earlier=membership)[0]
        return exclude_training_images(concatenate_splits(parts), membership)

    def load_eval_split(self, name: str | None, membership: SplitMembership | None) -> Split:
        """Returns the split to evaluate a model on.

        Args:
          name: as for `split`. None selects the run's `eval_split` if this dataset has the run's images. Otherwise it
            selects test, else val, else all images, in each case without the model's training images.
          membership: the model's, if it has one.

        Raises:
          UserError: as for `split`.
        """
        if name:
            return self.split(name, membership)
        if membership and self._contains_eval_split(membership):
            return self.split(membership.eval_split, membership)
        return remove_training_images(self.split(self.index.default_eval_split), membership)

    def _contains_holdout(self, membership: SplitMembership) -> bool:
        """Returns whether the run held out a part of this dataset's training split."""
        return needs_holdout(self.index, membership.eval_split) and self._contains_any("trainval", membership.is_val)

    def _contains_eval_split(self, membership: SplitMembership) -> bool:
        if needs_holdout(self.index, membership.eval_split):
            return self._contains_holdout(membership)
        # A run has no val images if it was evaluated on its training images.
        return self._contains_any(membership.eval_split, membership.is_val if membership.val else membership.is_train)

    def _contains_any(self, spec: str, predicate: Callable[[int], bool]) -> bool:
        """Returns whether the split `spec` exists and has an image whose checksum satisfies `predicate`."""
        try:
            images = [sample.image for sample in self.index.split(spec).samples]
        except UserError:
            return False
        for batch in (images[:FIRST_SEARCH_SIZE], images[FIRST_SEARCH_SIZE:]):
            if any(predicate(info.checksum) for info in inspect_images(batch, spec)):
                return True
        return False


def open_dataset(source: str | os.PathLike[str]) -> Dataset:
    """Reads a dataset's labels. No image is opened until a split is requested.

    Args:
      source: a directory, archive or label file in any supported format, or a TFDS name. "+" joins several.

    Returns:
      The dataset.

    Raises:
      UserError: if `source` does not exist or a label file is invalid.
    """
    index = read_dataset_index(os.fspath(source))
    report_problems(index.problems)
    return Dataset(index)


def to_split_membership(earlier: MembershipLike | None) -> SplitMembership | None:
    """Converts the `earlier` argument of the public functions, which may be a parsed splits.json."""
    return SplitMembership.from_dict(earlier, eval_split="val") if isinstance(earlier, dict) else earlier
