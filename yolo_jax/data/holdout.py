"""Loads the audited splits of a run, and keeps its training images out of evaluation."""

import dataclasses
import logging

from yolo_jax.data.audit import audit_and_report
from yolo_jax.data.samples import DatasetIndex, Split, concatenate_splits
from yolo_jax.data.split_spec import get_split_names, parse_split_spec
from yolo_jax.data.train_val_split import split_train_val
from yolo_jax.errors import UserError
from yolo_jax.ops.split_membership import SplitMembership

logger = logging.getLogger(__name__)

HELD_OUT_SPLIT_NAMES = frozenset({"val", "test"})
TRAINING_SPLIT_NAMES = frozenset({"train", "trainval", "all"})


def needs_holdout(index: DatasetIndex, *specs: str) -> bool:
    """Returns whether any of `specs` selects from a val split that the dataset does not have."""
    return "val" not in index.split_names and any("val" in get_split_names(spec) for spec in specs)


def load_split_parts(index: DatasetIndex, *specs: str, earlier: SplitMembership | None = None) -> list[list[Split]]:
    """Audits the requested splits. If one of them needs a val split that is missing, holds out a part of train.

    Args:
      index: the dataset.
      *specs: split specifications, such as "train+val" or "test[:16]".
      earlier: the membership of a previous run, which the hold-out preserves.

    Returns:
      For each of `specs`, one audited split per term. An empty specification has none.

    Raises:
      UserError: if a split does not exist, a file is unusable, or no image can be held out.
    """
    if needs_holdout(index, *specs):
        index = _add_holdout(index, earlier)
    parts_by_spec = [index.get_split_parts(spec) if spec else [] for spec in specs]
    audited_parts: dict[str, Split] = {}
    for parts in parts_by_spec:
        for part in parts:
            if part.name not in audited_parts:
                audited_parts[part.name] = _audit_remaining_samples(part, index)
    return [[audited_parts[part.name] for part in parts] for parts in parts_by_spec]


def build_split_membership(
    train: Split, val: Split | None, previous: SplitMembership | None = None, eval_split: str = ""
) -> SplitMembership:
    """Returns the membership of a run that trains on `train` and evaluates on `val`.

    Args:
      train, val: audited splits.
      previous: the membership of the initial model, which was trained on its images even if `train` lacks them.
      eval_split: the run's `config.eval_split`.
    """
    previous = previous or SplitMembership()
    train_checksums = previous.train | {sample.checksum for sample in train.samples}
    val_checksums = previous.val | {sample.checksum for sample in (val.samples if val else ())}
    membership = SplitMembership(train_checksums, val_checksums, eval_split)
    return dataclasses.replace(membership, val=frozenset(filter(membership.is_val, val_checksums)))


def exclude_training_images(split: Split, membership: SplitMembership | None) -> Split:
    """Applies `remove_training_images` if `split` is meant to be held out. Returns other splits unchanged."""
    if membership and _is_held_out(split, membership):
        return remove_training_images(split, membership)
    return split


def remove_training_images(split: Split, membership: SplitMembership | None) -> Split:
    """Returns the audited `split` without the training images of `membership`, and logs their number.

    Raises:
      UserError: if no image remains.
    """
    if membership is None:
        return split
    removed = [sample for sample in split.samples if membership.is_train(sample.checksum)]
    if not removed:
        return split
    if len(removed) == len(split):
        raise UserError(
            f"The model trains or has trained on every image of {split.name}, so none is held out. "
            "Add new images, or score the training images explicitly with the split train."
        )
    logger.info(
        f"note: {len(removed):,} x image of {split.name} that is also a training image: not scored "
        f"(first: {removed[0].image})"
    )
    remaining = [sample for sample in split.samples if not membership.is_train(sample.checksum)]
    return dataclasses.replace(split, samples=remaining)


def _is_held_out(split: Split, membership: SplitMembership) -> bool:
    """Returns whether `split` is from val or test alone, or is another split that the run held out as `eval_split`."""
    if get_split_names(split.name) <= HELD_OUT_SPLIT_NAMES:
        return True
    selectors = parse_split_spec(split.name)
    if selectors != parse_split_spec(membership.eval_split):
        return False
    if any(selector.name in TRAINING_SPLIT_NAMES and not selector.is_sliced for selector in selectors):
        return False
    # A slice of train may be either a hold-out or a sample of the training images.
    return any(membership.is_val(sample.checksum) for sample in split.samples)


def _add_holdout(index: DatasetIndex, previous: SplitMembership | None) -> DatasetIndex:
    """Returns `index` with its training data audited and divided into train and val."""
    trainval = index.split("trainval")
    train, val = split_train_val(audit_and_report(trainval, index.get_other_samples(trainval)), previous)
    logger.info(f"data: with no val split, {len(val):,} of {len(train) + len(val):,} images are held out as val")
    splits = {name: samples for name, samples in index.splits.items() if name != "trainval"}
    return dataclasses.replace(index, splits=splits | {"train": list(train.samples), "val": list(val.samples)})


def _audit_remaining_samples(split: Split, index: DatasetIndex) -> Split:
    """Audits the samples of `split` that `_add_holdout` has not audited already."""
    remaining = dataclasses.replace(split, samples=[sample for sample in split.samples if not sample.thumbnail])
    if not remaining.samples:
        return split
    audited = audit_and_report(remaining, index.get_other_samples(split))
    # A later part's sample replaces an earlier one with the same name, and keeps its position.
    return dataclasses.replace(concatenate_splits([split, audited]), name=split.name)
