"""The local copy of a run in a bucket. Training reads the copy, so a failed transfer is not seen as corruption."""

import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from yolo_jax.runtime.bucket import BucketDirectory

CHECKPOINT_PREFIX_PATTERN = re.compile(r"checkpoints/(\d+)/")
# A bucket cannot rename a directory atomically, so this file is written last, as Orbax does in buckets.
COMMIT_MARKER = "commit_success.txt"


class BucketMirror:
    """Synchronizes a local directory with a directory in a bucket.

    Attributes:
      local: The local directory.
      remote: The directory in the bucket.
    """

    def __init__(self, local: Path, remote: BucketDirectory) -> None:
        self.local = local
        self.remote = remote
        self._synced_versions: dict[str, tuple[int, int]] = {}

    def list_checkpoint_steps(self) -> list[int]:
        """Returns the steps of the bucket's complete checkpoints, in ascending order."""
        names = self.remote.list_names("checkpoints/")
        markers = _get_commit_markers(names).intersection(names)
        return sorted(int(marker.split("/")[1]) for marker in markers)

    def download_files(self, *prefixes: str) -> None:
        """Downloads the files whose names start with one of `prefixes`."""
        for prefix in prefixes:
            for name in self.remote.list_names(prefix):
                if ".." not in name.split("/"):  # Such a name would lead out of the local directory.
                    self.remote.download(name, self.local / name)
                    self._synced_versions[name] = _get_file_version(self.local / name)

    def refresh_local_copy(self, *names: str) -> None:
        """Replaces the local copy with the bucket's checkpoints and `names`, which another machine may have updated."""
        shutil.rmtree(self.local, ignore_errors=True)
        self.download_files(*names, *(f"checkpoints/{step}/" for step in self.list_checkpoint_steps()))

    def upload_changes(self) -> None:
        """Uploads the changed files, except hidden ones, and deletes the checkpoints that the local copy lacks."""
        names = (path.relative_to(self.local).as_posix() for path in self.local.rglob("*") if path.is_file())
        versions = {name: _get_file_version(self.local / name) for name in names if "/." not in f"/{name}"}
        changed_names = {name for name, version in versions.items() if self._synced_versions.get(name) != version}
        markers = _get_commit_markers(changed_names)
        for marker in markers:
            self.remote.delete(marker)
        for name in sorted(changed_names - markers, key=_get_upload_rank):
            self.remote.upload(self.local / name, name)
        for marker in markers:
            self.remote.write(marker, b"")
        self._synced_versions = versions
        self._delete_stale_checkpoints(versions)

    def _delete_stale_checkpoints(self, local_names: Collection[str]) -> None:
        remote_names = set(filter(CHECKPOINT_PREFIX_PATTERN.match, self.remote.list_names("checkpoints/")))
        stale_names = remote_names - set(local_names) - _get_commit_markers(local_names)
        for name in sorted(stale_names, key=lambda name: not name.endswith(COMMIT_MARKER)):  # Markers first.
            self.remote.delete(name)


def _get_commit_markers(names: Iterable[str]) -> set[str]:
    """Returns the marker of each checkpoint that has a file in `names`."""
    matches = map(CHECKPOINT_PREFIX_PATTERN.match, names)
    return {match[0] + COMMIT_MARKER for match in matches if match}


def _get_upload_rank(name: str) -> int:
    """Returns a sort key that uploads the model first, then the log, then the checkpoints.

    A resumed run assumes that the log's final row has its model file, and that a checkpoint has its model and log rows.
    """
    if CHECKPOINT_PREFIX_PATTERN.match(name):
        return 2
    return 1 if name == "log.jsonl" else 0


def _get_file_version(path: Path) -> tuple[int, int]:
    stat = path.stat()
    return stat.st_mtime_ns, stat.st_size
