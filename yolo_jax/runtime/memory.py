"""The amount of host memory that this process may use."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from yolo_jax.runtime import distributed

PROCESS_CGROUPS_PATH = Path("/proc/self/cgroup")
CGROUP_MOUNT_PATH = Path("/sys/fs/cgroup")
# Each Slurm variable for memory in MiB, with the variable that counts its unit on this node.
SLURM_MEMORY_VARIABLES = {
    "SLURM_MEM_PER_NODE": None,
    "SLURM_MEM_PER_CPU": "SLURM_CPUS_ON_NODE",
    "SLURM_MEM_PER_GPU": "SLURM_GPUS_ON_NODE",
}


def get_process_memory_limit() -> int:
    """Returns this process's share of the host's memory, in bytes.

    The host's memory is the minimum of its RAM, the limits of the process's cgroups (as in a container), and the Slurm
    allocation. It is divided equally among the job's processes on this host.
    """
    host_limit = min([psutil.virtual_memory().total, *_read_cgroup_limits(), *_read_slurm_limits()])
    return host_limit // max(distributed.get_local_process_count(), _count_launched_processes())


def _read_cgroup_limits() -> Iterator[int]:
    """Yields the memory limits of the process's cgroup and of its ancestors, for cgroup v1 and v2."""
    for line in _read_text(PROCESS_CGROUPS_PATH).splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        if not controllers:
            mount_path, file_names = CGROUP_MOUNT_PATH, ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):
            mount_path, file_names = CGROUP_MOUNT_PATH / controllers, ["memory.limit_in_bytes"]
        else:
            continue
        # A container may mount its own cgroup as the root, so that only the last of these directories exists.
        cgroup = PurePosixPath(cgroup_name.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            for file_name in file_names:
                value = _read_text(mount_path / directory / file_name).strip()
                if value.isdecimal():  # No limit is "max".
                    yield int(value)


def _read_slurm_limits() -> Iterator[int]:
    """Yields the job's allocation on this node, which some clusters enforce by polling and not with a cgroup."""
    for memory_variable, count_variable in SLURM_MEMORY_VARIABLES.items():
        unit_count = _read_integer_variable(count_variable) if count_variable else 1
        mebibytes = _read_integer_variable(memory_variable) * unit_count
        if mebibytes:  # --mem=0 requests all of the node's memory.
            yield mebibytes << 20


def _count_launched_processes() -> int:
    """Returns the number of processes that srun or mpirun started on this host, even if they run independently."""
    tasks_per_node = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # As in "2(x3),1".
    return max(1, _read_integer_variable("OMPI_COMM_WORLD_LOCAL_SIZE"), *map(int, tasks_per_node))


def _read_integer_variable(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _read_text(path: Path) -> str:
    """Returns "" for a file that is missing, as on systems other than Linux, or unreadable."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
