"""Helpers for running commands in the test process."""

import contextlib
import json
import resource
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from yolo_jax.cli.main import main


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    """Applies to every test in the directory of a conftest.py that imports it."""
    monkeypatch.chdir(tmp_path)


def run_command(*arguments):
    main([str(argument) for argument in arguments])


def read_json(path):
    return json.loads(Path(path).read_text())


def create_smooth_image(size=(90, 60), seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)).resize(size)


def write_smooth_image(path, size=(90, 60), seed=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    create_smooth_image(size, seed).save(path)
    return Path(path)


@contextlib.contextmanager
def limit_file_size(max_bytes):
    """Simulates a full disk: a write beyond `max_bytes` is partial, and the next one fails."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
