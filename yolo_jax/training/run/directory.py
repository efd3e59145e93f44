"""The run directory: its files, its lock, and the checks that prevent one run from overwriting another."""

import contextlib
import hashlib
import json
import os
import shlex
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from yolo_jax.errors import UserError
from yolo_jax.ops.split_membership import SplitMembership
from yolo_jax.runtime import bucket, distributed
from yolo_jax.runtime.cache import get_cache_directory
from yolo_jax.runtime.paths import parse_path
from yolo_jax.runtime.storage import remove_temporary_files, write_text
from yolo_jax.training.config import DERIVED_KEY, flatten_config, migrate_config
from yolo_jax.training.run.checkpoints import CheckpointStore
from yolo_jax.training.run.lease import Lease
from yolo_jax.training.run.metrics import parse_log
from yolo_jax.training.run.mirror import BucketMirror
from yolo_jax.weights.run_directory import CHECKPOINTS_DIRECTORY_NAME, CONFIG_FILENAME, MODEL_FILENAME, SPLITS_FILENAME

LOG_FILENAME = "log.jsonl"
RESERVED_NAMES = {
    CONFIG_FILENAME, LOG_FILENAME, SPLITS_FILENAME, MODEL_FILENAME, CHECKPOINTS_DIRECTORY_NAME, "report", "curves.png",
}  # fmt: skip
# The entries of config.json, and groups of entries, that may change when a run resumes. The data may move, because its
# fingerprint (derived.data) is compared instead. The run's length (derived.steps) is checked separately.
MUTABLE_OPTIONS = {
    "recipe", "data", "steps", "epochs", "accumulate", "precision", "log_every", "evaluations",
    "checkpoint_every_seconds", "report", "derived.steps", "derived.overrides", "derived.custom",
    "derived.config_version", "derived.model.label_format",
}  # fmt: skip


class RunDirectory:
    """The directory of one training run. Creating this object writes nothing.

    Args:
      workdir: A local path or a gs:// URL.

    Attributes:
      path: Where the files are written: the directory itself, or the local copy of a directory in a bucket.
      log_path: The log.jsonl in `path`.
      model_path: The model file in `path`.
      checkpoints_path: The directory of checkpoints in `path`.
    """

    def __init__(self, workdir: str | os.PathLike[str]) -> None:
        location = os.fspath(workdir)
        self._mirror: BucketMirror | None = None
        self._lease: Lease | None = None
        if location.startswith(bucket.URL_PREFIX):
            remote = bucket.BucketDirectory(location)
            self.path = get_cache_directory() / "buckets" / hashlib.sha256(remote.url.encode()).hexdigest()[:16]
            self._mirror = BucketMirror(self.path, remote)
        elif "://" in location:
            raise UserError(f"{location} cannot be a run directory. Use a local path or a {bucket.URL_PREFIX} URL.")
        else:
            self.path = parse_path(location)
        self.log_path = self.path / LOG_FILENAME
        self.model_path = self.path / MODEL_FILENAME
        self.checkpoints_path = self.path / CHECKPOINTS_DIRECTORY_NAME

    def __str__(self) -> str:
        return self._mirror.remote.url if self._mirror else str(self.path)

    def list_entries(self) -> set[str]:
        """Returns the names of the top-level files and directories."""
        if self._mirror:
            return {name.split("/")[0] for name in self._mirror.remote.list_names()}
        return {path.name for path in self.path.glob("*")}

    def list_checkpoint_steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints, in ascending order."""
        if self._mirror:
            return self._mirror.list_checkpoint_steps()
        return CheckpointStore(self.checkpoints_path).list_steps()

    def has_checkpoint(self) -> bool:
        """Returns whether there is a complete checkpoint."""
        return bool(self.list_checkpoint_steps())

    def has_started(self) -> bool:
        """Returns whether a run has saved any weights here."""
        return self.has_checkpoint() or MODEL_FILENAME in self.list_entries()

    def has_finished(self, total_steps: int) -> bool:
        """Returns whether the log has reached `total_steps`. The checkpoints may have been deleted to save space."""
        if MODEL_FILENAME not in self.list_entries():
            return False
        rows, _ = parse_log(self._read_bytes(LOG_FILENAME))
        return any(row["step"] >= total_steps for row in rows)

    def validate_primary_has_latest(self) -> None:
        """Checks that the primary process sees the newest checkpoint. A restart may renumber the hosts of a TPU slice.

        This is a collective.

        Raises:
          UserError: If another host's local directory has a later checkpoint.
        """
        if distributed.get_process_count() == 1 or self._mirror:
            return
        local_step = max(self.list_checkpoint_steps(), default=0)
        steps_and_hosts = distributed.all_gather_object((local_step, socket.gethostname()))
        primary_step, primary_host = steps_and_hosts[0]
        latest_step, latest_host = max(steps_and_hosts)
        if latest_step > primary_step:
            raise UserError(
                f"{self} has reached step {latest_step} on {latest_host}, but only step {primary_step} on "
                f"{primary_host}, which is now process 0. Copy the directory there, or to a shared disk or a bucket."
            )

    def read_saved_config(self) -> dict[str, Any] | None:
        """Returns config.json, migrated to the current options, or None if no training run wrote it."""
        saved_config = self._read_json(CONFIG_FILENAME)
        return migrate_config(saved_config) if isinstance(saved_config, dict) and DERIVED_KEY in saved_config else None

    def read_split_membership(self) -> SplitMembership | None:
        """Returns the images that the run trained on and held out, or None if it recorded none.

        Raises:
          UserError: If splits.json is corrupt.
        """
        saved_config = self.read_saved_config()
        content = self._read_bytes(SPLITS_FILENAME)
        if saved_config is None or not content:
            return None
        try:
            return SplitMembership.from_dict(json.loads(content), saved_config["eval_split"])
        except ValueError as error:
            raise UserError(
                f"{self}/{SPLITS_FILENAME} is corrupt ({error}). Restore it, or delete it to discard the record of "
                "which images were held out."
            ) from error

    def fetch_model(self) -> Path:
        """Returns the local path of the model file, after downloading it if the run is in a bucket."""
        if self._mirror:
            self._mirror.download_files(MODEL_FILENAME)
        return self.model_path

    def sync_to_bucket(self) -> None:
        """Uploads the changes under `path`, if the run is in a bucket.

        Raises:
          UserError: If another process has taken over the lock.
        """
        if self._lease and self._lease.is_lost:
            raise UserError(f"Another process took over {self} while this one could not reach the bucket.")
        if self._mirror:
            self._mirror.upload_changes()

    @contextlib.contextmanager
    def acquire_run_lock(
        self, saved_config: dict[str, Any], split_membership: SplitMembership | None
    ) -> Iterator[None]:
        """Locks the directory for a run, and writes its config.json and splits.json. Other processes do nothing.

        Args:
          saved_config: The content of config.json: the resolved options, and the values under `DERIVED_KEY`.
          split_membership: The content of splits.json, if the run has one.

        Raises:
          UserError: If the directory is locked, contains a different run, or contains a file of a reserved name that no
            run wrote. Its files are then unchanged.
        """
        if not distributed.is_primary_process():
            yield
            return
        self._validate_no_foreign_files()
        with self._acquire_lock():
            if self._mirror:
                self._mirror.refresh_local_copy(CONFIG_FILENAME, LOG_FILENAME, MODEL_FILENAME)
            config_text = json.dumps(saved_config, indent=2) + "\n"
            previous_config = self.read_saved_config()
            if previous_config and self.has_started():
                self._validate_same_run(previous_config, json.loads(config_text))  # Tuples have become lists.
            write_text(self.path / CONFIG_FILENAME, config_text)
            if split_membership is not None:
                write_text(self.path / SPLITS_FILENAME, json.dumps(split_membership.to_dict()))
            remove_temporary_files(self.path)
            self.sync_to_bucket()
            yield

    def _validate_no_foreign_files(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self} is a file, not a directory. Pass another --workdir.")
        reserved_names = sorted(self.list_entries() & RESERVED_NAMES)
        if reserved_names and self.read_saved_config() is None:
            raise UserError(
                f"{self} contains {', '.join(reserved_names)}, which yolo_jax did not write. Pass another --workdir."
            )

    @contextlib.contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                if self._mirror:
                    self._lease = stack.enter_context(Lease(self._mirror.remote))
                else:
                    self.path.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(filelock.FileLock(self.path / ".lock").acquire(blocking=False))
            except filelock.Timeout, bucket.GenerationMismatchError:
                raise UserError(f"Another process is training in {self}. Stop it, or pass another --workdir.") from None
            yield

    def _validate_same_run(self, previous_config: dict[str, Any], current_config: dict[str, Any]) -> None:
        differences = _list_differences(previous_config, current_config)
        previous_steps = previous_config[DERIVED_KEY]["steps"]
        current_steps = current_config[DERIVED_KEY]["steps"]
        if current_steps < previous_steps:
            differences.append(f"steps: {previous_steps} -> {current_steps} (a run can be made longer, not shorter)")
        elif current_steps > previous_steps and not self.has_checkpoint():
            differences.append("it has no checkpoint to resume from")
        if not differences:
            return
        lines = [f"{self} contains another run:", *(f"  {difference}" for difference in differences)]
        config_path = shlex.quote(str(self.path / CONFIG_FILENAME))
        lines.append(f"Pass another --workdir, or resume with the run's original options: --config={config_path}")
        if self.model_path.exists():
            flags = f"--workdir={shlex.quote(f'{self}_next')} --config.start={shlex.quote(str(self))}"
            lines.append(f"To start a new run from its model, run the same command with: {flags}")
        raise UserError(*lines)

    def _read_json(self, name: str) -> Any:
        try:
            return json.loads(self._read_bytes(name))
        except ValueError:
            return None

    def _read_bytes(self, name: str) -> bytes:
        """Returns b"" for a missing file."""
        if self._mirror:
            return self._mirror.remote.read(name) or b""
        return (self.path / name).read_bytes() if (self.path / name).is_file() else b""


def _list_differences(previous_config: dict[str, Any], current_config: dict[str, Any]) -> list[str]:
    """Describes each change between two config.json files that makes them different runs, except for their length."""
    previous = dict(flatten_config(previous_config))
    current = dict(flatten_config(current_config))
    # A run with a time budget (`minutes`) can be resumed or extended with `steps` instead.
    mutable_options = MUTABLE_OPTIONS if current["minutes"] else MUTABLE_OPTIONS | {"minutes"}
    mutable_prefixes = tuple(f"{option}." for option in mutable_options)
    changed_names = [
        name
        for name, value in current.items()
        if previous.get(name, value) != value and not f"{name}.".startswith(mutable_prefixes)
    ]
    changed_options = [name for name in changed_names if not name.startswith(DERIVED_KEY)]
    differences = [f"{name}: {previous[name]!r} -> {current[name]!r}" for name in changed_options]
    # If no option has changed, only the data can have changed a derived value.
    if "derived.data" in changed_names or (changed_names and not changed_options):
        differences.append("its images or labels have changed")
    return differences
