import jax
import pytest

import yolo_jax as yj
from tests.support.factories import write_file
from yolo_jax.runtime import devices


@pytest.mark.parametrize(("batch_size", "expected_size"), [(None, 4), (16, 4), (9, 3), (10, 2), (7, 1)])
def test_create_batch_mesh_uses_most_devices_that_divide_batch(batch_size, expected_size):
    assert devices.create_batch_mesh(batch_size=batch_size).size == expected_size


def test_find_unused_accelerator_finds_tpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert devices.find_unused_accelerator(tmp_path) is None
    write_file(tmp_path / "0/vendor", "0x1ae0\n")
    write_file(tmp_path / "0/device", "0x005e\n")
    assert devices.find_unused_accelerator(tmp_path) == ("a TPU", "tpu")


@pytest.mark.parametrize(
    ("driver_version", "compute_capability", "jax_extra"),
    [("550.54.15", "9.0", "cuda12"), ("580.65.06", "7.0", "cuda12"), ("580.65.06", "7.5", "cuda13")],
)
def test_validate_accelerator_names_jax_extra(tmp_path, monkeypatch, driver_version, compute_capability, jax_extra):
    script = f"#!/bin/sh\ncase $1 in *driver*) echo {driver_version};; *) echo {compute_capability};; esac\n"
    write_file(tmp_path / "nvidia-smi", script).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    jax.devices()  # Initializes the backend while the platform is still fixed.
    jax.config.update("jax_platforms", None)
    try:
        with pytest.raises(yj.UserError, match=rf'pip install -U "jax\[{jax_extra}\]"'):
            devices.validate_accelerator()
    finally:
        jax.config.update("jax_platforms", "cpu")
