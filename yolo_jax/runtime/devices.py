"""Device discovery, the data-parallel mesh, and the choice of compute dtype."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from yolo_jax.errors import UserError

BATCH_AXIS = "batch"
CUDA13_MIN_DRIVER_VERSION = 580
CUDA13_MIN_COMPUTE_CAPABILITY = 7.5
BFLOAT16_MIN_COMPUTE_CAPABILITY = 8.0
PCI_DEVICES_PATH = Path("/sys/bus/pci/devices")
GOOGLE_PCI_VENDOR_ID = "0x1ae0"
TPU_PCI_DEVICE_IDS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}


def create_batch_mesh(devices: Sequence[jax.Device] | None = None, batch_size: int | None = None) -> Mesh:
    """Creates a one-axis mesh for data parallelism, ordered so that each process's part of a batch is contiguous.

    Args:
      devices: The devices to use. The default is all devices of all processes.
      batch_size: If given, the mesh has the most devices that divide it, with the same number from each process.

    Returns:
      A mesh whose axis is `BATCH_AXIS`.

    Raises:
      UserError: If the number of processes does not divide `batch_size`.
    """
    devices_by_process: dict[int, list[jax.Device]] = {}
    for device in sorted(devices or jax.devices(), key=lambda device: device.process_index):
        devices_by_process.setdefault(device.process_index, []).append(device)
    groups = list(devices_by_process.values())
    if batch_size is not None:
        local_batch_size, remainder = divmod(batch_size, len(groups))
        if remainder:
            raise UserError(
                f"A batch of {batch_size} cannot be divided among {len(groups)} processes. "
                f"Use a number of processes that divides {batch_size}."
            )
        max_count = min(map(len, groups))
        device_count = max(count for count in range(1, max_count + 1) if local_batch_size % count == 0)
        groups = [group[:device_count] for group in groups]
    return Mesh(np.concatenate(groups), (BATCH_AXIS,), axis_types=(AxisType.Auto,))


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that copies an array to every device of `mesh`."""
    return NamedSharding(mesh, PartitionSpec())


def get_batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that splits an array's first axis over the devices of `mesh`."""
    return NamedSharding(mesh, PartitionSpec(BATCH_AXIS))


def copy_to_device(weights: np.ndarray) -> jax.Array:
    """Returns `weights` as a float32 device array, with the lowest peak memory use."""
    # Without a dtype JAX makes an extra copy, and it retains the source until the transfer is complete.
    return jnp.asarray(weights, jnp.float32).block_until_ready()


def describe_devices() -> str:
    """Returns a summary such as "8 x TPU v4 on 2 hosts"."""
    devices = jax.devices()
    hosts = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{len(devices)} x {devices[0].device_kind}{hosts}"


def has_native_bfloat16() -> bool:
    """Returns whether the default device multiplies bfloat16 in hardware."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        cpuinfo_path = Path("/proc/cpuinfo")
        return cpuinfo_path.exists() and "avx512_bf16" in cpuinfo_path.read_text()
    # TPUs lack this attribute. AMD GPUs report a name such as "gfx90a", and all that JAX supports have bfloat16.
    capability = str(getattr(device, "compute_capability", BFLOAT16_MIN_COMPUTE_CAPABILITY))
    return capability.startswith("gfx") or float(capability) >= BFLOAT16_MIN_COMPUTE_CAPABILITY


def resolve_training_dtype(precision: str, is_convolutional: bool = True) -> str:
    """Returns the compute dtype of the training step.

    Args:
      precision: A dtype name, which is returned unchanged, or "auto".
      is_convolutional: Whether the trained layers are convolutions. On a CPU, "auto" is then float32: Winograd
        convolution gains more speed than bfloat16 does, and is too inaccurate in bfloat16.
    """
    if precision == "auto" and is_convolutional and jax.default_backend() == "cpu":
        return "float32"
    return resolve_frozen_dtype(precision)


def resolve_frozen_dtype(precision: str) -> str:
    """Returns the compute dtype of a frozen trunk. "auto" is bfloat16 wherever that is native, including on CPUs."""
    if precision != "auto":
        return precision
    return "bfloat16" if has_native_bfloat16() else "float32"


def validate_accelerator() -> None:
    """Checks that JAX has not fallen back to the CPU on a host with an accelerator. JAX_PLATFORMS overrides the check.

    Raises:
      UserError: If JAX's backend fails to initialize, or if the host has a GPU or TPU that JAX cannot use.
    """
    try:
        backend = jax.default_backend()
    except RuntimeError as error:
        raise UserError(f"JAX cannot initialize its backend: {error}") from error
    if jax.config.jax_platforms or backend != "cpu":  # type: ignore[attr-defined]
        return
    accelerator = find_unused_accelerator()
    if accelerator:
        description, jax_extra = accelerator
        raise UserError(
            f'This host has {description} that JAX cannot use. Install support with: pip install -U "jax[{jax_extra}]"',
            "To train on the CPU anyway, set JAX_PLATFORMS=cpu.",
        )


def find_unused_accelerator(pci_path: Path = PCI_DEVICES_PATH) -> tuple[str, str] | None:
    """Asks the operating system, not JAX, whether the host has an accelerator.

    Args:
      pci_path: The sysfs directory of PCI devices.

    Returns:
      The accelerator's description and the name of the jax extra that supports it, or None.
    """
    nvidia_smi = shutil.which("nvidia-smi")
    driver_versions = _query_gpu_versions(nvidia_smi, "driver_version") if nvidia_smi else []
    if nvidia_smi and driver_versions and Path("/proc").is_dir():  # JAX supports CUDA on Linux only.
        capability = min(_query_gpu_versions(nvidia_smi, "compute_cap"), default=0)
        has_cuda13 = min(driver_versions) >= CUDA13_MIN_DRIVER_VERSION and capability >= CUDA13_MIN_COMPUTE_CAPABILITY
        return "an NVIDIA GPU", "cuda13" if has_cuda13 else "cuda12"
    return ("a TPU", "tpu") if has_tpu(pci_path) else None


def _query_gpu_versions(nvidia_smi: str, field: str) -> list[float]:
    """Returns the MAJOR.MINOR value of `field` for each GPU."""
    command = [nvidia_smi, f"--query-gpu={field}", "--format=csv,noheader"]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return [float(version) for version in re.findall(r"^\d+\.\d+", output, re.MULTILINE)]


def has_tpu(pci_path: Path = PCI_DEVICES_PATH) -> bool:
    """Returns whether `pci_path`, the sysfs directory of PCI devices, lists a TPU."""
    for vendor_path in pci_path.glob("*/vendor"):
        is_google_device = vendor_path.read_text().strip() == GOOGLE_PCI_VENDOR_ID
        if is_google_device and vendor_path.with_name("device").read_text().strip() in TPU_PCI_DEVICE_IDS:
            return True
    return False
