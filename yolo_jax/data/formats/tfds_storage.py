"""A TFDS data directory, on the local disk or in a Cloud Storage bucket."""

import hashlib
import logging
import os
import shutil
from pathlib import Path, PurePosixPath

import filelock

from yolo_jax.runtime.bucket import URL_PREFIX, BucketDirectory
from yolo_jax.runtime.cache import get_cache_directory
from yolo_jax.runtime.console import show_progress
from yolo_jax.runtime.paths import parse_path

logger = logging.getLogger(__name__)

INFO_FILE_NAME = "dataset_info.json"


class LocalStorage:
    """A local data directory, whose datasets are read in place.

    Attributes:
      location: The directory, for messages.
      local_root: The directory in which datasets are downloaded and prepared.
    """

    def __init__(self, root: Path) -> None:
        self.location = str(root)
        self.local_root = root

    def list_datasets(self, prefix: PurePosixPath) -> list[PurePosixPath]:
        """Returns the directories of the prepared datasets at `prefix`, prefix/VERSION and prefix/CONFIG/VERSION."""
        patterns = (INFO_FILE_NAME, f"*/{INFO_FILE_NAME}", f"*/*/{INFO_FILE_NAME}")
        info_files = (path for pattern in patterns for path in (self.local_root / prefix).glob(pattern))
        return [PurePosixPath(*path.parent.relative_to(self.local_root).parts) for path in info_files]

    def read_file(self, name: PurePosixPath) -> bytes | None:
        """Returns the contents of a file, or None if it does not exist."""
        path = self.local_root / name
        return path.read_bytes() if path.is_file() else None

    def fetch_dataset(self, directory: PurePosixPath) -> Path:
        """Returns the local path of a prepared dataset."""
        return self.local_root / directory

    def store_dataset(self, directory: PurePosixPath) -> Path:
        """Stores a dataset that was just prepared under `local_root`, and returns its local path."""
        return self.local_root / directory

    def lock(self) -> filelock.BaseFileLock:
        """Returns a lock that keeps the processes that share `local_root` from preparing a dataset simultaneously."""
        self.local_root.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(self.local_root / ".yolo_jax.lock")


class BucketStorage(LocalStorage):
    """A data directory in a bucket. A dataset is copied to the cache once, since training reads records at random."""

    def __init__(self, url: str) -> None:
        self._bucket = BucketDirectory(url)
        super().__init__(get_cache_directory() / "tfds" / _hash_name(self._bucket.url))
        self.location = self._bucket.url

    def list_datasets(self, prefix: PurePosixPath) -> list[PurePosixPath]:
        names = map(PurePosixPath, self._bucket.list_names(_format_prefix(prefix)))
        return [name.parent for name in names if name.name == INFO_FILE_NAME]

    def read_file(self, name: PurePosixPath) -> bytes | None:
        return self._bucket.read(str(name))

    def fetch_dataset(self, directory: PurePosixPath) -> Path:
        with self.lock():
            copy_directory = self._get_copy_directory(directory)
            names = map(PurePosixPath, self._bucket.list_names(_format_prefix(directory)))
            missing_names = [
                name for name in names if name.parent == directory and not (copy_directory / name.name).exists()
            ]
            if missing_names:
                logger.info("data: copying %s/%s to %s", self.location, directory, copy_directory)
            for name in show_progress(missing_names, "copying"):
                self._bucket.download(str(name), copy_directory / name.name)
        return copy_directory

    def store_dataset(self, directory: PurePosixPath) -> Path:
        prepared_directory = self.local_root / directory
        # The info file marks a dataset as complete, so it is uploaded last.
        paths = sorted(filter(Path.is_file, prepared_directory.iterdir()), key=lambda path: path.name == INFO_FILE_NAME)
        try:
            for path in show_progress(paths, "uploading"):
                self._bucket.upload(path, str(directory / path.name))
        except OSError as error:
            logger.warning("note: %s was not uploaded, and is only on this machine: %s", directory, error)
            return prepared_directory
        return prepared_directory.rename(self._get_copy_directory(directory))

    def _get_copy_directory(self, directory: PurePosixPath) -> Path:
        """Returns the cache directory for the dataset's current generation, and deletes copies of earlier ones."""
        generation = str(self._bucket.get_generation(str(directory / INFO_FILE_NAME)))
        parent = self.local_root / "copies" / _hash_name(str(directory))
        parent.mkdir(parents=True, exist_ok=True)
        for copy_directory in parent.iterdir():
            if copy_directory.name != generation:
                shutil.rmtree(copy_directory)
        return parent / generation


def open_storage(location: str | Path | None = None) -> LocalStorage:
    """Returns the storage at a path or a gs:// URL. The default is `TFDS_DATA_DIR`, or else TFDS's own default."""
    location = location or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    if isinstance(location, str) and location.startswith(URL_PREFIX):
        return BucketStorage(location)
    return LocalStorage(parse_path(location))


def _format_prefix(directory: PurePosixPath) -> str:
    return "".join(f"{part}/" for part in directory.parts)


def _hash_name(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]
