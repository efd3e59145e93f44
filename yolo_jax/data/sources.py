"""Resolves the value of `--data` to a dataset index: a path, a TFDS name, "demo", or several joined by "+"."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np

from yolo_jax.data import labels
from yolo_jax.data.classes import ClassRegistry, remap_labels
from yolo_jax.data.files import File, list_archive_members, list_files
from yolo_jax.data.formats.reader import DatasetIndexBuilder
from yolo_jax.data.formats.registry import READER_CLASSES, find_readers, read_labels
from yolo_jax.data.layout import DatasetFileIndex, is_output_directory
from yolo_jax.data.samples import DatasetIndex, Problem, Sample
from yolo_jax.data.split_spec import SPLIT_NAMES
from yolo_jax.data.synthetic import create_synthetic_dataset
from yolo_jax.errors import UserError
from yolo_jax.runtime.bucket import URL_PREFIX
from yolo_jax.runtime.paths import parse_path

type Task = Literal["detection", "classification"]

DEMO_SOURCE = "demo"
TFDS_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_]*(/[\w.-]+)?(:[\d.*]+)?")
VOC_ALIAS_PATTERN = re.compile(r"voc(2007|2012)", re.IGNORECASE)
USAGE_HINT = "Pass --data=PATH, or a TFDS name such as voc/2007."


def read_dataset_index(source: str) -> DatasetIndex:
    """Reads the labels of a detection dataset. No image file is opened.

    Args:
      source: A directory, a tar archive, a label or config file, a TFDS name, the path or gs:// URL of a prepared
        TFDS dataset, "demo", or several of these joined by "+".

    Returns:
      The samples by split. Errors in single label files are listed in its `problems`.

    Raises:
      UserError: If `source` does not exist, or its format is unsupported or ambiguous.
    """
    return _read_source(source, "detection")


def read_classification_index(source: str) -> DatasetIndex:
    """Like `read_dataset_index`, for a classification dataset: one directory per class, or a TFDS dataset."""
    return _read_source(source, "classification")


def read_image_index(source: str) -> DatasetIndex:
    """Like `read_dataset_index`, but accepts unlabeled images. Labels are read if present, as they define splits."""
    path = _find_existing_path(source)
    if path and path.is_dir():
        file_index = _index_directory(source, path)
        if file_index.images and not find_readers(file_index):
            builder = DatasetIndexBuilder(file_index)
            label = builder.classes.get_or_add("image")
            for image in file_index.images:
                builder.add_sample(labels.make_classification_sample(str(image.name), image, label), image.name)
            return builder.build(label_files=())
    return read_dataset_index(source)


def make_source_absolute(source: str) -> str:
    """Returns `source` with each path made absolute, so that it is valid in any working directory."""
    absolute_parts = []
    for part in _split_source(source):
        path = _find_existing_path(part)
        absolute_parts.append(str(path.resolve()) if path else part)
    return "+".join(absolute_parts)


def _find_existing_path(source: str) -> Path | None:
    if not source or source == DEMO_SOURCE or "://" in source:
        return None
    path = parse_path(source)
    return path if path.exists() else None


def _split_source(source: str) -> list[str]:
    return [source] if _find_existing_path(source) else source.split("+")


def _read_source(source: str, task: Task) -> DatasetIndex:
    if not source:
        raise UserError(f"No data was given. {USAGE_HINT}")
    parts = _split_source(source)
    if len(parts) > 1:
        return _merge_datasets(source, [_read_source(part, task) for part in parts])
    if source == DEMO_SOURCE:
        return create_synthetic_dataset()
    path = _find_existing_path(source)
    if path is None:
        voc_alias = VOC_ALIAS_PATTERN.fullmatch(source)
        name = f"voc/{voc_alias[1]}" if voc_alias else source
        if not (TFDS_NAME_PATTERN.fullmatch(name) or name.startswith(URL_PREFIX)):
            raise UserError(f"{source} does not exist. {USAGE_HINT}")
        return _read_tfds(name, None, task)
    if not path.is_dir():
        if task == "classification":
            raise UserError(f"{source} must be a directory with one subdirectory of images per class.")
        return _read_dataset_file(source, path)
    file_index = _index_directory(source, path)
    if _is_prepared_tfds_directory(file_index):
        return _read_tfds(source, path, task)
    return read_labels(file_index) if task == "detection" else _read_class_directories(file_index)


def _is_prepared_tfds_directory(file_index: DatasetFileIndex) -> bool:
    json_names = {file.name.name for file in file_index.get_files(".json")}
    return not file_index.images and json_names >= {"dataset_info.json", "features.json"}


def _read_tfds(source: str, directory: Path | None, task: Task) -> DatasetIndex:
    # TFDS takes seconds to import, and other formats do not need it.
    from yolo_jax.data.formats import tfds_builders, tfds_source

    builder = tfds_builders.load_builder(directory or source)
    read_index = tfds_source.read_detection_index if task == "detection" else tfds_source.read_classification_index
    return read_index(source, builder)


def _index_directory(source: str, path: Path) -> DatasetFileIndex:
    """Indexes the directory's files or, if it has tar archives and no unpacked data, the archives' members."""
    file_index = DatasetFileIndex(source, list_files(path), path)
    archives = [file for file in file_index.get_files(".tar") if len(file.name.parts) == 1]
    if not archives or file_index.get_files(".xml") or file_index.images:
        return file_index
    members: dict[PurePosixPath, File] = {}
    problems = []
    for archive in archives:
        for member in list_archive_members(Path(archive.path)):
            previous = members.get(member.name)
            if previous is not None:
                problems.append(Problem(str(previous), "archive member replaced by a later one of the same name"))
            members[member.name] = member
    member_index = DatasetFileIndex(source, [*members.values(), *file_index.broken_links])
    member_index.problems += problems
    return member_index


def _read_dataset_file(source: str, path: Path) -> DatasetIndex:
    """Reads a tar archive, or the dataset that a label or config file belongs to."""
    suffix = path.suffix.lower()
    if suffix == ".tar":
        return read_labels(DatasetFileIndex(source, list_archive_members(path)))
    if not any(suffix in reader_class.SUFFIXES for reader_class in READER_CLASSES):
        raise UserError(f"{source} is not a directory, a .tar archive or a label file. If it is compressed, unpack it.")
    # The dataset's root is the file's directory or one of the two above it, whichever first contains images.
    path = path.parent.resolve() / path.name
    for root in path.parents[:3]:
        selected_file = File(PurePosixPath(path.relative_to(root).as_posix()), str(path))
        file_index = DatasetFileIndex(source, list_files(root), root, selected_file)
        has_images = any(not is_output_directory(image.directory) for image in file_index.images)
        if has_images or any(reader.is_declared for reader in find_readers(file_index)):
            return read_labels(file_index)
    raise UserError(f"There are no images near {source}. Put them in its directory, or in a sibling of that.")


def _read_class_directories(file_index: DatasetFileIndex) -> DatasetIndex:
    source, images = file_index.source, file_index.images
    classes = ClassRegistry()
    splits: dict[str, list[Sample]] = collections.defaultdict(list)
    # VOC has a class named "train", so top-level directories are splits only if all of them have split names.
    has_splits = all(len(image.name.parts) > 2 and image.name.parts[0].lower() in SPLIT_NAMES for image in images)
    for image in images:
        parts = image.name.parts
        if len(parts) < 2:
            raise UserError(
                f"{image} is not in a class directory. Arrange {source} as CLASS/image or train/CLASS/image."
            )
        split = SPLIT_NAMES[parts[0].lower()] if has_splits else "train"
        label = classes.get_or_add(parts[1] if has_splits else parts[0])
        splits[split].append(labels.make_classification_sample(str(image.name), image, label))
    if len(classes.class_names) < 2:
        raise UserError(f"{source} must have one subdirectory of images per class, and at least two classes.")
    class_names = classes.get_sorted_names()
    sorted_splits = {name: remap_labels(samples, classes.class_names, class_names) for name, samples in splits.items()}
    return DatasetIndex(source, class_names, sorted_splits, file_index.problems + classes.describe_aliases(source))


def _merge_datasets(source: str, datasets: Sequence[DatasetIndex]) -> DatasetIndex:
    """Concatenates the splits of the same name, and matches classes by name."""
    classes = ClassRegistry()
    splits: dict[str, list[Sample]] = collections.defaultdict(list)
    all_split_names = {name for dataset in datasets for name in dataset.splits}
    used_sample_names: set[str] = set()
    for dataset in datasets:
        class_indices = np.array(classes.add_class_list(dataset.class_names), np.int32)
        merged_names = {
            old: classes.class_names[index] for old, index in zip(dataset.class_names, class_indices, strict=True)
        }
        category_ids_by_identity: dict[int, dict[str, object]] = {}  # The samples of a COCO file share one mapping.
        dataset_splits = _complete_splits(dataset, all_split_names)
        for split, samples in dataset_splits.items():
            for sample in samples:
                category_ids = sample.coco_category_ids
                if category_ids is not None:
                    if id(category_ids) not in category_ids_by_identity:
                        renamed_ids = {merged_names[name]: value for name, value in category_ids.items()}
                        category_ids_by_identity[id(category_ids)] = renamed_ids
                    category_ids = category_ids_by_identity[id(category_ids)]
                merged_sample = dataclasses.replace(
                    sample,
                    name=f"{dataset.source}/{sample.name}" if sample.name in used_sample_names else sample.name,
                    labels=class_indices[sample.labels],
                    coco_category_ids=category_ids,
                    record_index=0,  # A slice of a merged split follows the order of its list.
                )
                splits[split].append(merged_sample)
        used_sample_names.update(sample.name for samples in dataset_splits.values() for sample in samples)
    problems = [problem for dataset in datasets for problem in dataset.problems] + classes.describe_aliases(source)
    label_files = [path for dataset in datasets for path in dataset.label_files]
    label_format = next((dataset.label_format for dataset in datasets if dataset.label_format), "")
    return DatasetIndex(source, tuple(classes.class_names), dict(splits), problems, label_files, label_format)


def _complete_splits(dataset: DatasetIndex, all_split_names: set[str]) -> dict[str, list[Sample]]:
    """Returns the dataset's splits, with "trainval" or "train" derived if another merged dataset has that split."""
    splits = dict(dataset.splits)
    if "trainval" in all_split_names and "train" in splits:
        splits["trainval"] = list(dataset.split("trainval").samples)
    if "train" in all_split_names and "trainval" in splits and "train" not in splits:
        val_samples = set(splits.get("val", ()))
        splits["train"] = [sample for sample in splits["trainval"] if sample not in val_samples]
    return splits
