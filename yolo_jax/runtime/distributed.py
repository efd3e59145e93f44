"""Multi-process runs with `jax.distributed`. In a single process every function here is trivial.

The all_gather_*, broadcast_*, barrier and get_local_replica functions are collectives: every process must call them, in
the same order. The primary process, which has index 0, is the only one that logs progress and writes files.
"""

import functools
import io
import json
import logging
import os
import re
import socket
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding

from yolo_jax.errors import UserError
from yolo_jax.runtime import devices
from yolo_jax.runtime.console import PACKAGE_LOGGER

logger = logging.getLogger(__name__)

# A process that waits for a dead peer may never get an error. JAX aborts it after this timeout.
HEARTBEAT_TIMEOUT_SECONDS = 30
LOOPBACK_PREFIXES = ("localhost:", "127.", "[::1]:")
MIN_MESSAGE_BYTES = 64

_hostnames: list[bytes] = []  # Of all processes. The first collective fills it.


def initialize_distributed(
    coordinator: str | None = None, process_count: int | None = None, process_id: int | None = None
) -> None:
    """Connects a command to its other processes, if it has a coordinator, several Slurm tasks or a multi-host TPU.

    Args:
      coordinator: The HOST:PORT of process 0. The default is $JAX_COORDINATOR_ADDRESS, or else detected by JAX.
      process_count: The number of processes, or None to detect it. 1 disables detection and runs a single process.
      process_id: This process's index, or None to detect it.

    Raises:
      UserError: If the arguments are incomplete, or the other processes cannot be reached.
    """
    coordinator = coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    is_slurm_step = "SLURM_STEP_NODELIST" in os.environ and int(os.environ.get("SLURM_NTASKS", 1)) > 1
    is_requested = bool(coordinator or is_slurm_step or process_count or process_id)
    if process_count == 1 or not (is_requested or _may_be_multi_host_tpu()):
        return
    if coordinator and not coordinator.rpartition(":")[2].isdecimal():
        raise UserError(f"--coordinator is {coordinator!r}; it must be HOST:PORT.")
    if is_requested:
        logger.warning("waiting for the other processes; --processes=1 runs a single process")
    # The preemption service would consume SIGTERM, which the training loop handles.
    jax.config.update("jax_enable_preemption_service", False)
    is_loopback = coordinator is not None and coordinator.startswith(LOOPBACK_PREFIXES)
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_id,
            local_device_ids=_get_slurm_device_ids() if is_slurm_step else None,
            heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
            coordinator_bind_address=coordinator if is_loopback else None,  # JAX's default is every interface.
        )
    except ValueError as error:
        if is_requested:
            raise UserError(f"A multi-host run needs --coordinator, --processes and --process-id. {error}") from error
        return  # A TPU outside any cluster.
    except OSError as error:  # JAX queries the cloud metadata server, which a container may have no access to.
        if is_requested or _has_tpu_worker_list():
            raise UserError(
                f"JAX cannot detect the other hosts ({error}).",
                "Pass --coordinator, --processes and --process-id, and set TPU_SKIP_MDS_QUERY=1 on a TPU with no "
                "metadata server. --processes=1 runs a single process.",
            ) from error
        logger.info("no TPU metadata server is reachable, so this is a single-host run")
        return
    except RuntimeError as error:
        raise UserError(f"The other hosts cannot be reached ({error}). --processes=1 runs a single process.") from error
    if get_process_count() > 1 and not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        # JAX needs one cache for all processes, since only the primary writes it. With separate caches the primary
        # would skip its part of GPU autotuning on a cache hit, and the others would wait for that part forever.
        jax.config.update("jax_compilation_cache_dir", None)
    if not is_primary_process():
        PACKAGE_LOGGER.setLevel(logging.WARNING)
    barrier()  # The first collective opens the connections with a short timeout, so run it while all are synchronized.


def _may_be_multi_host_tpu() -> bool:
    """Notebooks and Kubernetes list the workers in the environment. On a VM, only the metadata server knows them."""
    if os.environ.get("JAX_PLATFORMS") == "cpu" or not devices.has_tpu():
        return False
    return _get_tpu_workers() is None or _has_tpu_worker_list()


def _has_tpu_worker_list() -> bool:
    """Returns whether the environment says that the TPU has several hosts."""
    return "," in (_get_tpu_workers() or "") or int(os.environ.get("MEGASCALE_NUM_SLICES") or 1) > 1


def _get_tpu_workers() -> str | None:
    return os.environ.get("TPU_PROCESS_ADDRESSES", os.environ.get("TPU_WORKER_HOSTNAMES"))


def _get_slurm_device_ids() -> list[int] | None:
    """Returns this task's share of the visible GPUs. JAX's default is the single GPU whose index is the task's."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not visible_devices or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    visible_count = len(visible_devices.split(","))
    tasks_per_node = int(os.environ["SLURM_NTASKS"]) // int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    # The values look like "2", "a100:2" or "cpu=4,gres/gpu:a100=2".
    requested_counts = re.findall(r"(\d+)(?:,|$)", os.environ.get("SLURM_GPUS_PER_TASK", ""))
    if not requested_counts:
        requested_counts = re.findall(r"gpu[^,]*?(\d+)(?:,|$)", os.environ.get("SLURM_TRES_PER_TASK", ""))
    gpus_per_task = sum(map(int, requested_counts))
    if not gpus_per_task:
        gpus_per_task = visible_count if visible_count < tasks_per_node else visible_count // tasks_per_node
    # If Slurm binds GPUs to tasks, a task sees only its own, numbered from 0.
    sees_all_gpus = visible_count >= gpus_per_task * tasks_per_node
    first_id = int(os.environ.get("SLURM_LOCALID", 0)) * gpus_per_task if sees_all_gpus else 0
    return list(range(first_id, first_id + min(gpus_per_task, visible_count)))


def get_process_count() -> int:
    """Returns `jax.process_count()`, without initializing a backend in a single-process run."""
    return jax.process_count() if jax.distributed.is_initialized() else 1


def get_process_index() -> int:
    """Returns `jax.process_index()`, without initializing a backend in a single-process run."""
    return jax.process_index() if jax.distributed.is_initialized() else 0


def get_local_process_count() -> int:
    """Returns the number of processes on this host, or 1 before the first collective."""
    return _hostnames.count(_hostnames[get_process_index()]) if _hostnames else 1


def is_primary_process() -> bool:
    """Returns whether this process has index 0."""
    return get_process_index() == 0


def primary_only[**Arguments, Value](function: Callable[Arguments, Value]) -> Callable[Arguments, Value | None]:
    """Decorates `function` to run on the primary process, and to return None on the others."""

    @functools.wraps(function)
    def call_if_primary(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value | None:
        return function(*args, **kwargs) if is_primary_process() else None

    return call_if_primary


def get_local_shard[Value](items: Sequence[Value]) -> Sequence[Value]:
    """Returns this process's contiguous slice of `items`. The slices, in process order, cover `items` exactly."""
    start = len(items) * get_process_index() // get_process_count()
    stop = len(items) * (get_process_index() + 1) // get_process_count()
    return items[start:stop]


def all_gather_object[Value](value: Value) -> list[Value]:
    """Returns every process's `value`, in process order. It must be JSON-serializable."""
    if get_process_count() == 1:
        return [value]
    return [json.loads(message) for message in _all_gather_bytes(json.dumps(value).encode())]


def broadcast_object[Value](compute_value: Callable[[], Value]) -> Value:
    """Calls `compute_value` on the primary process, and returns its JSON-serializable result on every process."""
    return all_gather_object(primary_only(compute_value)())[0]  # type: ignore[return-value]


def barrier() -> None:
    """Blocks until every process has called it."""
    all_gather_object(None)


def all_gather_rows(rows: np.ndarray) -> np.ndarray:
    """Returns the concatenation of every process's `rows`, in process order. Their lengths may differ."""
    if get_process_count() == 1:
        return rows
    buffer = io.BytesIO()
    np.save(buffer, rows, allow_pickle=False)
    return np.concatenate([np.load(io.BytesIO(message)) for message in _all_gather_bytes(buffer.getvalue())])


def broadcast_arrays(arrays: Any, shapes: Any) -> Any:
    """Returns the primary process's pytree of arrays on every process.

    Args:
      arrays: The pytree. It is ignored on the other processes.
      shapes: A pytree with the same structure, whose leaves have `shape` and `dtype`.
    """
    if get_process_count() == 1:
        return arrays
    if not is_primary_process():
        arrays = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    return jax.tree.map(multihost_utils.broadcast_one_to_all, arrays)


def make_global_arrays(arrays: Any, sharding: Sharding) -> Any:
    """Returns a pytree of arrays on the devices of all processes.

    Args:
      arrays: This process's data: its shard of a batch, or all of the weights.
      sharding: The sharding of every result.
    """
    return jax.tree.map(functools.partial(jax.make_array_from_process_local_data, sharding), arrays)


def shard_array(array: Any, sharding: Sharding) -> jax.Array:
    """Returns a global array with `sharding`, given a complete copy of it in every process."""
    return jax.make_array_from_process_local_data(sharding, array, np.shape(array))


def get_local_replica(arrays: Any) -> Any:
    """Returns a complete copy of a pytree of global arrays, on this process's first device."""

    def gather_array(array: Any) -> jax.Array:
        if not array.is_fully_replicated:
            array = jax.device_put(array, devices.get_replicated_sharding(array.sharding.mesh))
        return array.addressable_data(0)

    return jax.tree.map(gather_array, arrays)


def _all_gather_bytes(message: bytes) -> list[bytes]:
    if not _hostnames:  # Gathered here so that get_local_process_count need not be a collective.
        _hostnames.extend(_exchange_messages(os.fsencode(socket.gethostname())))
    return _exchange_messages(message)


def _exchange_messages(message: bytes) -> list[bytes]:
    lengths = multihost_utils.process_allgather(np.array([len(message)], np.int32), tiled=True).tolist()
    padded_length = max(MIN_MESSAGE_BYTES, 1 << max(lengths).bit_length())  # Each length is compiled separately.
    padded_message = np.frombuffer(message.ljust(padded_length), np.uint8)
    rows = multihost_utils.process_allgather(padded_message[None], tiled=True)
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]
