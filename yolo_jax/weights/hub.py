"""Loads pretrained trunks from the Hugging Face Hub, or from a local copy of the same file."""

import re
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from yolo_jax.detector import PretrainedTrunk
from yolo_jax.errors import UserError
from yolo_jax.models.network import Trunk, flatten_variables, get_variable_shapes, unflatten_variables
from yolo_jax.models.transformer import PATCH_SIZE
from yolo_jax.models.trunks import TRUNKS, HubFile
from yolo_jax.runtime.cache import get_cache_directory
from yolo_jax.runtime.storage import compute_sha256
from yolo_jax.weights.array_checks import validate_array_shapes
from yolo_jax.weights.safetensors_file import open_safetensors, read_array_shapes, read_floats

HUB_FILENAME = "model.safetensors"
PRETRAINED_INPUT_SIZE = 224  # Any valid size gives the same trunk variables.
# Classifier heads and training-only state.
UNUSED_ARRAY_PATTERN = re.compile(r"(fc|head|pre_logits)\..*|.*num_batches_tracked|embeddings\.mask_token")
TORCH_LEAF_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
# (pattern, replacement), applied in order.
DINOV2_RENAMES = (
    (r"patches1\.class_token", "embeddings.cls_token"),
    (r"patches1\.positions", "embeddings.position_embeddings"),
    (r"patches1", "embeddings.patch_embeddings.projection"),
    (r"(query|key|value)", r"attention.attention.\1"),
    (r"mix", "attention.output.dense"),
    (r"expand", "mlp.fc1"),
    (r"reduce", "mlp.fc2"),
    (r"gain(\d)", r"layer_scale\1.lambda1"),
    (r"readout1\.norm", "layernorm"),
)


class HubDownloadError(UserError):
    """A trunk's file is not cached, and could not be downloaded."""


def get_hub_file(kind: str) -> HubFile:
    """Returns the Hub location of the trunk `kind`. Raises UserError if it has no pretrained weights there."""
    hub_file = TRUNKS[kind].hub if kind in TRUNKS else None
    if hub_file is None:
        available_kinds = [name for name, spec in TRUNKS.items() if spec.hub]
        raise UserError(f"The Hugging Face Hub has no {kind} trunk. It has: {', '.join(available_kinds)}.")
    return hub_file


def load_hub_trunk(kind: str, path: Path | None = None) -> PretrainedTrunk:
    """Loads a pretrained trunk, converting its weights from PyTorch's names and layouts.

    Args:
      kind: a key of `TRUNKS`.
      path: a local safetensors file with the same array names as the Hub's. By default the Hub's file is fetched.

    Returns:
      The trunk, with the preprocessing that it was trained with.

    Raises:
      UserError: if the Hub has no such trunk, the download fails, or the file's arrays do not match the trunk.
    """
    hub_file = get_hub_file(kind)
    trunk = Trunk(kind, hub_file.batch_norm)
    path = path or fetch_trunk_file(kind)
    leaves = flatten_variables(get_variable_shapes(trunk, PRETRAINED_INPUT_SIZE))
    torch_names = {flax_path: _get_torch_name(trunk, flax_path) for flax_path in leaves}
    expected_shapes = {torch_names[name]: _get_torch_shape(name, leaf.shape) for name, leaf in leaves.items()}

    arrays = {}
    with open_safetensors(path) as file:
        stored_shapes = read_array_shapes(file)
        used_shapes = {name: shape for name, shape in stored_shapes.items() if not UNUSED_ARRAY_PATTERN.fullmatch(name)}
        validate_array_shapes(f"{path}, as {kind},", used_shapes, expected_shapes)
        for flax_path, leaf in leaves.items():
            array = read_floats(file, torch_names[flax_path], path)
            if flax_path.endswith("kernel"):  # From PyTorch's [out, in, ...] to Flax's [..., in, out].
                array = np.moveaxis(array, (0, 1), (-1, -2))
            arrays[flax_path] = jnp.asarray(array.reshape(leaf.shape))
    return PretrainedTrunk(unflatten_variables(arrays), trunk, hub_file.preprocessing)


def fetch_trunk_file(kind: str) -> Path:
    """Returns the path of a trunk's file, verified by its SHA-256. It downloads only if no valid copy is cached.

    Raises:
      UserError: if a copy that the user saved in the cache directory has the wrong hash.
      HubDownloadError: if the download fails. The message says where to save the file by hand.
    """
    hub_file = get_hub_file(kind)
    manual_copy = get_cache_directory() / "hub" / f"{TRUNKS[kind].extends or kind}.safetensors"
    url = f"https://huggingface.co/{hub_file.repository}/resolve/{hub_file.revision}/{HUB_FILENAME}"
    if manual_copy.exists():
        digest = compute_sha256(manual_copy)
        if digest != hub_file.sha256:
            raise UserError(f"{manual_copy} has the SHA-256 {digest}, not {hub_file.sha256}. Replace it with {url}")
        return manual_copy
    import huggingface_hub  # Slow to import, and most commands never need it.

    revisions = (hub_file.revision, "main")  # A mirror may serve only "main".
    corrupt_revisions = set()
    for revision in revisions:
        cached_path = huggingface_hub.try_to_load_from_cache(hub_file.repository, HUB_FILENAME, revision=revision)
        if isinstance(cached_path, str):
            if compute_sha256(Path(cached_path)) == hub_file.sha256:
                return Path(cached_path)
            corrupt_revisions.add(revision)

    reason = ""
    for revision in revisions:
        try:
            downloaded_path = huggingface_hub.hf_hub_download(
                hub_file.repository, HUB_FILENAME, revision=revision, force_download=revision in corrupt_revisions
            )
        except Exception as error:  # The client propagates its HTTP library's errors, which have no common base class.
            reason = type(error).__name__
            continue
        if compute_sha256(Path(downloaded_path)) == hub_file.sha256:
            return Path(downloaded_path)
        reason = "the downloaded file has the wrong SHA-256"
    raise HubDownloadError(
        f"Could not fetch the {kind} trunk ({reason}). Download {url} elsewhere and save it as {manual_copy}."
    )


def _get_torch_shape(flax_path: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if flax_path == "params/patches1/kernel":  # A matrix here, and a convolution kernel there.
        shape = (PATCH_SIZE, PATCH_SIZE, 3, shape[-1])
    return (shape[-1], shape[-2], *shape[:-2]) if flax_path.endswith("kernel") else shape


def _get_torch_name(trunk: Trunk, flax_path: str) -> str:
    _, *parts = flax_path.split("/")
    dotted_name = ".".join(TORCH_LEAF_NAMES.get(part, part) for part in parts)
    return NAME_CONVERTERS[get_hub_file(trunk.kind).naming](trunk, dotted_name)


def _convert_vgg_name(trunk: Trunk, name: str) -> str:
    layer_name, leaf_name = name.split(".")
    layer_names = [layer_name for stage in trunk.get_stages() for layer_name, _ in stage]
    preceding_names = layer_names[: layer_names.index(layer_name)]
    # PyTorch's Sequential also has an index for the ReLU after each convolution.
    index = sum(2 if preceding_name.startswith("conv") else 1 for preceding_name in preceding_names)
    return f"features.{index}.{leaf_name}"


def _convert_resnet_name(trunk: Trunk, name: str) -> str:
    for stage_number, stage in enumerate(trunk.get_stages()[1:], 1):
        for block_index, (block_name, _) in enumerate(stage):
            name = name.replace(f"{block_name}.", f"layer{stage_number}.{block_index}.")
    name = re.sub(r"conv(\d)\.norm", r"bn\1", name)
    return name.replace("shortcut.norm", "downsample.1").replace("shortcut", "downsample.0")


def _convert_dinov2_name(trunk: Trunk, name: str) -> str:
    name = re.sub(r"^block(\d+)", lambda match: f"encoder.layer.{int(match[1]) - 1}", name)
    for pattern, replacement in DINOV2_RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


NAME_CONVERTERS: dict[str, Callable[[Trunk, str], str]] = {
    "vgg": _convert_vgg_name,
    "resnet": _convert_resnet_name,
    "dinov2": _convert_dinov2_name,
}
