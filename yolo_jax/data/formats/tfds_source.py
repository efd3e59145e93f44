"""Converts the examples of a prepared TFDS dataset to samples."""

import collections
import dataclasses
import io
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds

from yolo_jax.data import labels
from yolo_jax.data.classes import ClassRegistry, remap_labels
from yolo_jax.data.formats.tfds_records import Example, RecordImage, SplitRecords
from yolo_jax.data.formats.tfds_schema import Feature, find_classification_schema, find_detection_schema
from yolo_jax.data.images import open_image, translate_decode_errors
from yolo_jax.data.samples import DatasetIndex, Problem, Sample
from yolo_jax.data.split_spec import SPLIT_NAMES
from yolo_jax.errors import UserError


class BoxConvention(NamedTuple):
    """How a builder deviates from TFDS's documented convention, whose origin is the image's top left corner.

    Attributes:
      is_one_based: It normalizes VOC XML's one-based corners without subtracting a pixel from the minima.
      has_bottom_origin: Its y axis points up from the bottom of the image.
    """

    is_one_based: bool = False
    has_bottom_origin: bool = False


# By dataset name, from the source code of each builder.
BOX_CONVENTIONS = {
    "bccd": BoxConvention(is_one_based=True),
    "kitti": BoxConvention(has_bottom_origin=True),
    "oxford_iiit_pet": BoxConvention(is_one_based=True),
    "stanford_dogs": BoxConvention(is_one_based=True),
    "voc": BoxConvention(is_one_based=True),
}
# The original category id of each TFDS label, for the datasets that were converted from COCO JSON.
COCO_CATEGORY_IDS = {
    "coco": [
        category_id for category_id in range(1, 91) if category_id not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)
    ],
    "lvis": list(range(1, 1204)),
}


def read_detection_index(source: str, builder: Any) -> DatasetIndex:
    """Reads the labels of a dataset that has an image and a `BBoxFeature`.

    Args:
      source: The value of `--data`.
      builder: The prepared dataset.

    Returns:
      The index. Each split is in name order, like VOC's own lists; `Sample.record_index` holds TFDS's order.

    Raises:
      UserError: If the dataset lacks these features, or a record cannot be read.
    """
    parser = _ExampleParser(source, builder)
    splits = {}
    for split, tfds_split in _map_split_names(builder).items():
        samples = list(parser.read_samples(SplitRecords(builder, tfds_split)))
        has_objects = any(len(sample.labels) for sample in samples)
        if tfds_split.startswith("test") and not has_objects:  # Challenges publish their test images without labels.
            parser.problems.append(Problem(source, "test split without labels: skipped", tfds_split))
        else:
            splits[split] = samples
    class_names = parser.get_class_names()
    name_counts = collections.Counter(sample.name for samples in splits.values() for sample in samples)
    for split, samples in splits.items():
        samples = remap_labels(samples, parser.classes.class_names, class_names)
        for index, sample in enumerate(samples):
            if name_counts[sample.name] > 1:
                samples[index] = dataclasses.replace(sample, name=f"{sample.name}_{split}_{sample.record_index}")
        splits[split] = sorted(samples, key=lambda sample: sample.name)
    return DatasetIndex(source, class_names, splits, parser.problems + parser.classes.describe_aliases(source))


def read_classification_index(source: str, builder: Any) -> DatasetIndex:
    """Like `read_detection_index`, for a dataset with one `ClassLabel` per image. Splits are in TFDS's order."""
    image_feature, label_feature = find_classification_schema(source, builder.info.features)
    splits: dict[str, list[Sample]] = {}
    problems = []
    for split, tfds_split in _map_split_names(builder).items():
        records = SplitRecords(builder, tfds_split)
        splits[split] = []
        for index, example in records.read_examples():
            image = RecordImage(records, index, image_feature.key)
            (label,) = example[label_feature.key]
            if label < 0:
                problems.append(Problem(str(image), "example without a label: skipped"))
            else:
                splits[split].append(labels.make_classification_sample(f"{tfds_split}_{index}", image, label))
    return DatasetIndex(source, tuple(label_feature.connector.names), splits, problems)


def _map_split_names(builder: Any) -> dict[str, str]:
    """Returns TFDS's name for each split. "validation" becomes "val", unless the dataset has both."""
    tfds_splits = {}
    for tfds_split in builder.info.splits:
        split = SPLIT_NAMES.get(tfds_split, tfds_split)
        is_taken = split in builder.info.splits or split in tfds_splits
        tfds_splits[tfds_split if is_taken else split] = tfds_split
    return tfds_splits


class _ExampleParser:
    """Parses one dataset's examples, and collects its classes and problems."""

    def __init__(self, source: str, builder: Any) -> None:
        self.classes = ClassRegistry()
        self.problems: list[Problem] = []
        self._schema = find_detection_schema(source, builder.info.features)
        self._convention = BOX_CONVENTIONS.get(builder.info.name, BoxConvention())
        label = self._schema.label
        self._has_class_list = label is None or isinstance(label.connector, tfds.features.ClassLabel)
        if label is None:
            self.classes.get_or_add(self._schema.box.group or self._schema.box.key)
        elif self._has_class_list:
            self.classes.add_class_list(label.connector.names)
        category_ids = COCO_CATEGORY_IDS.get(builder.info.name, ())
        self._category_ids: Mapping[str, int] | None = None
        if category_ids and len(category_ids) == len(self.classes.class_names):
            self._category_ids = dict(zip(self.classes.class_names, category_ids, strict=True))

    def get_class_names(self) -> tuple[str, ...]:
        return tuple(self.classes.class_names) if self._has_class_list else self.classes.get_sorted_names()

    def read_samples(self, records: SplitRecords) -> Iterator[Sample]:
        for index, example in records.read_examples():
            image = RecordImage(records, index, self._schema.image.key)
            if self._schema.box.rank == 0 and not any(example[self._schema.box.key]):
                self.problems.append(Problem(str(image), "example whose only box is a placeholder of zeros: skipped"))
                continue
            encoded_image = example[image.key][0]
            with translate_decode_errors(image, encoded_image):
                size = open_image(io.BytesIO(encoded_image)).size
            annotations = list(self._parse_annotations(example, size, str(image)))
            file_names = example.get("image/filename") or [f"{records.split}_{index:08d}".encode()]
            file_name = PurePosixPath(file_names[0].decode(errors="replace"))
            sample = labels.make_sample(str(file_name.parent / file_name.stem), image, str(image), size, annotations)
            coco_id = example.get("image/id", [None])[0] if self._category_ids else None
            yield dataclasses.replace(sample, record_index=index, coco_id=coco_id, coco_category_ids=self._category_ids)

    def _parse_annotations(self, example: Example, size: tuple[int, int], location: str) -> Iterator[labels.Annotation]:
        boxes = self._convert_boxes(example.get(self._schema.box.key, []), size, location)

        def get_column(feature: Feature | None) -> list[Any]:
            if feature is None:
                return [0] * len(boxes)
            values = example.get(feature.key, [])
            values = values * len(boxes) if feature.rank == 0 else values
            if len(values) != len(boxes):
                raise UserError(f"{location} has {len(boxes)} boxes but {len(values)} values of {feature.key}.")
            return values

        columns = map(get_column, (self._schema.label, self._schema.difficult, self._schema.crowd))
        for box, label, difficult, crowd in zip(boxes, *columns, strict=True):
            if label in (-1, b""):
                self.problems.append(Problem(location, "box without a label: skipped"))
                continue
            if not self._has_class_list:
                label = self.classes.get_or_add(
                    label.decode(errors="replace") if isinstance(label, bytes) else str(label)
                )
            # Open Images has -1 for "unknown".
            yield labels.Annotation(box, label, difficult == 1, crowd == 1)

    def _convert_boxes(self, values: list[float], size: tuple[int, int], location: str) -> list[list[float]]:
        """Converts the values of a `BBoxFeature`, in its `bbox_format`, to xyxy in zero-based pixels."""
        boxes = np.reshape(values, (-1, 4))
        if not np.isfinite(boxes).all():
            raise UserError(f"{location} has a box that is not finite.")
        bbox_format = self._schema.box.connector.bbox_format
        if bbox_format is None and (boxes > labels.MAX_NORMALIZED_COORDINATE).any():
            raise UserError(f"{location} has boxes in pixels, in an unknown order. Set the BBoxFeature's bbox_format.")
        # Datasets of old TFDS versions record no format.
        format_name = "REL_YXYX" if bbox_format is None else bbox_format.value
        if format_name.endswith("YXYX"):
            boxes = boxes[:, [1, 0, 3, 2]]
        if format_name == "XYWH":
            boxes[:, 2:] += boxes[:, :2]
        if format_name.startswith("REL_"):
            boxes = boxes * np.array([size * 2])
        boxes = boxes.round(3)  # Recovers the pixel values that the float32 fractions were computed from.
        if self._convention.is_one_based:
            boxes[:, :2] -= 1
        if self._convention.has_bottom_origin:
            boxes[:, [3, 1]] = size[1] - boxes[:, [1, 3]]
        return boxes.tolist()
