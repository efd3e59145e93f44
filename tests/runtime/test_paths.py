from pathlib import Path

import pytest

import yolo_jax as yj
from yolo_jax.runtime.paths import parse_path


@pytest.mark.parametrize("path_type", [str, Path])
def test_parse_path_expands_home(path_type, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert parse_path(path_type("~/a")) == tmp_path / "a"


@pytest.mark.parametrize("text", ["a/~/b", "~draft copy.jpg", "./~/a", "/a/b"])
def test_parse_path_retains_literal_tilde_when_parsed_twice(text):
    assert parse_path(parse_path(text)).absolute() == Path(text).absolute()


@pytest.mark.parametrize(("text", "message"), [("", "empty"), ("a\0b", "NUL"), ("gs://bucket/a", "URL")])
def test_parse_path_rejects_invalid_path(text, message):
    with pytest.raises(yj.UserError, match=message):
        parse_path(text)
