"""Finds a prepared TFDS dataset, or downloads and prepares it as ArrayRecord files."""

import contextlib
import fnmatch
import importlib.util
import json
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import tensorflow_datasets as tfds

from yolo_jax.data.files import File
from yolo_jax.data.formats.tfds_storage import LocalStorage, open_storage
from yolo_jax.data.formats.tfds_voc import Voc
from yolo_jax.data.formats.voc_archives import summarize_error
from yolo_jax.errors import UserError
from yolo_jax.runtime.bucket import URL_PREFIX

logger = logging.getLogger(__name__)

# Datasets are prepared in this subdirectory, so that `tfds.load` still finds its own TFRecord copy, or prepares one.
ARRAY_RECORD_DIRECTORY = PurePosixPath("array_record")
VERSION_PATTERN = re.compile(r"\d+\.\d+\.\d+")
FEATURE_CLASS_PATTERN = re.compile(r'"(?:pythonClassName|python_class_name|type)"\s*:\s*"([^"]+)\.\w+"')


class DatasetName(NamedTuple):
    """The parts of "name/config:version". `config` and `version` are "" if they are not given."""

    name: str
    config: str
    version: str

    def __str__(self) -> str:
        return self.name + (f"/{self.config}" if self.config else "") + (f":{self.version}" if self.version else "")


def load_builder(source: str | Path) -> Any:
    """Returns a read-only builder for a dataset, which is first downloaded and prepared if necessary.

    A prepared dataset is opened from its files alone, since many builders import TensorFlow when they are constructed.

    Args:
      source: A TFDS name, which is looked up in `TFDS_DATA_DIR`, or the directory or gs:// URL of a prepared dataset.

    Returns:
      A `tfds.core.DatasetBuilder` whose files are on the local disk.

    Raises:
      UserError: If the dataset does not exist, is ambiguous, or cannot be prepared or opened.
    """
    if isinstance(source, Path) or source.startswith(URL_PREFIX):
        storage = open_storage(source)
        return _open_directory(storage.fetch_dataset(_select_only_dataset(storage)))
    name_and_config, _, version = source.partition(":")
    name, _, config = name_and_config.partition("/")
    storage = open_storage()
    dataset_name = _apply_defaults(DatasetName(name, config, version), storage)
    directory = _find_prepared_dataset(dataset_name, storage)
    if directory is None:
        return _open_directory(_prepare_dataset(dataset_name, storage))
    logger.info("data: reading %s/%s", storage.location, directory)
    return _open_directory(storage.fetch_dataset(directory))


def _select_only_dataset(storage: LocalStorage) -> PurePosixPath:
    """Returns the root of `storage` if it is a prepared dataset, or else the latest version of its only dataset."""
    directories = storage.list_datasets(PurePosixPath())
    if PurePosixPath() in directories:
        return PurePosixPath()
    directories = [directory for directory in directories if VERSION_PATTERN.fullmatch(directory.name)]
    if len({directory.parent for directory in directories}) != 1:
        contents = ", ".join(sorted(map(str, directories))[:10]) or "none"
        raise UserError(
            f"{storage.location} must be the directory of one prepared TFDS dataset, such as NAME/CONFIG/VERSION. "
            f"The datasets in it: {contents}."
        )
    return _select_latest(directories)


def _select_latest(directories: Sequence[PurePosixPath]) -> PurePosixPath:
    """Returns the first of the directories with the highest version."""
    return max(directories, key=lambda directory: tfds.core.Version(directory.name))


def _apply_defaults(dataset_name: DatasetName, storage: LocalStorage) -> DatasetName:
    """Fills in the default config, and the current version of a user's own builder."""
    name, config, version = dataset_name
    try:
        builder_class = tfds.builder_cls(name)
    except tfds.core.DatasetNotFoundError, ImportError:
        for root in (ARRAY_RECORD_DIRECTORY, PurePosixPath()):
            metadata = None if config else storage.read_file(root / name / ".config" / "metadata.json")
            if metadata:
                config = json.loads(metadata).get("default_config_name", "")
        return DatasetName(name, config, version)
    if not config and builder_class.BUILDER_CONFIGS:
        config = builder_class.default_builder_config.name
    # Any prepared version of TFDS's own datasets is used, but users raise their builder's version to prepare it again.
    if not version and not builder_class.__module__.startswith(f"{tfds.__name__}."):
        config_version = getattr(builder_class.builder_configs.get(config), "version", None)
        version = str(config_version or builder_class.VERSION or "")
    return DatasetName(name, config, version)


def _find_prepared_dataset(dataset_name: DatasetName, storage: LocalStorage) -> PurePosixPath | None:
    """Returns the directory of the latest matching version, in any file format."""
    name, config, version = dataset_name
    matches = []
    other_configs = set()
    for root in (ARRAY_RECORD_DIRECTORY, PurePosixPath()):
        for directory in storage.list_datasets(root / name):
            if not VERSION_PATTERN.fullmatch(directory.name):  # An interrupted preparation.
                continue
            if directory.parent != root / name / config:
                other_configs.add(f"{name}/{directory.parent.name}")
            elif not version or fnmatch.fnmatchcase(directory.name, version):
                matches.append(directory)
    if matches:
        return _select_latest(matches)
    if other_configs and not config:
        raise UserError(f"{dataset_name} has no default config. Pass one of: {', '.join(sorted(other_configs))}.")
    return None


def _prepare_dataset(dataset_name: DatasetName, storage: LocalStorage) -> Path:
    _construct_builder(dataset_name, storage)  # An unknown name is rejected before any directory is created.
    if not importlib.util.find_spec("array_record"):
        raise UserError(f"Preparing {dataset_name} needs array-record: pip install array-record, or pass --data=PATH.")
    with storage.lock():
        # Another process may have finished it while this one waited for the lock.
        directory = _find_prepared_dataset(dataset_name, storage)
        if directory is None:
            builder = _construct_builder(dataset_name, storage)
            logger.info("data: preparing %s in %s", dataset_name, builder.data_dir)
            download_config = tfds.download.DownloadConfig(try_download_gcs=False)
            with _translate_preparation_errors(dataset_name):
                builder.download_and_prepare(
                    download_dir=storage.local_root / "downloads", download_config=download_config
                )
            return storage.store_dataset(ARRAY_RECORD_DIRECTORY / builder.info.full_name)
    return storage.fetch_dataset(directory)


def _construct_builder(dataset_name: DatasetName, storage: LocalStorage) -> Any:
    name, config, version = dataset_name
    with _translate_preparation_errors(dataset_name):
        try:
            builder_class = Voc if name == "voc" else tfds.builder_cls(name)
        except tfds.core.DatasetNotFoundError as error:
            raise UserError(
                f"{dataset_name} is neither an existing path, nor a TFDS dataset such as voc/2007, "
                f"nor prepared in {storage.location}."
            ) from error
        return builder_class(
            config=config or None,
            version=version or None,
            data_dir=storage.local_root / ARRAY_RECORD_DIRECTORY,
            file_format=tfds.core.FileFormat.ARRAY_RECORD,
        )


@contextlib.contextmanager
def _translate_preparation_errors(dataset_name: DatasetName) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # TFDS propagates the errors of whatever a builder calls.
        raise UserError(
            f"TFDS could not download and prepare {dataset_name} ({summarize_error(error)}).",
            f"Prepare it with `tfds build {dataset_name}`. That may need TensorFlow; reading it does not.",
        ) from error


def _open_directory(directory: Path) -> Any:
    # TFDS imports any module that features.json names, and a dataset must not cause code to run.
    features_file = File.from_path(directory / "features.json")
    for module_name in FEATURE_CLASS_PATTERN.findall(features_file.read_text()):
        if not module_name.startswith(f"{tfds.__name__}.core.features.") and module_name not in sys.modules:
            raise UserError(
                f"{features_file} uses a custom feature class from {module_name}. Import that module first."
            )
    try:
        return tfds.builder_from_directory(directory)
    except Exception as error:  # TFDS propagates the errors of its JSON and protobuf parsers.
        raise UserError(f"{directory} cannot be opened as a TFDS dataset ({summarize_error(error)}).") from error
