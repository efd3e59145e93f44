"""Finds the image, box and label features in a TFDS dataset's feature tree."""

import dataclasses
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow_datasets as tfds

from yolo_jax.errors import UserError

LABEL_NAMES = (
    "label", "labels", "label_name", "type", "category", "class", "classes", "class_name", "class_id", "category_id",
)  # fmt: skip
DIFFICULT_NAMES = ("is_difficult", "difficult")
CROWD_NAMES = ("is_crowd", "iscrowd", "is_group_of")


class Feature(NamedTuple):
    """A leaf of the feature tree.

    Attributes:
      key: Its key in a record, such as "objects/bbox".
      connector: Its `tfds.features.FeatureConnector`.
      rank: The number of `Sequence`s that enclose it: 0 for a value per image, 1 for a value per object.
    """

    key: str
    connector: Any
    rank: int

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def group(self) -> str:
        return posixpath.dirname(self.key)


@dataclasses.dataclass(frozen=True)
class DetectionSchema:
    """The features of a detection dataset.

    `label` is a per-image or per-object feature, or None if the dataset has one class.
    """

    image: Feature
    box: Feature
    label: Feature | None
    difficult: Feature | None
    crowd: Feature | None


def find_detection_schema(source: str, feature_tree: Any) -> DetectionSchema:
    """Identifies the features by their types and, where several have one type, by their names.

    Args:
      source: The dataset, for messages.
      feature_tree: Its `info.features`.

    Returns:
      The schema.

    Raises:
      UserError: If there is no image or `BBoxFeature`, or the choice is ambiguous.
    """
    features = list(_flatten_features(feature_tree))
    box_features = [feature for feature in _filter_by_type(features, tfds.features.BBoxFeature) if feature.rank <= 1]
    bbox_features = [feature for feature in box_features if feature.name == "bbox"]
    box = _select_feature(source, "BBoxFeature", bbox_features or box_features, ["objects/bbox"])
    siblings = [feature for feature in features if (feature.group, feature.rank) == (box.group, box.rank)]
    return DetectionSchema(
        image=_find_image(source, features),
        box=box,
        label=_find_label(source, box, siblings, features),
        difficult=_find_by_name(siblings, DIFFICULT_NAMES),
        crowd=_find_by_name(siblings, CROWD_NAMES),
    )


def find_classification_schema(source: str, feature_tree: Any) -> tuple[Feature, Feature]:
    """Returns the image feature and the label feature. Arguments and errors are as in `find_detection_schema`."""
    features = [feature for feature in _flatten_features(feature_tree) if feature.rank == 0]
    class_labels = _filter_by_type(features, tfds.features.ClassLabel)
    return _find_image(source, features), _select_feature(source, "ClassLabel", class_labels, LABEL_NAMES)


def _flatten_features(connector: Any, key: str = "", rank: int = 0) -> Iterator[Feature]:
    if isinstance(connector, tfds.features.Sequence) and not isinstance(connector, tfds.features.Video):
        yield from _flatten_features(connector.feature, key, rank + 1)
    elif isinstance(connector, tfds.features.FeaturesDict):
        for name, child in sorted(connector.items()):
            yield from _flatten_features(child, posixpath.join(key, name), rank)
    else:
        yield Feature(key, connector, rank)


def _find_image(source: str, features: Sequence[Feature]) -> Feature:
    images = [feature for feature in _filter_by_type(features, tfds.features.Image) if feature.rank == 0]
    return _select_feature(source, "Image", images, ["image"])


def _find_label(source: str, box: Feature, siblings: Sequence[Feature], features: Sequence[Feature]) -> Feature | None:
    """Returns the per-box label feature if there is one, otherwise the per-image label feature, otherwise None."""
    class_labels = _filter_by_type(siblings, tfds.features.ClassLabel)
    text_or_integer_features = [
        feature
        for feature in _filter_by_type(siblings, tfds.features.Tensor)
        if feature.connector.shape == () and not np.issubdtype(feature.connector.np_dtype, np.floating)
    ]
    label = _find_by_name(class_labels, LABEL_NAMES) or _find_by_name(text_or_integer_features, LABEL_NAMES)
    if label is None and class_labels:
        label = _select_feature(source, "ClassLabel", class_labels, [posixpath.join(box.group, LABEL_NAMES[0])])
    image_labels = [feature for feature in _filter_by_type(features, tfds.features.ClassLabel) if feature.rank == 0]
    return label or _find_by_name(image_labels, LABEL_NAMES)


def _select_feature(
    source: str, type_name: str, candidates: Sequence[Feature], preferred_keys: Sequence[str]
) -> Feature:
    if not candidates:
        raise UserError(f"The TFDS dataset {source} has no {type_name} feature that can be used.")
    if len(candidates) == 1:
        return candidates[0]
    candidates_by_key = {feature.key: feature for feature in candidates}
    for key in preferred_keys:
        if key in candidates_by_key:
            return candidates_by_key[key]
    raise UserError(
        f"The TFDS dataset {source} has several {type_name} features ({', '.join(candidates_by_key)}). "
        f"Rename the intended feature to {preferred_keys[0]!r}."
    )


def _filter_by_type(features: Sequence[Feature], connector_class: type) -> list[Feature]:
    return [feature for feature in features if isinstance(feature.connector, connector_class)]


def _find_by_name(features: Sequence[Feature], names: Sequence[str]) -> Feature | None:
    return next((feature for name in names for feature in features if feature.name == name), None)
