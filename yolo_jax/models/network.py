"""The Flax modules `Trunk`, `Head` and `Network`, and functions on their variables."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from yolo_jax import limits
from yolo_jax.errors import UserError, validate_choice
from yolo_jax.models.architectures import HEADS
from yolo_jax.models.background_classes import merge_background_classes
from yolo_jax.models.layers import LayerConfig, Linear, assign_layer_names
from yolo_jax.models.trunks import TRUNKS
from yolo_jax.ops.grid import Grid
from yolo_jax.ops.sharding import call_with_auto_axes, get_batch_spec
from yolo_jax.runtime.trace_cache import cache_shapes

Variables = dict[str, Any]  # Flax's nested {"params": ..., "batch_stats": ...}.
STORED_COLLECTIONS = ("params", "batch_stats")
ALL_STAGES = slice(None)


class BatchModule(nn.Module):
    """A module whose `init` and `apply` accept a batch `x` that is sharded over Explicit mesh axes.

    The output is sharded like `x`, and the variables that these methods return are replicated.
    """

    @nn.nowrap
    def init_with_output(self, rngs: Any, *args: Any, **kwargs: Any) -> Any:
        out_specs = _get_input_spec(args, kwargs), PartitionSpec()
        return call_with_auto_axes(super().init_with_output, (rngs, *args), kwargs, out_specs)

    @nn.nowrap
    def apply(self, variables: Any, *args: Any, **kwargs: Any) -> Any:
        returns_variables = kwargs.get("mutable", False) is not False or kwargs.get("capture_intermediates")
        batch_spec = _get_input_spec(args, kwargs)
        out_specs = (batch_spec, PartitionSpec()) if returns_variables else batch_spec
        return call_with_auto_axes(super().apply, (variables, *args), kwargs, out_specs)


def _get_input_spec(args: tuple[Any, ...], kwargs: dict[str, Any]) -> PartitionSpec:
    return get_batch_spec(args[0] if args else kwargs.get("x"), example_rank=3)


class Trunk(BatchModule):
    """A built-in trunk (backbone), which maps images [N, H, W, 3] to features [N, h, w, C].

    Attributes:
      kind: a key of `TRUNKS`, such as "paper" or "resnet18".
      batch_norm: whether batch norm follows each convolution, unless the architecture specifies it.
      width: the multiplier on each layer's channel count.

    Raises:
      UserError: if `kind` is unknown or `width` is out of range.
    """

    kind: str = "paper"
    batch_norm: bool = True
    width: float = 1.0

    def __post_init__(self) -> None:
        validate_choice("network.trunk", self.kind, TRUNKS)
        _validate_width("network.trunk_width", self.width)
        super().__post_init__()

    @nn.nowrap
    def get_stages(self) -> list[list[tuple[str, nn.Module]]]:
        """Returns the (name, layer) pairs of each stage. Layer numbers continue across stages."""
        stages = TRUNKS[self.kind].stages
        named_layers = assign_layer_names(layer for stage in stages for layer in stage)
        return [[next(named_layers) for _ in stage] for stage in stages]

    @nn.compact
    def __call__(self, x: Any, train: bool = False, frozen: int = 0, part: slice = ALL_STAGES) -> Any:
        """Applies the trunk.

        Args:
          x: normalized images [N, H, W, 3], or the output of the stage before `part`.
          train: whether to use and update the batch statistics.
          frozen: the number of leading stages that use their running statistics even if `train` is True.
          part: the stages to apply.

        Returns:
          The output of the last stage in `part`; by default the features [N, h, w, C].
        """
        for stage_index, stage in list(enumerate(self.get_stages()))[part]:
            config = LayerConfig(self.batch_norm, self.width, train=train and stage_index >= frozen)
            for name, layer in stage:
                x = layer.copy(name=name)(x, config)
        return x

    @nn.nowrap
    def validate_input_size(self, input_size: int) -> None:
        """Raises `UserError` if this trunk does not support square inputs of `input_size` pixels."""
        spec = TRUNKS[self.kind]
        limits.validate_limit(spec.max_input_size, input_size, f"input_size, with {self.kind},")
        if input_size % spec.input_multiple:
            raise UserError(
                f"input_size is {input_size}; with {self.kind} it must be a multiple of {spec.input_multiple}."
            )
        if input_size < spec.stride:
            raise UserError(f"input_size is {input_size}; with {self.kind} it must be at least {spec.stride}.")

    @nn.nowrap
    def get_feature_shape(self, input_size: int) -> tuple[int, ...]:
        """Returns the feature shape (h, w, C) for one image, after `validate_input_size`."""
        self.validate_input_size(input_size)
        return _trace_feature_shape(self.copy(parent=None), input_size)


@functools.cache
def _trace_feature_shape(trunk: Trunk, input_size: int) -> tuple[int, ...]:
    images = jax.ShapeDtypeStruct((1, input_size, input_size, 3), jnp.float32)
    features, _ = jax.eval_shape(
        lambda x: trunk.init_with_output(jax.random.key(0), x, mutable=STORED_COLLECTIONS), images
    )
    return tuple(features.shape[1:])


class Head(BatchModule):
    """A detection head, which maps features [N, h, w, C] to the output grid [N, S, S, 5B + C].

    Attributes:
      kind: a key of `HEADS`. "dense" is the paper's; "conv" accepts features of any size with the same weights.
      batch_norm, width: as for `Trunk`.
      dropout: the dropout rate.
      grid: the layout of the output.
      background_classes: the number of further classes in the softmax, whose objects are not reported. Fine-tuning
        keeps the initial model's other classes in this way. It requires a logistic grid.

    Raises:
      UserError: if `kind` is unknown, or `width`, `dropout` or `background_classes` is out of range.
    """

    kind: str = "dense"
    batch_norm: bool = True
    width: float = 1.0
    dropout: float = 0.5
    grid: Grid = dataclasses.field(default_factory=Grid)
    background_classes: int = 0

    def __post_init__(self) -> None:
        validate_choice("network.head", self.kind, HEADS)
        _validate_width("network.head_width", self.width)
        if not 0 <= self.dropout < 1:
            raise UserError(f"network.dropout is {self.dropout}; it must be at least 0 and below 1.")
        max_count = limits.MAX_CLASSES - self.grid.classes if self.grid.activation == "logistic" else 0
        if not 0 <= self.background_classes <= max_count:
            raise UserError(
                f"background_classes is {self.background_classes}; with {self.grid} it must be from 0 to {max_count}."
            )
        super().__post_init__()

    @property
    def output_layer_grid(self) -> Grid:
        """The layout of the output layer's units: `grid`, with the background classes after its own."""
        return dataclasses.replace(self.grid, classes=self.grid.classes + self.background_classes)

    @nn.compact
    def __call__(self, x: Float[Array, "N H W C"], train: bool = False) -> Float[Array, "N S S depth"]:
        config = LayerConfig(self.batch_norm, self.width, self.dropout, train, self.output_layer_grid)
        for name, layer in assign_layer_names(HEADS[self.kind]):
            x = layer.copy(name=name)(x, config)
        return merge_background_classes(x, self.grid) if self.background_classes else x


class Network(BatchModule):
    """YOLOv1 as a Linen module. `Network()` is the paper's architecture, with batch norm.

    `init` returns the collections "params" and "batch_stats". For training, pass `train=True`, a "dropout" key in
    `rngs`, and `mutable=["batch_stats"]` to `apply`.

    Attributes:
      trunk: any module that takes (x, train), with x [N, H, W, 3] in -1..1, and returns features [N, h, w, C].
      head: maps the features to the output grid, [N, S, S, 5B + C].
    """

    trunk: nn.Module = dataclasses.field(default_factory=Trunk)
    head: Head = dataclasses.field(default_factory=Head)

    def __call__(self, x: Float[ArrayLike, "N H W 3"], train: bool = False) -> Float[Array, "N S S depth"]:
        return self.head(self.trunk(jnp.asarray(x), train), train)


class LinearProbe(nn.Module):
    """A trunk followed by a linear layer with `outputs` units at each feature position, for pretraining."""

    trunk: Trunk
    outputs: int

    @nn.compact
    def __call__(self, x: Float[Array, "N H W 3"], train: bool = False) -> Float[Array, "N h w outputs"]:
        return Linear(self.outputs, name="probe")(self.trunk(x, train).astype(jnp.float32))


def _validate_width(option_name: str, width: float) -> None:
    if not 0 < width <= limits.MAX_WIDTH_MULTIPLIER:
        raise UserError(f"{option_name} is {width}; it must be above 0 and at most {limits.MAX_WIDTH_MULTIPLIER}.")


def initialize_variables(module: nn.Module, key: PRNGKeyArray, input_size: int) -> Variables:
    """Returns randomly initialized variables of `module`, for square images of `input_size` pixels."""

    @jax.jit
    def initialize(key: PRNGKeyArray) -> Any:
        return module.init(key, jnp.zeros((1, input_size, input_size, 3)), mutable=STORED_COLLECTIONS)

    return initialize(key)


@cache_shapes
def get_variable_shapes(module: nn.Module, input_size: int) -> Variables:
    """Returns the result of `initialize_variables` with `jax.ShapeDtypeStruct` leaves, without computing it."""
    return jax.eval_shape(lambda: initialize_variables(module, jax.random.key(0), input_size))


def get_submodule_variables(variables: Variables, name: str) -> Variables:
    """Returns the variables of the submodule `name` ("trunk" or "head"), in the form that its `apply` takes."""
    return {collection: submodules[name] for collection, submodules in variables.items() if name in submodules}


def flatten_variables(variables: Variables) -> dict[str, Any]:
    """Returns the leaves of `variables` keyed by path, such as "params/trunk/conv1/kernel"."""
    return traverse_util.flatten_dict(variables, sep="/")


def unflatten_variables(arrays: dict[str, Any]) -> Variables:
    """Inverts `flatten_variables`."""
    return traverse_util.unflatten_dict(arrays, sep="/")
