"""Loads and audits a run's training and evaluation splits."""

import dataclasses
import functools
import logging
from typing import Self

from ml_collections import ConfigDict

from yolo_jax.data import audit, sources
from yolo_jax.data.duplicates import find_cross_split_duplicates
from yolo_jax.data.holdout import load_split_parts
from yolo_jax.data.samples import Split, concatenate_splits
from yolo_jax.data.statistics import count_objects_per_class
from yolo_jax.data.tiled_split import select_training_tiles
from yolo_jax.errors import UserError
from yolo_jax.evaluation.report import validate_has_objects
from yolo_jax.ops.split_membership import SplitMembership
from yolo_jax.ops.tiling import Tiling
from yolo_jax.runtime.console import format_count

logger = logging.getLogger(__name__)

INDEX_READERS = {
    "detect": sources.read_dataset_index,
    "classify": sources.read_classification_index,
    "distil": sources.read_image_index,
}


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """A run's audited images.

    Attributes:
      train_parts: one split for each term of `config.train_split`. For example, "train+val" has two terms.
      eval_parts: the same for `config.eval_split`. It is empty if the run has no evaluation.
      previous_membership: the images that the initial or resumed weights were trained and evaluated on.
      label_format: see `DatasetIndex`.
    """

    train_parts: list[Split]
    eval_parts: list[Split] = dataclasses.field(default_factory=list)
    previous_membership: SplitMembership | None = None
    label_format: str = ""

    @functools.cached_property
    def train_split(self) -> Split:
        return concatenate_splits(self.train_parts)

    @functools.cached_property
    def eval_split(self) -> Split | None:
        return concatenate_splits(self.eval_parts) if self.eval_parts else None

    def with_training_tiles(self, tiling: Tiling) -> Self:
        """Returns the data with the training images replaced by their tiles, if `tiling` is not empty."""
        train_parts = [select_training_tiles(part, tiling) for part in self.train_parts]
        return dataclasses.replace(self, train_parts=train_parts)


def load_training_data(config: ConfigDict, previous_membership: SplitMembership | None) -> TrainingData:
    """Reads `config.data`, audits the splits that the run uses, and logs their sizes.

    Args:
      config: the requested config.
      previous_membership: keeps a generated holdout consistent with that of an earlier run.

    Raises:
      UserError: if a split is missing or unusable.
    """
    eval_split_name = "" if config.task == "distil" else config.eval_split
    if not config.train_split.strip():
        raise UserError("config.train_split is empty. Name the split to train on, such as train.")
    if config.keep == "best" and (not eval_split_name or "test" in eval_split_name.lower()):
        raise UserError("config.keep=best selects on config.eval_split, which must be set and must not be test.")

    index = INDEX_READERS[config.task](config.data)
    audit.report_problems(index.problems)
    train_parts, eval_parts = load_split_parts(index, config.train_split, eval_split_name, earlier=previous_membership)
    data = TrainingData(train_parts, eval_parts, previous_membership, index.label_format)

    splits = [data.train_split, data.eval_split] if data.eval_split else [data.train_split]
    for purpose, split in zip(("training", "evaluating"), splits, strict=False):
        counts = format_count(len(split), "image")
        if config.task == "detect":
            counts += f", {format_count(split.objects, 'object')}"
        logger.info("data: %s on %s of %s: %s", purpose, split.name, index.source, counts)
    audit.report_problems(find_cross_split_duplicates(splits))
    if config.task == "detect":
        for split in splits:
            validate_has_objects(split)
        class_counts = zip(index.class_names, count_objects_per_class(data.train_split).tolist(), strict=True)
        logger.info("classes: %s", ", ".join(f"{name} {count:,}" for name, count in class_counts))
    return data
