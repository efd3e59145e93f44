"""Access to Google Cloud Storage. The client library retries each request and verifies each transfer's checksum."""

import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from yolo_jax.errors import UserError
from yolo_jax.runtime.storage import atomic_write

URL_PREFIX = "gs://"
RETRY_TIMEOUT_SECONDS = 300.0


class GenerationMismatchError(Exception):
    """A conditional write or delete failed, because another client has changed the object."""


class BucketDirectory:
    """The objects under a gs:// URL. Object names are relative to it, with forward slashes.

    Every method raises OSError if a request still fails after `RETRY_TIMEOUT_SECONDS`.

    Attributes:
      url: The directory's URL, with no trailing slash.
    """

    def __init__(self, url: str) -> None:
        if not all(map(importlib.util.find_spec, ("google", "google.cloud", "google.cloud.storage"))):
            raise UserError(f"{url} needs the Cloud Storage client. Install it with: pip install google-cloud-storage")
        from google.cloud import storage

        self.url = url.rstrip("/")
        bucket_name, _, self._prefix = f"{self.url}/".removeprefix(URL_PREFIX).partition("/")
        self._retry = storage.retry.DEFAULT_RETRY.with_timeout(RETRY_TIMEOUT_SECONDS)
        with self._translate_errors():
            self._bucket = storage.Client(project=None).bucket(bucket_name)

    def list_names(self, prefix: str = "") -> list[str]:
        """Returns the object names that start with `prefix`, at any depth."""
        with self._translate_errors():
            blobs = self._bucket.list_blobs(prefix=self._prefix + prefix, retry=self._retry)
            return [blob.name.removeprefix(self._prefix) for blob in blobs if not blob.name.endswith("/")]

    def read(self, name: str) -> bytes | None:
        """Returns the content of the object `name`, or None if it does not exist."""
        from google.api_core.exceptions import NotFound

        with self._translate_errors(), contextlib.suppress(NotFound):
            return bytes(self._get_blob(name).download_as_bytes(retry=self._retry))
        return None

    def download(self, name: str, path: Path) -> None:
        """Copies the object `name` to the local file `path`, atomically."""
        with self._translate_errors(), atomic_write(path) as temporary_path:
            self._get_blob(name).download_to_filename(temporary_path, retry=self._retry)

    def upload(self, path: Path, name: str) -> None:
        """Copies the local file `path` to the object `name`."""
        with self._translate_errors():
            self._get_blob(name).upload_from_filename(path, retry=self._retry)

    def get_generation(self, name: str) -> int:
        """Returns the generation number of the object `name`, which every write changes, or 0 if it does not exist."""
        with self._translate_errors():
            blob = self._bucket.get_blob(self._prefix + name, retry=self._retry)
        return int(blob.generation) if blob else 0

    def write(self, name: str, data: bytes, if_generation: int | None = None) -> int:
        """Writes `data` to the object `name`, and returns its new generation number.

        Raises:
          GenerationMismatchError: If `if_generation` is given and is not the object's generation number.
        """
        blob = self._get_blob(name)
        with self._translate_errors():
            blob.upload_from_string(data, if_generation_match=if_generation, retry=self._retry)
        return int(blob.generation)

    def delete(self, name: str, if_generation: int | None = None) -> None:
        """Deletes the object `name`, if it exists. `if_generation` is as in `write`."""
        from google.api_core.exceptions import NotFound

        with self._translate_errors(), contextlib.suppress(NotFound):
            self._get_blob(name).delete(if_generation_match=if_generation, retry=self._retry)

    def _get_blob(self, name: str) -> Any:
        return self._bucket.blob(self._prefix + name)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        from google.api_core.exceptions import GoogleAPIError, PreconditionFailed
        from google.auth.exceptions import GoogleAuthError
        from google.cloud.storage.exceptions import DataCorruption

        try:
            yield
        except PreconditionFailed as error:
            raise GenerationMismatchError from error
        except (GoogleAPIError, GoogleAuthError, DataCorruption) as error:
            raise OSError(f"{self.url} could not be reached ({str(error)[:300]}). Try again.") from error
