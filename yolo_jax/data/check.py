"""Audits a whole dataset, for `yj.check_dataset` and `yolo-jax check`."""

import dataclasses
import os
from typing import Any

from yolo_jax.data.audit import audit_split
from yolo_jax.data.duplicates import find_cross_split_duplicates
from yolo_jax.data.label_checks import find_multilabel_boxes, find_tiny_objects, find_untrained_classes
from yolo_jax.data.samples import DatasetIndex, Split, concatenate_splits
from yolo_jax.data.sources import read_dataset_index
from yolo_jax.data.statistics import compute_cell_collision_rates, count_objects_per_class

GRID_SIZES = (7, 14, 20, 28, 32, 40)


@dataclasses.dataclass(frozen=True, repr=False)
class DatasetSummary:
    """The content of `check --json`, and the splits that it describes.

    Attributes:
      images, objects: the totals over all splits.
      classes: the class names.
      splits: by split name, the counts `images`, `objects`, `images_with_no_objects` and `by_class`.
      lost_to_shared_cells: by grid size, the fraction of objects that get no training target, because another object
        is centered in the same grid cell.
      problems: each has `file`, `kind`, `detail`, and `fatal`, which is true if it prevents training.
      audited_splits: the usable samples. They are not part of the JSON.
    """

    images: int
    objects: int
    classes: list[str]
    splits: dict[str, dict[str, Any]]
    lost_to_shared_cells: dict[str, float]
    problems: list[dict[str, Any]]
    audited_splits: list[Split]

    def __repr__(self) -> str:
        return f"DatasetSummary(images={self.images}, objects={self.objects}, {len(self.problems)} problems)"

    def to_dict(self) -> dict[str, Any]:
        """Returns the content of `check --json`."""
        return {name: value for name, value in vars(self).items() if name != "audited_splits"}


def check_dataset(source: str | os.PathLike[str] | DatasetIndex) -> DatasetSummary:
    """Opens every image of a dataset, counts its objects, and lists its problems.

    Args:
      source: as for `open_dataset`, or the `index` of an open dataset.

    Returns:
      The counts and the problems. A corrupt image or label file is listed as a fatal problem, not raised.

    Raises:
      UserError: if `source` does not exist or is not a dataset in a supported format.
    """
    index = source if isinstance(source, DatasetIndex) else read_dataset_index(os.fspath(source))
    splits, problems = [], list(index.problems)
    for unaudited_split in _get_distinct_splits(index):
        split, split_problems = audit_split(unaudited_split, index.get_other_samples(unaudited_split))
        splits.append(split)
        problems += split_problems
    all_samples = concatenate_splits(splits) if splits else Split("", index.class_names, [])
    problems += find_cross_split_duplicates(splits)
    problems += find_untrained_classes(splits)
    problems += find_tiny_objects(all_samples)
    problems += find_multilabel_boxes(all_samples)

    collision_rates = compute_cell_collision_rates(all_samples, GRID_SIZES)
    return DatasetSummary(
        images=len(all_samples),
        objects=all_samples.objects,
        classes=list(index.class_names),
        splits={split.name: _count_split(split) for split in splits},
        lost_to_shared_cells=dict(zip(map(str, GRID_SIZES), collision_rates, strict=True)),
        problems=[problem._asdict() for problem in problems],
        audited_splits=splits,
    )


def _get_distinct_splits(index: DatasetIndex) -> list[Split]:
    """Returns the training splits, then val, then the others. trainval keeps only what train and val lack."""
    train_and_val_names = {sample.name for name in ("train", "val") for sample in index.splits.get(name, [])}
    splits = []
    for name in sorted(index.splits, key=lambda name: (not name.startswith("train"), name != "val", name)):
        samples = index.splits[name]
        if name == "trainval":
            samples = [sample for sample in samples if sample.name not in train_and_val_names]
        if samples:
            splits.append(Split(name, index.class_names, samples))
    return splits


def _count_split(split: Split) -> dict[str, Any]:
    return {
        "images": len(split),
        "objects": split.objects,
        "images_with_no_objects": sum(not len(sample.labels) for sample in split.samples),
        "by_class": dict(zip(split.class_names, count_objects_per_class(split).tolist(), strict=True)),
    }
