import shutil

import pytest

from tests.support.tiny_runs import train_tiny_run


@pytest.fixture(scope="session")
def finished_run(scenes, tmp_path_factory):
    """The directory of an uninterrupted run. Tests must not modify it."""
    workdir = tmp_path_factory.mktemp("finished_run")
    train_tiny_run(scenes, workdir)
    return workdir


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture(autouse=True)
def _capture_info_records(caplog):
    caplog.set_level("INFO", "yolo_jax")


@pytest.fixture(scope="module", autouse=True)
def _clear_jax_caches():
    """Overrides the fixture that clears JAX's caches, because these modules share their few compiled programs."""
