"""The files that configure a YOLO dataset: data.yaml, Darknet's .data file, and class lists."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import yaml

from yolo_jax import limits
from yolo_jax.data import labels
from yolo_jax.data.files import File
from yolo_jax.data.layout import DatasetFileIndex, normalize_file_name, parse_portable_path
from yolo_jax.data.split_spec import SPLIT_NAMES
from yolo_jax.errors import UserError

CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "_darknet.labels")
YAML_SUFFIXES = (".yaml", ".yml")
PREFERRED_CONFIG_STEMS = ("data", "dataset", "obj")
EMPTY_YAML_VALUES: tuple[object, ...] = ("", [], "null", "~", "None")
# A `names` or `nc` key at the start of a line (after LF or CR) or of an entry in a flow mapping.
CLASS_KEY_PATTERN = re.compile(rb"""(?m)(^|\r|[{,]\s*)["']?(names|nc)["']?\s*[:=]""")


@dataclasses.dataclass(frozen=True)
class YoloDatasetConfig:
    """The contents of a config file or a class list.

    Attributes:
      file: The file that was parsed.
      class_names: The names by class id.
      root: The `path` entry, to which `splits` are relative.
      splits: Each split's directories and image lists, as written.
      has_keypoints: Whether the values after a row's box are keypoints (`kpt_shape` is set).
    """

    file: File = dataclasses.field(compare=False)
    class_names: dict[int, str]
    root: str = ""
    splits: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    has_keypoints: bool = False

    @property
    def is_yaml(self) -> bool:
        return self.file.suffix in YAML_SUFFIXES

    @property
    def split_paths(self) -> list[str]:
        """The directories and image lists of all splits."""
        return [path for paths in self.splits.values() for path in paths]


def find_config_files(file_index: DatasetFileIndex) -> list[File]:
    """Returns the config files: the one passed as `--data`, or else those that have a `names` or `nc` key.

    Darknet .data files are searched only if no YAML file has such a key.
    """
    selected_file = file_index.selected_file
    if selected_file and selected_file.suffix != ".txt":
        return [selected_file] if selected_file.suffix in (*YAML_SUFFIXES, ".data") else []
    for suffixes in (YAML_SUFFIXES, (".data",)):
        files = file_index.get_files(*suffixes)
        config_files = [
            file for file in files if CLASS_KEY_PATTERN.search(file.read_text_prefix(limits.MAX_LABEL_BYTES))
        ]
        if config_files:
            return config_files
    return []


def find_class_lists(file_index: DatasetFileIndex) -> list[File]:
    """Returns the files with one class name per line."""
    if file_index.selected_file and file_index.selected_file.suffix == ".names":
        return [file_index.selected_file]
    text_files = file_index.get_files(".txt", ".labels")
    return [*file_index.get_files(".names"), *(file for file in text_files if is_class_list(file))]


def is_class_list(file: File) -> bool:
    """Returns whether a text file has the name of a class list."""
    return file.name.name.lower() in CLASS_LIST_NAMES


def read_config(file: File, file_index: DatasetFileIndex) -> YoloDatasetConfig:
    """Parses a YAML file, a .data file or a class list.

    Args:
      file: The file to parse.
      file_index: The dataset's files, in which the class list of a .data file is looked up.

    Returns:
      The config.

    Raises:
      UserError: If the file is invalid, or refers to a missing class list.
    """
    if file.suffix in YAML_SUFFIXES:
        return _read_yaml_config(file)
    if file.suffix == ".data":
        return _read_darknet_config(file, file_index)
    return YoloDatasetConfig(file, _read_class_list(file))


def select_primary_config(configs: Sequence[YoloDatasetConfig]) -> YoloDatasetConfig | None:
    """Returns the config nearest to the root that declares splits. Raises `UserError` if that is ambiguous."""
    candidates = [config for config in configs if config.splits]
    if not candidates:
        return None
    min_depth = min(len(config.file.name.parts) for config in candidates)
    candidates = [config for config in candidates if len(config.file.name.parts) == min_depth]
    preferred = [config for config in candidates if config.file.name.stem.lower() in PREFERRED_CONFIG_STEMS]
    primary, *others = preferred or candidates
    for other in others:
        if other != primary or other.file.directory != primary.file.directory:
            raise UserError(
                f"{primary.file} and {other.file} each describe a dataset. Pass one as --data, or both as A+B."
            )
    return primary


def compute_proximity(directory: PurePosixPath, target: PurePosixPath) -> tuple[bool, int]:
    """Returns a sort key: whether `directory` contains `target`, then their number of common leading components."""
    ancestors = (directory, *directory.parents)
    common_ancestor = next((ancestor for ancestor in ancestors if target.is_relative_to(ancestor)), PurePosixPath())
    return common_ancestor == directory, len(common_ancestor.parts)


def _read_class_list(file: File) -> dict[int, str]:
    return dict(enumerate(line for _, line in file.read_lines()))


def _read_darknet_config(file: File, file_index: DatasetFileIndex) -> YoloDatasetConfig:
    settings = {}
    for _, line in file.read_lines():
        if not line.startswith(("#", ";")):
            key, _, value = line.partition("=")
            settings[key.strip().lower()] = value.strip()
    list_name = normalize_file_name(parse_portable_path(settings.get("names", "")).name)
    class_lists = [
        candidate
        for candidate in (*file_index.files, *file_index.broken_links)
        if normalize_file_name(candidate.name.name) == list_name and candidate != file
    ]
    if not class_lists:
        raise UserError(f"{file} has names={settings.get('names')}, but that file is missing.")
    nearest_list = max(class_lists, key=lambda candidate: compute_proximity(candidate.directory, file.directory))
    splits = {SPLIT_NAMES[key]: [value] for key, value in settings.items() if key in SPLIT_NAMES}
    return YoloDatasetConfig(file, _read_class_list(nearest_list), splits=splits)


def _read_yaml_config(file: File) -> YoloDatasetConfig:
    document = _parse_yaml(file)
    settings = {str(key).lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
    class_names = _parse_class_names(file, settings)
    splits = {}
    for key, value in settings.items():
        if key not in SPLIT_NAMES or value in EMPTY_YAML_VALUES:
            continue
        paths = value if isinstance(value, list) else [value]
        if not all(isinstance(path, str) for path in paths):
            raise UserError(f"{file}: `{key}` must be a path, or a list of paths.")
        splits[SPLIT_NAMES[key]] = list(dict.fromkeys(paths))
    root = settings.get("path", "")
    return YoloDatasetConfig(file, class_names, root if isinstance(root, str) else "", splits, "kpt_shape" in settings)


def _parse_class_names(file: File, settings: dict[str, Any]) -> dict[int, str]:
    # If the file has `nc` (the class count) but no `names`, the class names come from a separate class list.
    names: Any = settings.get("names", [] if "nc" in settings else None)
    if isinstance(names, list):
        names = {str(class_id): name for class_id, name in enumerate(names)}
    is_valid = isinstance(names, dict) and all(
        class_id.isdecimal() and isinstance(name, str) and name.strip() for class_id, name in names.items()
    )
    if not is_valid:
        raise UserError(f"{file}: `names` must be a list of class names, or a mapping from ids to names.")
    return dict(sorted((int(labels.parse_float(class_id, str(file))), name) for class_id, name in names.items()))


class _ConfigLoader(yaml.CBaseLoader):
    """Builds only strings, lists and mappings, so no tag is executed and a class named "no" stays a string."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Rejects a class id with two names, of which PyYAML would keep the last."""
        names_by_id: dict[str, str] = {}
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode) and key.value.isdecimal():
                first_name = names_by_id.setdefault(key.value.lstrip("0"), value.value)
                if first_name != value.value:
                    raise yaml.YAMLError(f"id {key.value} has two names, {first_name!r} and {value.value!r}.")
        return super().construct_mapping(node, deep)


def _parse_yaml(file: File) -> Any:
    text = file.read_text()
    try:
        depth = 0
        for event_count, event in enumerate(yaml.parse(text, yaml.CBaseLoader)):
            limits.validate_limit(10 * limits.MAX_CLASSES, event_count, f"{file}: the number of entries")
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            limits.validate_limit(limits.MAX_NESTING_DEPTH, depth, f"{file}: the depth of nesting")
        return yaml.load(text, _ConfigLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from error
