"""Matches a dataset's class names to a model's."""

import dataclasses
import difflib
import logging
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from yolo_jax.data.samples import Split
from yolo_jax.errors import UserError, format_suggestion
from yolo_jax.ops.class_names import lookup_by_class_name, match_class_names, normalize_class_name

logger = logging.getLogger(__name__)

# Normalized names that common datasets use for the same class. They are only suggested, never applied.
SYNONYMS = (
    {"aeroplane", "airplane", "plane", "aircraft"},
    {"bicycle", "bike"},
    {"diningtable", "table"},
    {"motorbike", "motorcycle"},
    {"person", "people", "pedestrian", "human"},
    {"pottedplant", "plant", "houseplant"},
    {"sofa", "couch"},
    {"tvmonitor", "tv", "television", "monitor"},
)
MIN_NAME_SIMILARITY = 0.8


def parse_class_map(option: str | None) -> dict[str, str]:
    """Parses the value of --class-map, such as "motorcycle=motorbike,tv=tvmonitor".

    Raises:
      UserError: if an entry is not DATA_CLASS=MODEL_CLASS, or a class is mapped twice.
    """
    class_map: dict[str, str] = {}
    for entry in filter(str.strip, (option or "").split(",")):
        data_name, _, model_name = map(str.strip, entry.partition("="))
        if not data_name or not model_name:
            raise UserError(f"--class-map has the entry {entry!r}. Write DATA_CLASS=MODEL_CLASS, as in tv=tvmonitor.")
        if class_map.setdefault(data_name, model_name) != model_name:
            raise UserError(f"--class-map maps {data_name!r} to both {class_map[data_name]!r} and {model_name!r}.")
    return class_map


def align_classes(split: Split, model_names: Sequence[str], class_map: Mapping[str, str] | None = None) -> Split:
    """Returns `split` with the model's class names and indices. Classes that the model lacks are appended and logged.

    Args:
      split: the split to relabel, whose labels index the dataset's class names.
      model_names: the model's class names. Letter case and spacing are ignored in matching.
      class_map: maps class names of the dataset to class names of the model. Several may map to one.

    Raises:
      UserError: if `class_map` names an unknown class, or if `split` has objects and shares no class with the model.
    """
    matches = match_class_names(split.class_names, model_names)
    for data_name, model_name in (class_map or {}).items():
        data_label = _find_class(data_name, split.class_names, "the dataset")
        matches[data_label] = _find_class(model_name, model_names, "the model")

    class_names, new_labels = list(model_names), []
    for name, match in zip(split.class_names, matches, strict=True):
        new_labels.append(len(class_names) if match is None else match)
        if match is None:
            class_names.append(name)

    unknown_names = class_names[len(model_names) :]
    if unknown_names and split.objects:
        unused_names = [model_names[label] for label in sorted(set(range(len(model_names))) - set(new_labels))]
        advice = _format_class_map_advice(unknown_names, unused_names)
        if len(unknown_names) == len(split.class_names):
            raise UserError(
                f"The model and the data have no class in common. The model: {', '.join(model_names)}. "
                f"The data: {', '.join(split.class_names)}. Train on this data first, or choose another --model. "
                f"{advice}"
            )
        logger.info(
            f"note: the model lacks these classes: {', '.join(unknown_names)}. Their objects count as missed. {advice}"
        )
    return _relabel_split(split, class_names, new_labels)


def _find_class(name: str, class_names: Sequence[str], owner: str) -> int:
    (label,) = match_class_names([name], class_names)
    if label is None:
        suggestion = format_suggestion(name, class_names) or f" Its classes: {', '.join(class_names)}."
        raise UserError(f"The class map names {name!r}, which is not a class of {owner}.{suggestion}")
    return label


def _format_class_map_advice(unknown_names: Sequence[str], unused_model_names: Sequence[str]) -> str:
    """Returns the --class-map option, filled in with the likely matches, or else with a placeholder."""
    model_names_by_key = {normalize_class_name(name): name for name in unused_model_names}
    entries = []
    for name in unknown_names:
        key = normalize_class_name(name)
        synonyms = [synonym for group in SYNONYMS if key in group for synonym in sorted(group)]
        candidates = [synonym for synonym in synonyms if synonym in model_names_by_key]
        candidates += difflib.get_close_matches(key, model_names_by_key, n=1, cutoff=MIN_NAME_SIMILARITY)
        if candidates:
            entries.append(f"{name}={model_names_by_key[candidates[0]]}")
    value = ",".join(entries) or f"{unknown_names[0]}=MODEL_CLASS"
    return f"If the model uses other names, pass class_map or --class-map={shlex.quote(value)}"


def _relabel_split(split: Split, class_names: Sequence[str], new_labels: Sequence[int]) -> Split:
    """Replaces each label `i` by `new_labels[i]`, and renames the keys of the COCO category ids to match."""
    label_table = np.array(new_labels, np.int32)
    renamed_ids_by_file: dict[int, dict[str, Any]] = {}  # The samples of one file share one mapping object.
    samples = []
    for sample in split.samples:
        category_ids = sample.coco_category_ids
        if category_ids is not None:
            if id(category_ids) not in renamed_ids_by_file:
                old_ids = lookup_by_class_name(split.class_names, category_ids)
                # Iterate in reverse, so that if several classes map to one model class, the first one's id is kept.
                pairs = reversed(list(zip(new_labels, old_ids, strict=True)))
                renamed_ids = {class_names[label]: old_id for label, old_id in pairs if old_id is not None}
                renamed_ids_by_file[id(category_ids)] = renamed_ids
            category_ids = renamed_ids_by_file[id(category_ids)]
        samples.append(dataclasses.replace(sample, labels=label_table[sample.labels], coco_category_ids=category_ids))
    return Split(split.name, tuple(class_names), samples)
