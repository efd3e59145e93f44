"""Near-identity initialization, with which a deep network without skip connections trains from the first step."""

import jax.numpy as jnp
import numpy as np

from yolo_jax.models.network import Variables, flatten_variables, unflatten_variables

RANDOM_KERNEL_SCALE = 0.6
IDENTITY_KERNEL_SCALE = 2.4
NORM_BIAS = 0.5  # Moves most batch norm outputs into the positive range, where the activation is the identity.
FIRST_LAYER = "params/trunk/conv1"


def initialize_near_identity(variables: Variables) -> Variables:
    """Returns random `variables` with an identity kernel added to each batch-normalized convolution but the first."""
    arrays = flatten_variables(variables)
    normalized_layers = [path.removesuffix("/norm/bias") for path in arrays if path.endswith("/norm/bias")]
    for layer in normalized_layers:
        kernel = arrays.get(f"{layer}/kernel")
        if kernel is None:  # A layer norm, which has no convolution.
            continue
        size, _, input_channels, output_channels = kernel.shape
        identity_kernel = np.zeros(kernel.shape, np.float32)
        if layer != FIRST_LAYER:
            output_indices = np.arange(output_channels)
            identity_kernel[size // 2, size // 2, output_indices % input_channels, output_indices] = 1
        arrays[f"{layer}/kernel"] = RANDOM_KERNEL_SCALE * kernel + IDENTITY_KERNEL_SCALE * identity_kernel
        arrays[f"{layer}/norm/bias"] = jnp.full(output_channels, NORM_BIAS, jnp.float32)
    return unflatten_variables(arrays)
