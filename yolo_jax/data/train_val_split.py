"""Chooses the images to hold out as val when a dataset has no val split."""

import collections
import zlib
from collections.abc import Sequence

from yolo_jax.data.duplicates import find_duplicate_groups
from yolo_jax.data.frame_sequences import find_frame_sequences
from yolo_jax.data.samples import Sample, Split
from yolo_jax.errors import UserError
from yolo_jax.ops.split_membership import SplitMembership

VAL_FRACTION = 0.2
MIN_VAL_FRACTION = 0.15
MAX_VAL_FRACTION = 0.25


def split_train_val(split: Split, previous: SplitMembership | None = None) -> tuple[Split, Split]:
    """Holds out about a fifth of `split`.

    Duplicates and sequences of video frames form groups, which stay in one split. A hash of the image content chooses
    each group's split, so adding or renaming images rarely changes the split of another image. Groups are then moved,
    where possible, so that both splits have every class and the val fraction is within bounds.

    Args:
      split: an audited split.
      previous: the membership of a previous run, whose images keep their assignment.

    Returns:
      The train and val splits.

    Raises:
      UserError: if no image can be held out.
    """
    previous = previous or SplitMembership()
    groups = _group_samples(split.samples, previous)
    previous_assignments = [_get_previous_assignment(group, previous) for group in groups]
    if len(groups) < 2 or set(previous_assignments) == {False}:
        reason = "are too few, or too similar, to hold any out" if len(groups) < 2 else "have all been trained on"
        raise UserError(
            f"The images {reason}. Put other images in a directory named val, "
            "or train without evaluation: --config.eval_split= --config.keep=last"
        )

    is_val = [
        _hash_group(group) < 2**32 * VAL_FRACTION if assignment is None else assignment
        for group, assignment in zip(groups, previous_assignments, strict=True)
    ]
    movable_indices = [index for index, assignment in enumerate(previous_assignments) if assignment is None]
    balancer = SplitBalancer(groups, is_val, movable_indices)
    balancer.balance_classes()
    balancer.balance_sizes()

    val_samples = {sample for index, group in enumerate(groups) if balancer.is_val[index] for sample in group}
    train = Split("train", split.class_names, [sample for sample in split.samples if sample not in val_samples])
    val = Split("val", split.class_names, [sample for sample in split.samples if sample in val_samples])
    return train, val


def _get_previous_assignment(samples: Sequence[Sample], previous: SplitMembership) -> bool | None:
    """Returns whether the first of `samples` that `previous` records was held out, or None if it records none."""
    for sample in samples:
        if previous.is_train(sample.checksum):
            return False
        if previous.is_val(sample.checksum):
            return True
    return None


def _group_samples(samples: Sequence[Sample], previous: SplitMembership) -> list[list[Sample]]:
    """Returns the groups of samples that must stay in one split, sorted by hash.

    A group that `previous` had in both splits is divided in two. Its new images then go to val only if their
    previously assigned duplicates are all in val.
    """
    duplicate_groups = find_duplicate_groups(samples)
    sequences = find_frame_sequences(samples)[duplicate_groups]
    assignments = [_get_previous_assignment([sample], previous) for sample in samples]
    indices_by_sequence = collections.defaultdict(list)
    duplicate_assignments = collections.defaultdict(set)
    for index, assignment in enumerate(assignments):
        indices_by_sequence[sequences[index]].append(index)
        if assignment is not None:
            duplicate_assignments[duplicate_groups[index]].add(assignment)

    groups: list[list[Sample]] = []
    for indices in indices_by_sequence.values():
        if not {assignments[index] for index in indices} >= {True, False}:
            groups.append([samples[index] for index in indices])
            continue
        samples_by_assignment = collections.defaultdict(list)
        for index in indices:
            is_val = assignments[index]
            if is_val is None:
                is_val = duplicate_assignments[duplicate_groups[index]] == {True}
            samples_by_assignment[is_val].append(samples[index])
        groups += samples_by_assignment.values()
    return sorted(groups, key=_hash_group)


def _hash_group(group: Sequence[Sample]) -> int:
    """Returns a uniform 32-bit value. The minimum is hashed again, since it is biased low in a large group."""
    return zlib.crc32(min(sample.crc32 for sample in group).to_bytes(4))


class SplitBalancer:
    """Moves groups of samples between train and val.

    Args:
      groups: sorted by hash, so that the first are the most likely to be in val.
      is_val: each group's initial assignment. The attribute of this name holds the current one.
      movable_indices: the groups that may be moved, in ascending order.
    """

    def __init__(
        self, groups: Sequence[Sequence[Sample]], is_val: Sequence[bool], movable_indices: Sequence[int]
    ) -> None:
        self.is_val = list(is_val)
        self._movable_indices = movable_indices
        self._sizes = [len(group) for group in groups]
        self._labels = [{label for sample in group for label in sample.labels.tolist()} for group in groups]
        self._val_size = sum(size for size, in_val in zip(self._sizes, is_val, strict=True) if in_val)
        self._group_counts: collections.Counter[tuple[int, bool]] = collections.Counter()  # By (label, is_val).
        for labels, in_val in zip(self._labels, is_val, strict=True):
            self._group_counts.update((label, in_val) for label in labels)

    def balance_classes(self) -> None:
        """Puts every class in train, and then in val if that removes no class from train."""
        indices_by_label = collections.defaultdict(list)
        for index in self._movable_indices:
            for label in self._labels[index]:
                indices_by_label[label].append(index)
        for to_val in (False, True):
            for label, indices in sorted(indices_by_label.items()):
                if self._group_counts[label, to_val]:
                    continue
                candidates = [index for index in indices if not to_val or self._is_redundant(index)]
                if candidates:
                    self._move_smallest_group(candidates)

    def balance_sizes(self) -> None:
        """Brings the val fraction within bounds, preferring to move groups that no class depends on."""
        total_size = sum(self._sizes)
        max_val_size = max(1, MAX_VAL_FRACTION * total_size)
        # A group above max_val_size, such as a long static video, cannot be held out. At most a third of the other
        # images is then required in val, so that train keeps most of them.
        eligible_size = sum(size for size in self._sizes if size <= max_val_size)
        min_val_size = min(MIN_VAL_FRACTION * total_size, eligible_size / 3)

        for allow_class_loss in (False, True):
            for index in reversed(self._movable_indices):
                is_needed = self._val_size > max_val_size
                if is_needed and self.is_val[index] and (allow_class_loss or self._is_redundant(index)):
                    self._move_group(index)
        for allow_class_loss in (False, True):
            for index in self._movable_indices:
                is_needed = self._val_size < min_val_size and self._val_size + self._sizes[index] <= max_val_size
                if is_needed and not self.is_val[index] and (allow_class_loss or self._is_redundant(index)):
                    self._move_group(index)
        if not self._val_size and self._movable_indices:
            self._move_smallest_group(self._movable_indices)

    def _is_redundant(self, index: int) -> bool:
        """Returns whether the group's current split would keep all of its classes without the group."""
        return all(self._group_counts[label, self.is_val[index]] > 1 for label in self._labels[index])

    def _move_smallest_group(self, indices: Sequence[int]) -> None:
        self._move_group(min(indices, key=lambda index: self._sizes[index]))

    def _move_group(self, index: int) -> None:
        to_val = not self.is_val[index]
        self.is_val[index] = to_val
        self._val_size += self._sizes[index] if to_val else -self._sizes[index]
        self._group_counts.update((label, to_val) for label in self._labels[index])
        self._group_counts.subtract((label, not to_val) for label in self._labels[index])
