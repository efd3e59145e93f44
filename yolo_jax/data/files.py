"""The files of a dataset, on disk or inside uncompressed tar archives, which are read without extraction."""

import contextlib
import dataclasses
import json
import logging
import os
import posixpath
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Self

from yolo_jax import limits
from yolo_jax.errors import UserError

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".avif", ".heic", ".heif")


@dataclasses.dataclass(frozen=True, slots=True)
class File:
    """A file on disk, or a member of a tar archive. Every read method raises `UserError` if it cannot be read.

    Attributes:
      name: The path relative to the dataset's root.
      path: The path on disk of the file, or of its archive.
      span: The byte offset and size of an archive member.
      cached_directory: `name.parent`, shared by a directory's files. Creating and hashing it for each file would
        take a third of the time of reading labels.
      broken_link_target: If the file is a link whose target does not exist, that target.
      header_offset: The byte offset of an archive member's header. It distinguishes links that share a `span`.
    """

    name: PurePosixPath = dataclasses.field(compare=False)
    path: str
    span: tuple[int, int] | None = None
    cached_directory: PurePosixPath | None = dataclasses.field(default=None, compare=False, repr=False)
    broken_link_target: str | None = dataclasses.field(default=None, compare=False, repr=False)
    header_offset: int = dataclasses.field(default=0, repr=False)

    @classmethod
    def from_path(cls, path: str | Path) -> Self:
        return cls(PurePosixPath(Path(path).name), str(path), broken_link_target=_get_broken_link_target(path))

    def __str__(self) -> str:
        return f"{self.name} in {self.path}" if self.span else self.path

    def __fspath__(self) -> str:
        if self.span:
            raise UserError(f"{self} is an archive member and has no path. Pass the object itself to yj.read_image.")
        return self.path

    @property
    def directory(self) -> PurePosixPath:
        return self.name.parent if self.cached_directory is None else self.cached_directory

    @property
    def suffix(self) -> str:
        return self.name.suffix.lower()

    def get_size(self) -> int:
        with self._open() as (_, size):
            return size

    def validate_size(self, max_bytes: int) -> None:
        self._validate_size(max_bytes, self.get_size())

    def read(self, max_bytes: int = limits.MAX_IMAGE_BYTES) -> bytes:
        """Returns the contents. A file of more than `max_bytes` is rejected before it is read."""
        with self._open() as (stream, size):
            self._validate_size(max_bytes, size)
            return stream.read(size)

    def read_text_prefix(self, byte_count: int = 1 << 14) -> bytes:
        """Returns the first `byte_count` bytes for format detection, without UTF-16's zero bytes or a BOM."""
        with self._open() as (stream, size):
            data = stream.read(min(byte_count, size))
        return data.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")

    def read_text(self, max_bytes: int = limits.MAX_LABEL_BYTES) -> str:
        return self.decode_text(self.read(max_bytes))

    def read_lines(self, max_bytes: int = limits.MAX_LABEL_BYTES) -> Iterator[tuple[int, str]]:
        """Returns the line number and the stripped text of each non-blank line."""
        numbered_lines = enumerate(self.read_text(max_bytes).splitlines(), 1)
        return ((line_number, line.strip()) for line_number, line in numbered_lines if line.strip())

    def decode_text(self, data: bytes, encoding: str | None = None) -> str:
        """Decodes this file's `data`, as UTF-8 or UTF-16 unless `encoding` is given."""
        try:
            return data.decode(encoding or json.detect_encoding(data))
        except (UnicodeError, LookupError) as error:
            raise UserError(f"{self} is not text in {encoding or 'UTF-8 or UTF-16'}. Save it as UTF-8.") from error

    def describe_broken_link(self) -> str:
        return (
            f"{self} is a link to {self.broken_link_target}, which does not exist. "
            "Fetch the data (dvc pull, git annex get), or remove the link."
        )

    def _validate_size(self, max_bytes: int, size: int) -> None:
        limits.validate_limit(max_bytes, size, f"{self}: the size in bytes")

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[BinaryIO, int]]:
        """Yields a stream positioned at the first byte, and the size in bytes."""
        if self.broken_link_target is not None:
            raise UserError(self.describe_broken_link())
        try:
            with open(self.path, "rb") as stream:
                offset, size = self.span or (0, os.fstat(stream.fileno()).st_size)
                stream.seek(offset)
                yield stream, size
        except OSError as error:
            raise UserError(f"{self} cannot be read: {error.strerror}.") from error


def list_files(root: Path) -> list[File]:
    """Lists the files under a directory, recursively and in name order.

    Hidden files are skipped. Symbolic links are followed, except into a cycle. A broken link is listed, with its
    `broken_link_target`, so that the caller can report it.

    Args:
      root: The directory.

    Returns:
      The files, named relative to `root`.

    Raises:
      UserError: If directories are nested more deeply than the limit.
    """

    def walk_directory(path: str, name: PurePosixPath, ancestors: tuple[str, ...]) -> Iterator[File]:
        real_path = os.path.realpath(path)
        if real_path in ancestors:
            return
        limits.validate_limit(limits.MAX_NESTING_DEPTH, len(ancestors), f"{path}: the directory depth")
        with os.scandir(path) as scan:
            entries = sorted((entry for entry in scan if not _is_hidden(entry.name)), key=lambda entry: entry.name)
        for entry in entries:
            broken_link_target = _get_broken_link_target(entry.path) if entry.is_symlink() else None
            if broken_link_target is not None or entry.is_file():
                yield File(name / entry.name, entry.path, None, name, broken_link_target)
            elif entry.is_dir():
                yield from walk_directory(entry.path, name / entry.name, (*ancestors, real_path))
            else:
                logger.warning("note: %s is not a regular file: skipped", entry.path)

    return list(walk_directory(str(root), PurePosixPath(), ()))


def list_archive_members(archive: Path) -> list[File]:
    """Lists the files in an uncompressed tar archive, in name order, without hidden ones.

    Nothing is extracted, and links are resolved within the archive, so no member name reaches the file system.

    Args:
      archive: The path of the archive.

    Returns:
      The members, each with its `span`.

    Raises:
      UserError: If the archive is compressed, corrupt or truncated.
    """
    try:
        with archive.open("rb") as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            members = tar.getmembers()
            _validate_archive_end(stream, members)
            has_end_marker = _has_end_marker(stream, members)
    except (tarfile.TarError, ValueError, OverflowError, MemoryError) as error:
        raise UserError(
            f"{archive} is not a complete, uncompressed tar archive ({error}). Download it again."
        ) from error
    if not has_end_marker:
        logger.warning(
            "note: %s has no end marker. If it is truncated, all files after the first %d are lost.",
            archive,
            len(members),
        )
    members_by_name = {posixpath.normpath(member.name): member for member in members}
    files = []
    for member in members:
        name = PurePosixPath(member.name)
        if member.isdir() or any(_is_hidden(part) for part in name.parts if part != ".."):
            continue
        target = _resolve_archive_link(member, members_by_name)
        if target is None:
            files.append(File(name, str(archive), (member.offset, 0), broken_link_target=member.linkname))
        elif not target.isreg() or ".." in name.parts:
            logger.warning("note: %s in %s is not a regular file inside the archive: skipped", name, archive)
        else:
            files.append(File(name, str(archive), (target.offset_data, target.size), header_offset=member.offset))
    return sorted(files, key=lambda file: file.name.parts)


def is_tar_header(block: bytes) -> bool:
    """Returns whether `block` starts with a tar member header that has a valid checksum."""
    try:
        tarfile.TarInfo.frombuf(block[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def _get_data_end_offset(members: list[tarfile.TarInfo]) -> int:
    """Returns the byte offset at which the last member's data ends, before its padding."""
    if not members:
        return 0
    last_member = members[-1]
    return last_member.offset_data + (last_member.size if last_member.isreg() else 0)


def _has_end_marker(stream: BinaryIO, members: list[tarfile.TarInfo]) -> bool:
    """Returns whether any bytes follow the last member's padding. `_validate_archive_end` checks that they are zero."""
    end_offset = _get_data_end_offset(members)
    return stream.seek(0, os.SEEK_END) > end_offset + -end_offset % tarfile.BLOCKSIZE


def _validate_archive_end(stream: BinaryIO, members: list[tarfile.TarInfo]) -> None:
    """Raises `TarError` if a member is lost or unreadable.

    `tarfile` treats an invalid header, such as one with a negative size, as the end of the archive.
    """
    for member in members:
        if member.issparse():
            raise tarfile.TarError(f"{member.name} is stored as a sparse file")
    end_offset = _get_data_end_offset(members)
    padding_size = -end_offset % tarfile.BLOCKSIZE
    stream.seek(end_offset)
    trailer = stream.read(padding_size + tarfile.BLOCKSIZE)
    if len(trailer) < padding_size or any(trailer):
        raise tarfile.TarError(f"it is corrupt or truncated at byte {end_offset:,}")
    while block := stream.read(tarfile.BLOCKSIZE):
        if is_tar_header(block):
            raise tarfile.TarError("more members follow its end marker, as when archives are concatenated")
        if any(block):
            break


def _resolve_archive_link(
    member: tarfile.TarInfo, members_by_name: dict[str, tarfile.TarInfo]
) -> tarfile.TarInfo | None:
    """Returns the member that `member` links to, `member` itself if it is not a link, or None for a broken link."""
    for _ in range(limits.MAX_NESTING_DEPTH):
        if not (member.issym() or member.islnk()):
            return member
        base_directory = posixpath.dirname(member.name) if member.issym() else ""
        target_name = posixpath.normpath(posixpath.join(base_directory, member.linkname))
        if target_name not in members_by_name:
            return None
        member = members_by_name[target_name]
    return None


def _get_broken_link_target(path: str | Path) -> str | None:
    return os.readlink(path) if os.path.islink(path) and not os.path.exists(path) else None


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
