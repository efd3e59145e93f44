"""A lock for a directory in a bucket: an object that its holder renews with conditional writes."""

import contextlib
import logging
import threading
import time
import uuid
from typing import Self

from yolo_jax.runtime.bucket import BucketDirectory, GenerationMismatchError

logger = logging.getLogger(__name__)

LEASE_NAME = ".lease"
RENEWAL_INTERVAL_SECONDS = 10.0
MISSED_RENEWALS_UNTIL_EXPIRY = 3


class Lease:
    """A context manager that holds the lease. Entering it raises `GenerationMismatchError` if another process does.

    Attributes:
      is_lost: Whether another process has taken the lease since it was acquired.
    """

    def __init__(self, directory: BucketDirectory) -> None:
        self._directory = directory
        self._token = uuid.uuid4().hex.encode()
        self._generation = 0
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)
        self.is_lost = False

    def __enter__(self) -> Self:
        observed_generation = self._directory.get_generation(LEASE_NAME)
        if observed_generation:
            # A lease whose generation stops changing has expired. This test needs no synchronized clocks.
            expiry_seconds = MISSED_RENEWALS_UNTIL_EXPIRY * RENEWAL_INTERVAL_SECONDS
            logger.warning("%s is locked; waiting %.0f s for the lock to expire", self._directory.url, expiry_seconds)
            time.sleep(expiry_seconds)
            is_released = not self._directory.get_generation(LEASE_NAME)
            self._generation = 0 if is_released else observed_generation
        self._write_token()
        self._renewal_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewal_thread.join()
        with contextlib.suppress(GenerationMismatchError, OSError):  # Another process holds it, or it will expire.
            self._directory.delete(LEASE_NAME, self._generation)

    def _write_token(self) -> None:
        try:
            self._generation = self._directory.write(LEASE_NAME, self._token, self._generation)
        except GenerationMismatchError:  # The cause may be this process's own write, if its response was lost.
            generation = self._directory.get_generation(LEASE_NAME)
            if self._directory.read(LEASE_NAME) != self._token:
                raise
            self._generation = generation

    def _renew_until_released(self) -> None:
        while not self.is_lost and not self._released.wait(RENEWAL_INTERVAL_SECONDS):
            try:
                self._write_token()
            except GenerationMismatchError:
                self.is_lost = True
            except OSError:
                pass  # The next renewal may succeed.
