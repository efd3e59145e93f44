import os
from unittest import mock

import pytest

from tests.support.factories import write_file
from yolo_jax.runtime import distributed, memory

GIB = 1 << 30
RAM_BYTES = 64 * GIB


@pytest.fixture(autouse=True)
def _mock_host(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "PROCESS_CGROUPS_PATH", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_MOUNT_PATH", tmp_path / "mount")
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: mock.Mock(total=RAM_BYTES))
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_")):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        pytest.param(None, {}, RAM_BYTES, id="no_cgroups"),
        pytest.param("0::/", {"memory.max": "max"}, RAM_BYTES, id="v2_unlimited"),
        pytest.param("0::/", {"memory.max": 2 * GIB}, 2 * GIB, id="v2_container"),
        pytest.param("0::/a", {"a/memory.max": "max", "a/memory.high": GIB}, GIB, id="v2_high"),
        pytest.param("0::/job/task", {"job/task/memory.max": 8 * GIB, "job/memory.max": GIB}, GIB, id="v2_ancestor"),
        pytest.param("0::/a", {"b/memory.max": GIB}, RAM_BYTES, id="v2_other_cgroup"),
        pytest.param("5:cpu:/x\n4:memory:/a:b", {"memory/a:b/memory.limit_in_bytes": GIB}, GIB, id="v1"),
        pytest.param("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": GIB}, GIB, id="v1_container"),
        pytest.param("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, RAM_BYTES, id="v1_unlimited"),
    ],
)
def test_memory_limit_follows_cgroup(cgroups, files, expected, tmp_path):
    if cgroups:
        write_file(tmp_path / "cgroup", f"{cgroups}\n")
    for name, value in files.items():
        write_file(tmp_path / "mount" / name, f"{value}\n")
    assert memory.get_process_memory_limit() == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_MEM_PER_NODE": "8192"}, 8 * GIB),
        ({"SLURM_MEM_PER_NODE": "0"}, RAM_BYTES),
        ({"SLURM_MEM_PER_CPU": "1024", "SLURM_CPUS_ON_NODE": "6"}, 6 * GIB),
        ({"SLURM_MEM_PER_GPU": "2048", "SLURM_GPUS_ON_NODE": "2"}, 4 * GIB),
        ({"SLURM_MEM_PER_NODE": "8192", "SLURM_STEP_TASKS_PER_NODE": "4(x16),3"}, 2 * GIB),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 8 * GIB),
    ],
)
def test_memory_limit_follows_scheduler(environment, expected):
    with mock.patch.dict(os.environ, environment):
        assert memory.get_process_memory_limit() == expected


def test_memory_limit_is_divided_among_processes_with_same_hostname(monkeypatch):
    monkeypatch.setattr(distributed, "_hostnames", [])
    monkeypatch.setattr(distributed, "get_process_count", lambda: 3)
    monkeypatch.setattr(distributed, "_exchange_messages", lambda message: [message, b'"other host"', message])
    distributed.barrier()
    assert memory.get_process_memory_limit() == RAM_BYTES // 2
