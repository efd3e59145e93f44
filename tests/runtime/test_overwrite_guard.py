import os
from pathlib import Path

import pytest

import yolo_jax as yj
from tests.support.factories import write_file
from yolo_jax.runtime.overwrite_guard import validate_outputs

SIGNATURE = rb"image,label"


@pytest.mark.parametrize("content", [None, b"", b"image,label\n", b"\xef\xbb\xbfimage,label\n"])
def test_validate_outputs_accepts_missing_empty_or_earlier_output(content, tmp_path):
    path = tmp_path / "new/a.csv"
    if content is not None:
        write_file(path, content)
    validate_outputs([(path, SIGNATURE), (None, SIGNATURE)], [None, tmp_path / "missing.jpg"])
    assert path.exists() == (content is not None)


def raise_user_error(path):
    raise yj.UserError(f"{path} is corrupt.")


@pytest.mark.parametrize("signature", [SIGNATURE, lambda _: False, raise_user_error])
def test_validate_outputs_rejects_unrelated_file(signature, tmp_path):
    path = write_file(tmp_path / "a.csv", "name,image,label\n")
    with pytest.raises(yj.UserError, match="is not an earlier result"):
        validate_outputs([(path, signature)])


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_validate_outputs_rejects_link_to_input(create_link, tmp_path):
    input_path = write_file(tmp_path / "a.csv", "image,label\n")
    create_link(tmp_path / "b.csv", input_path)
    with pytest.raises(yj.UserError, match="is an input"):
        validate_outputs([(tmp_path / "b.csv", SIGNATURE)], [input_path])


def test_validate_outputs_rejects_duplicate_output(tmp_path):
    with pytest.raises(yj.UserError, match="another output"):
        validate_outputs([(tmp_path / "a", SIGNATURE), (tmp_path / "b/../a", SIGNATURE)])


@pytest.mark.parametrize(
    ("name", "message"), [(".", "a directory"), ("pipe", "a pipe"), ("file/a/b", "not a directory")]
)
def test_validate_outputs_rejects_path_that_cannot_be_regular_file(name, message, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    write_file(tmp_path / "file", "text")
    with pytest.raises(yj.UserError, match=message):
        validate_outputs([(tmp_path / name, SIGNATURE)])
