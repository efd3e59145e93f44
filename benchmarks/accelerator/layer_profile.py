"""Times each layer of the training step separately, so XLA cannot fuse across layers as it does in a real step."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

import yolo_jax as yj
from benchmarks.accelerator.context import AcceleratorContext
from benchmarks.tables import Rows
from benchmarks.timing import measure_seconds
from benchmarks.workloads import create_benchmark_model, create_random_images, create_random_objects
from yolo_jax.detector import get_builtin_trunk, list_layers
from yolo_jax.models.layers import LayerConfig
from yolo_jax.models.network import Variables, flatten_variables, get_submodule_variables
from yolo_jax.training.config import defaults
from yolo_jax.training.optimizer import create_transform

QUEUED_CALL_COUNT = 10  # Calls are dispatched together, to amortize the latency of synchronizing with the device.


def measure_milliseconds(function: Callable[..., Any], *args: Any) -> str:
    """Returns the duration of `function(*args)` after compilation, as a table cell."""

    def run_queued_calls() -> None:
        for _ in range(QUEUED_CALL_COUNT):
            result = function(*args)
        jax.block_until_ready(result)

    jax.block_until_ready(function(*args))
    return f"{1000 * measure_seconds(run_queued_calls) / QUEUED_CALL_COUNT:.3f}"


@functools.partial(jax.jit, static_argnums=(0, 1))  # Equal layers with equal shapes compile once.
def run_forward_and_backward(layer: nn.Module, config: LayerConfig, variables: Variables, x: jax.Array) -> Any:
    """Returns the layer's output, and the gradients of its parameters and its input."""

    def apply_layer(params: Any, x: jax.Array) -> Any:
        return layer.apply(variables | {"params": params}, x, config, mutable=["batch_stats"])[0]

    y, vjp_fn = jax.vjp(apply_layer, variables.get("params", {}), x)
    return y, vjp_fn(y)


def generate_rows(context: AcceleratorContext) -> Rows:
    yield "Part", "Output shape", "ms per batch, forward and backward"
    case = context.training_case
    detector = create_benchmark_model(case.model_name)
    images = jax.device_put(create_random_images(case.batch_size, detector.input_size))
    objects = jax.device_put(create_random_objects(case.batch_size))
    augment_args = jax.random.key(0), images, objects, yj.Augmentation()
    yield "Augmentation", str(images.shape[1:]), measure_milliseconds(yj.augment, *augment_args)

    pixels, _ = yj.augment(*augment_args)
    x = pixels.astype(case.dtype)
    for path, layer in list_layers(detector):
        module_name, layer_name = path.split("/")
        module = get_builtin_trunk(detector) if module_name == "trunk" else detector.network.head
        config = LayerConfig(module.batch_norm, module.width, train=True, grid=detector.grid)
        variables = get_submodule_variables(get_submodule_variables(detector.variables, module_name), layer_name)
        layer_args = layer, config, variables, x
        x, _ = run_forward_and_backward(*layer_args)
        yield path, str(x.shape[1:]), measure_milliseconds(run_forward_and_backward, *layer_args)

    gradient_fn = jax.jit(jax.grad(lambda output, objects: yj.yolo_loss(output, objects, detector.grid).total.mean()))
    yield "Loss", "", measure_milliseconds(gradient_fn, x, objects)

    transform = create_transform(defaults().optimizer)
    params = flatten_variables({"params": detector.variables["params"]})
    update_fn = jax.jit(functools.partial(transform.update, is_finite=True))
    yield "SGD with momentum", "", measure_milliseconds(update_fn, params, transform.init(params), params)
