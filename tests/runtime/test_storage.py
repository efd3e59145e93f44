import os
import subprocess
import sys

import pytest

from tests.support.factories import write_file
from yolo_jax.runtime.storage import atomic_write, write_text

BLOCKED_WRITER = """
import pathlib, sys
from yolo_jax.runtime.storage import atomic_write
use_subdirectory = sys.argv[2] == "True"
with atomic_write(pathlib.Path(sys.argv[1]), use_subdirectory=use_subdirectory) as temporary_path:
    if use_subdirectory:
        temporary_path.with_name(".tmp_of_library").touch()
    temporary_path.write_text("from the other process")
    print(flush=True)
    input()
"""


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture(params=[False, True], ids=["file", "subdirectory"])
def blocked_writer(tmp_path, request):
    """A process that is in the middle of writing other.txt, and finishes when it reads a line."""
    command = [sys.executable, "-c", BLOCKED_WRITER, tmp_path / "other.txt", str(request.param)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert len(list(tmp_path.glob(".other.txt.*"))) == 1
        yield process


def test_atomic_write_failure_retains_previous_file(tmp_path):
    path = write_file(tmp_path / "a.txt", "previous")
    with pytest.raises(UnicodeEncodeError):
        write_text(path, "not encodable: \ud800")
    assert path.read_text() == "previous"
    assert list_names(tmp_path) == ["a.txt"]


def test_atomic_write_error_names_final_path(tmp_path):
    with pytest.raises(FileNotFoundError) as raised, atomic_write(tmp_path / "a.txt") as temporary_path:
        temporary_path.read_text()
    assert raised.value.filename == str(tmp_path / "a.txt")


def test_atomic_write_accepts_longest_file_name(tmp_path):
    path = tmp_path / ("\U0001f408" * 63)
    write_text(path, "cat")
    assert path.read_text() == "cat"


def test_atomic_write_deletes_temporary_file_of_killed_process(tmp_path, blocked_writer):
    blocked_writer.kill()
    blocked_writer.wait()
    write_text(tmp_path / "a.txt", "text")
    assert list_names(tmp_path) == ["a.txt"]


def test_atomic_write_retains_temporary_file_of_running_process(tmp_path, blocked_writer):
    write_text(tmp_path / "a.txt", "text")
    blocked_writer.communicate(b"\n")
    assert (tmp_path / "other.txt").read_text() == "from the other process"
    assert list_names(tmp_path) == ["a.txt", "other.txt"]


def test_atomic_write_deletes_only_old_temporary_files_of_other_hosts(tmp_path):
    retained_names = [".notes.partial", ".recent.00000000-1.0123abcd.partial"]
    for name in [*retained_names, ".old.00000000-1.0123abcd.partial", ".old.0123abcd.partial"]:
        path = write_file(tmp_path / name, "text")
        if "recent" not in name:
            os.utime(path, (0, 0))
    write_text(tmp_path / "a.txt", "text")
    assert list_names(tmp_path) == [*retained_names, "a.txt"]
