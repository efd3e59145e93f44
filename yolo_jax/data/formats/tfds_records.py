"""Random access to the records of a prepared TFDS split, in ArrayRecord or TFRecord files, without TensorFlow."""

import contextlib
import dataclasses
import os
import struct
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import google_crc32c
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from yolo_jax.data.files import File
from yolo_jax.data.formats.voc_archives import summarize_error
from yolo_jax.errors import UserError
from yolo_jax.runtime.console import show_progress

type Example = dict[str, list[Any]]  # The values of each feature, by flattened key such as "objects/bbox".

# A TFRecord is: the data's length (uint64), the length's checksum (uint32), the data, the data's checksum (uint32).
TFRECORD_HEADER = struct.Struct("<QI")
TFRECORD_FOOTER = struct.Struct("<I")


class TfRecordSource:
    """A sequence of the records in TFRecord files, which are indexed once and then read in place."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._records = [record for path in paths for record in _index_tfrecords(path)]

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> bytes:
        record = self._records[index]
        payload = record.read()
        data, footer = payload[: -TFRECORD_FOOTER.size], payload[-TFRECORD_FOOTER.size :]
        if (_compute_masked_crc(data),) != TFRECORD_FOOTER.unpack(footer):
            raise UserError(f"{record.path} has a record with a wrong checksum. Prepare the dataset again.")
        return data


def _index_tfrecords(path: Path) -> Iterator[File]:
    """Yields the byte span of each record's data and footer."""
    shard = File.from_path(path)
    file_size = shard.get_size()
    with path.open("rb", buffering=0) as stream:
        while header := stream.read(TFRECORD_HEADER.size):
            length, length_crc = TFRECORD_HEADER.unpack(header.ljust(TFRECORD_HEADER.size, b"\0"))
            offset = stream.tell()
            size = length + TFRECORD_FOOTER.size
            if length_crc != _compute_masked_crc(header[:8]) or offset + size > file_size:
                raise UserError(f"{path} is corrupt or truncated at byte {offset:,}. Prepare the dataset again.")
            yield dataclasses.replace(shard, span=(offset, size))
            stream.seek(size, os.SEEK_CUR)


def _compute_masked_crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class SplitRecords:
    """The examples of one split, with images left encoded.

    Attributes:
      split: TFDS's name of the split.
      name: The dataset and the split, for messages.
    """

    def __init__(self, builder: Any, split: str) -> None:
        self.split = split
        self.name = f"{builder.info.full_name} {split}"
        self._lock = threading.Lock()  # ArrayRecord's source opens its readers lazily, without a lock.
        split_info = builder.info.splits[split]
        # Datasets of old TFDS versions record no format.
        if builder.info.available_file_formats() <= {tfds.core.FileFormat.TFRECORD}:
            self._source = TfRecordSource(map(Path, split_info.filepaths))
        else:
            with self._translate_errors():
                raw_bytes = tfds.decode.DeserializeMethod.RAW_BYTES
                self._source = builder.as_data_source(split, deserialize_method=raw_bytes)
        if len(self._source) != split_info.num_examples:
            raise UserError(
                f"{self.name} has {len(self._source):,} of its {split_info.num_examples:,} records. "
                "Prepare the dataset again."
            )

    def __getitem__(self, index: int) -> Example:
        with self._translate_errors():
            with self._lock:
                record = self._source[index]
            features = tf_example_pb2.Example.FromString(record).features.feature
        return {
            key: list(getattr(feature, feature.WhichOneof("kind") or "int64_list").value)
            for key, feature in features.items()
        }

    def read_examples(self) -> Iterator[tuple[int, Example]]:
        """Yields each record's index and example, with a progress bar."""
        for index in show_progress(range(len(self._source)), self.name):
            yield index, self[index]

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # The readers of the file formats share no exception class.
            raise UserError(f"{self.name} cannot be read ({summarize_error(error)}).") from error


@dataclasses.dataclass(frozen=True)
class RecordImage:
    """The encoded image in the feature `key` of one record."""

    records: SplitRecords
    index: int
    key: str

    def __str__(self) -> str:
        return f"{self.records.name} record {self.index}"

    def read(self) -> bytes:
        return bytes(self.records[self.index][self.key][0])
