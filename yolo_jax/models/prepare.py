"""Inference optimizations: batch norm folding, precomputed kernels, and per-image execution of early stages.

The layers do not depend on this module. Flax interceptors replace their calls by calls that use the weights in the
"prepared" collection.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from yolo_jax.models.layers import NORM_EPSILON, Affine, Conv, add_bias, apply_activation
from yolo_jax.models.network import STORED_COLLECTIONS, Trunk, Variables, flatten_variables, unflatten_variables
from yolo_jax.models.transformer import Block
from yolo_jax.ops.fast.chunking import map_chunks
from yolo_jax.ops.fast.convolution import conv2d, precompute_cpu_kernel
from yolo_jax.ops.fast.dense import QuantizedMatrix, apply_dense, quantize_int8, transpose_if_large
from yolo_jax.runtime.devices import has_native_bfloat16

PREPARED_COLLECTION = "prepared"
# For each prepared array, the stored arrays of the same layer that it replaces.
REPLACED_ARRAYS = {"kernel": ("kernel",), "bias": ("bias", "norm/scale", "norm/bias", "norm/mean", "norm/var")}
# The activations' dtype for each precision. "int8" quantizes only the dense layers of transformer blocks.
ACTIVATION_DTYPES = {"float32": "float32", "bfloat16": "bfloat16", "int8": "bfloat16"}
UNQUANTIZED_BLOCK = "block1"  # In int8 it would add more error than all the other blocks together.

# A CPU runs the first stages on one image at a time, so that their large activations stay in its cache. This is not
# faster for a small input, nor for a stage with many parameters, which would be read again for each image.
MAX_PER_IMAGE_STAGES = 4
MIN_PER_IMAGE_INPUT_SIZE = 256
MAX_PER_IMAGE_STAGE_PARAMS = 1 << 26


def get_fastest_precision() -> str:
    """Returns the default inference precision of a transformer: "int8" on a CPU with bfloat16, else "float32"."""
    return "int8" if jax.default_backend() == "cpu" and has_native_bfloat16() else "float32"


def prepare_variables(module: nn.Module, variables: Variables, input_size: int, precision: str) -> Variables:
    """Precomputes the weights of each `Conv` and `Affine` layer of `module` for the default backend.

    Args:
      module: a module that takes (images, train).
      variables: its variables.
      input_size: the side length of its input images.
      precision: a key of `ACTIVATION_DTYPES`.

    Returns:
      Variables for `apply_prepared`, without the stored arrays that were replaced. Unchanged kernels are not copied.
    """
    prepared_arrays = flatten_variables(_compute_prepared_collection(module, variables, input_size, precision))
    replaced_paths = set()
    for path in prepared_arrays:
        layer_path, array_name = path.removeprefix(f"{PREPARED_COLLECTION}/").rsplit("/", 1)
        for replaced_name in REPLACED_ARRAYS.get(array_name, ()):
            replaced_paths |= {f"{collection}/{layer_path}/{replaced_name}" for collection in STORED_COLLECTIONS}
    stored_arrays = {
        path: jnp.asarray(array) for path, array in flatten_variables(variables).items() if path not in replaced_paths
    }
    return unflatten_variables(stored_arrays | prepared_arrays)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _compute_prepared_collection(module: nn.Module, variables: Variables, input_size: int, precision: str) -> Variables:
    # The forward pass only provides each layer's input shape and dtype. XLA removes it as dead code.
    x = jnp.zeros((1, input_size, input_size, 3), ACTIVATION_DTYPES[precision])
    with nn.intercept_methods(functools.partial(_prepare_layer, precision)):
        _, collections = module.apply(variables, x, False, mutable=[PREPARED_COLLECTION])
    return dict(collections)


def apply_prepared(module: nn.Module, variables: Variables, *args: Any, **kwargs: Any) -> Any:
    """Calls `module.apply`, with `variables` that are either plain or the result of `prepare_variables`."""
    with nn.intercept_methods(_apply_prepared_layer):
        return module.apply(variables, *args, **kwargs)


def apply_trunk(
    trunk: nn.Module, variables: Variables, images: Any, size: int, preprocess: Callable[[Any], Array]
) -> Float[Array, "N h w C"]:
    """Computes a trunk's features in inference mode.

    Args:
      trunk: a module that takes (x, train).
      variables: its plain or prepared variables.
      images: a batch of images.
      size: the side length of the images that `preprocess` returns.
      preprocess: maps a batch of images to the trunk's input.

    Returns:
      The features.
    """
    stage_count = _count_per_image_stages(trunk, variables, size)
    if images.shape[0] == 1 or not stage_count:
        return jnp.asarray(apply_prepared(trunk, variables, preprocess(images), False))

    def apply_early_stages(images: Any) -> Any:
        return apply_prepared(trunk, variables, preprocess(images), part=slice(stage_count))

    apply_per_image = functools.partial(map_chunks, apply_early_stages, min_chunk_size=1)
    x = jax.lax.platform_dependent(images, cpu=apply_per_image, default=apply_early_stages)
    return jnp.asarray(apply_prepared(trunk, variables, x, part=slice(stage_count, None)))


def _count_per_image_stages(trunk: nn.Module, variables: Variables, input_size: int) -> int:
    """Returns the number of leading stages of `trunk` that a CPU runs on one image at a time."""
    if not isinstance(trunk, Trunk) or input_size < MIN_PER_IMAGE_INPUT_SIZE:
        return 0
    stages = trunk.get_stages()[:MAX_PER_IMAGE_STAGES]
    for stage_index, stage in enumerate(stages):
        stage_variables = [collection.get(name) for collection in variables.values() for name, _ in stage]
        if sum(array.size for array in jax.tree.leaves(stage_variables)) > MAX_PER_IMAGE_STAGE_PARAMS:
            return stage_index
    return len(stages)


def _is_preparable_call(context: Any) -> bool:
    """Returns whether the intercepted method is `Conv.__call__` or `Affine.apply_affine`."""
    if isinstance(context.module, Conv):
        return bool(context.method_name == "__call__")
    return isinstance(context.module, Affine) and context.method_name == "apply_affine"


def _prepare_layer(precision: str, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """A Flax interceptor that calls `method` and stores the layer's precomputed weights in `PREPARED_COLLECTION`."""
    y = method(*args, **kwargs)
    if not _is_preparable_call(context):
        return y
    layer, x = context.module, args[0]
    is_cpu = jax.default_backend() == "cpu"
    kernel, bias = fold_batch_norm(layer.variables)
    if precision == "int8" and isinstance(layer.parent, Block) and layer.parent.name != UNQUANTIZED_BLOCK:
        kernel = QuantizedMatrix(*quantize_int8(kernel, 0))
    else:
        kernel = kernel if kernel.dtype == x.dtype else kernel.astype(x.dtype)
        if is_cpu and isinstance(layer, Affine):
            kernel = transpose_if_large(kernel)
    if is_cpu and isinstance(layer, Conv):
        cpu_kernel = precompute_cpu_kernel(kernel, layer.stride, x.shape[1] * x.shape[2])
        layer.put_variable(PREPARED_COLLECTION, "cpu_kernel", cpu_kernel)
    if kernel is not layer.variables["params"]["kernel"]:
        layer.put_variable(PREPARED_COLLECTION, "kernel", kernel)
    layer.put_variable(PREPARED_COLLECTION, "bias", bias)
    return y


def fold_batch_norm(layer_variables: Variables) -> tuple[Any, Any]:
    """Returns a layer's kernel and bias, with its batch norm folded into them if it has one."""
    params = layer_variables["params"]
    if "bias" in params:
        return params["kernel"], params["bias"]
    batch_stats = layer_variables["batch_stats"]["norm"]
    scale = params["norm"]["scale"] * jax.lax.rsqrt(batch_stats["var"] + NORM_EPSILON)
    return params["kernel"] * scale[None, None, None], params["norm"]["bias"] - batch_stats["mean"] * scale


def _apply_prepared_layer(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """A Flax interceptor that applies a layer's prepared weights in place of `method`, if it has any."""
    layer = context.module
    if not (_is_preparable_call(context) and layer.has_variable(PREPARED_COLLECTION, "bias")):
        return method(*args, **kwargs)
    x = args[0]
    weights = {**layer.variables.get("params", {}), **layer.variables[PREPARED_COLLECTION]}
    if isinstance(layer, Conv):
        y = conv2d(x, weights["kernel"], layer.stride, layer.dilation, weights.get("cpu_kernel"))
        return apply_activation(add_bias(y, weights["bias"]), layer.negative_slope)
    y = add_bias(apply_dense(x.reshape(-1, x.shape[-1]), weights["kernel"]), weights["bias"])
    return y.astype(x.dtype).reshape(*x.shape[:-1], -1)
