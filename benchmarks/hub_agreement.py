"""Compares the features of each Hugging Face Hub trunk with those from timm or transformers, at two input sizes."""

import argparse
import sys
from typing import Any

import jax
import numpy as np
import timm
import torch
import transformers
from jaxtyping import Float, UInt8

from benchmarks.tables import Rows, describe_machine, print_table
from yolo_jax.data.files import File
from yolo_jax.data.images import decode_and_resize
from yolo_jax.detector import compute_trunk_features
from yolo_jax.models.trunks import TRUNKS
from yolo_jax.weights.hub import get_hub_file, load_hub_trunk

INPUT_SIZES = (224, 448)
TOLERANCE = 1e-4
TRUNK_KINDS = [kind for kind, spec in TRUNKS.items() if spec.hub and not spec.extends]
DINOV2_INTERMEDIATE_BLOCK = 9  # The trunk concatenates the outputs of this block and of the last one.


@torch.inference_mode()
def compute_reference_features(trunk_kind: str, images: UInt8[np.ndarray, "N H W 3"]) -> Float[np.ndarray, "N ... C"]:
    """Returns the features from the library that published the weights, with channels last."""
    normalized = (images / 255 - timm.data.IMAGENET_DEFAULT_MEAN) / timm.data.IMAGENET_DEFAULT_STD
    inputs = torch.tensor(normalized).float().permute(0, 3, 1, 2)
    repository = get_hub_file(trunk_kind).repository
    if trunk_kind != "dinov2_small":
        model: Any = timm.create_model(f"hf_hub:{repository}", pretrained=True).eval()
        return model.forward_features(inputs).permute(0, 2, 3, 1).numpy()
    model = transformers.AutoModel.from_pretrained(repository)
    outputs = model(inputs, output_hidden_states=True)
    intermediate_tokens = model.layernorm(outputs.hidden_states[DINOV2_INTERMEDIATE_BLOCK])
    return torch.cat([intermediate_tokens, outputs.last_hidden_state], -1)[:, 1:].numpy()  # Without the class token.


def compute_relative_error(trunk_kind: str, image_files: list[File], input_size: int) -> float:
    """Returns the largest absolute difference, divided by the largest absolute reference value."""
    images = np.stack([decode_and_resize(file, input_size, "antialiased")[0] for file in image_files])
    features_fn = jax.jit(compute_trunk_features, static_argnums=(2, 3))
    actual = np.asarray(features_fn(load_hub_trunk(trunk_kind), images, input_size, "float32"))
    reference = compute_reference_features(trunk_kind, images).reshape(actual.shape)
    return float(np.abs(actual - reference).max() / np.abs(reference).max())


def generate_rows(image_files: list[File]) -> Rows:
    """Yields the table, and then exits with an error if a trunk exceeds `TOLERANCE`."""
    yield "Trunk", *(f"Max relative error, {input_size} pixels" for input_size in INPUT_SIZES)
    failed_kinds = []
    for trunk_kind in TRUNK_KINDS:
        errors = [compute_relative_error(trunk_kind, image_files, input_size) for input_size in INPUT_SIZES]
        yield trunk_kind, *(f"{error:.0e}" for error in errors)
        if not all(error <= TOLERANCE for error in errors):
            failed_kinds.append(trunk_kind)
    if failed_kinds:
        sys.exit(f"The relative error exceeds {TOLERANCE:g} for: {', '.join(failed_kinds)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", help="image files")
    flags = parser.parse_args()
    print(describe_machine("jax", "timm", "transformers"))
    print_table(generate_rows, [File.from_path(path) for path in flags.images])


if __name__ == "__main__":
    main()
