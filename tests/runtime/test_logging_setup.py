import io
import logging
import sys
from unittest import mock

import pytest

import yolo_jax as yj
from yolo_jax.cli import check
from yolo_jax.cli.main import main
from yolo_jax.runtime.console import PACKAGE_LOGGER
from yolo_jax.runtime.logging_setup import log_to_console

logger = logging.getLogger("yolo_jax.example")


def test_log_to_console_routes_by_level_and_restores_logger(capsys):
    with log_to_console():
        logger.debug("detail")
        logger.info("progress")
        logger.warning("problem")
    assert capsys.readouterr() == ("progress\n", "problem\n")
    assert (PACKAGE_LOGGER.handlers, PACKAGE_LOGGER.level, PACKAGE_LOGGER.propagate) == ([], logging.NOTSET, True)


@pytest.mark.parametrize("character", ["\n", "\r", "\x0b", "\x1b", "\x85", "\u2028", "\u202e", "\udc80"])
def test_log_to_console_escapes_control_character(character, capsys):
    with log_to_console():
        logger.info("read %s", f"a{character}error: b.jpg")
    assert capsys.readouterr().out == f"read a{ascii(character)[1:-1]}error: b.jpg\n"


def test_log_to_console_escapes_characters_that_stream_cannot_encode(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with log_to_console():
        logger.info("\u732b")
    assert sys.stdout.buffer.getvalue() == b"\\u732b\n"


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (yj.UserError("a\nb is corrupt.", "Delete it."), "error: a\\nb is corrupt.\nDelete it."),
        (PermissionError(13, "Permission denied", "a\nb"), "error: a\\nb: Permission denied"),
    ],
)
def test_main_escapes_newline_within_error_line(error, expected):
    with mock.patch.object(check, "run", side_effect=error), pytest.raises(SystemExit) as raised:
        main(["check", "--data=unused"])
    assert raised.value.code == expected
