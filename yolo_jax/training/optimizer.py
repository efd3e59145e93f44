"""The optimizers: the one that `config.optimizer` describes, and a caller's optax transformation."""

import re
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float
from ml_collections import ConfigDict

from yolo_jax.models.network import flatten_variables, unflatten_variables
from yolo_jax.ops.fast.newton_schulz import orthogonalize

Params = dict[str, Any]  # Keyed by path, such as "params/trunk/conv1/kernel".

# Of the paper's 135 epochs, 75 are at the peak rate, 30 at a tenth and 30 at a hundredth.
PAPER_DECAY_FRACTIONS = (75 / 135, 105 / 135)
WARMUP_INIT_FACTOR = 0.1  # The paper warms up from 1e-3 to 1e-2.
LINEAR_CONSTANT_FRACTION = 0.4  # Of the run, before the linear schedule starts to decay.
ADAM_B2 = 0.99
MUON_RMS = 0.2
OUTPUT_LAYER_PATTERN = re.compile("/(output1|probe)/")
OUTPUT_KERNEL = "params/head/output1/kernel"
MAX_FULL_RATE_FAN_IN = 256


class StepInfo(NamedTuple):
    """What an optimizer needs to know about the current step.

    Attributes:
      is_finite: whether the loss, gradients and batch statistics are finite. If not, the state must not change.
      gradient_norm: the global norm of the gradients.
      schedule_step: the position in the schedule, from 0 to the run's steps. See `Task.get_schedule_step`.
      stage_step: the steps since the start of the stage.
    """

    is_finite: Bool[Array, ""]
    gradient_norm: Float[Array, ""]
    schedule_step: Float[Array, ""]
    stage_step: Array


class Optimizer(Protocol):
    """Updates the trainable parameters."""

    loss_scale: float

    def init(self, params: Params, previous_state: Any = None) -> Any:
        """Returns the state at the start of a stage. `previous_state` is the state at the end of the stage before."""

    def apply_gradients(
        self, gradients: Params, opt_state: Any, params: Params, step: StepInfo
    ) -> tuple[Params, Any, Array]:
        """Returns the new parameters, the new state, and the learning rate (0 if it is unknown)."""


class ConfiguredOptimizer:
    """SGD, AdamW or Muon, with a schedule. Each stage starts with a new state and its own warm-up."""

    def __init__(self, options: ConfigDict, total_steps: int) -> None:
        self.loss_scale = options.loss_scale
        self._options = options
        self._total_steps = total_steps
        self._transform = create_transform(options)

    def init(self, params: Params, previous_state: Any = None) -> Any:
        return self._transform.init(params)

    def apply_gradients(
        self, gradients: Params, opt_state: Any, params: Params, step: StepInfo
    ) -> tuple[Params, Any, Array]:
        learning_rate = compute_learning_rate(self._options, step.schedule_step, self._total_steps, step.stage_step)
        updates, opt_state = self._transform.update(
            gradients, opt_state, params, is_finite=step.is_finite, gradient_norm=step.gradient_norm
        )
        return optax.tree.add_scale(params, learning_rate, updates), opt_state, learning_rate


class CustomOptimizer:
    """A caller's optax transformation. It receives Flax's nested parameters, {"trunk": ..., "head": ...}."""

    loss_scale = 1.0

    def __init__(self, transform: optax.GradientTransformation) -> None:
        self._transform = transform

    def init(self, params: Params, previous_state: Any = None) -> Any:
        """Reuses every leaf that the previous stage also had, so that a schedule's step count keeps running."""
        previous_leaves = dict(jax.tree.leaves_with_path(previous_state))
        state = _unwrap_random_keys(self._transform.init(_nest_params(params)))
        return jax.tree.map_with_path(lambda path, leaf: jnp.array(previous_leaves.get(path, leaf)), state)

    def apply_gradients(
        self, gradients: Params, opt_state: Any, params: Params, step: StepInfo
    ) -> tuple[Params, Any, Array]:
        nested_params = _nest_params(params)
        state = _wrap_random_keys(opt_state, jax.eval_shape(self._transform.init, nested_params))
        updates, state = self._transform.update(_nest_params(gradients), state, nested_params)
        params = flatten_variables({"params": optax.apply_updates(nested_params, updates)})
        return params, optax.tree.where(step.is_finite, _unwrap_random_keys(state), opt_state), jnp.zeros(())


def _nest_params(params: Params) -> Any:
    return unflatten_variables(params)["params"]


def _is_random_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _unwrap_random_keys(state: Any) -> Any:
    """A checkpoint holds NumPy arrays, so typed keys (as in `optax.add_noise`) are kept as their uint32 data."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_random_key(leaf) else leaf, state)


def _wrap_random_keys(state: Any, template: Any) -> Any:
    def wrap_leaf(leaf: Array, template_leaf: Any) -> Array:
        return jax.random.wrap_key_data(leaf) if _is_random_key(template_leaf) else leaf

    return jax.tree.map(wrap_leaf, state, template)


def compute_learning_rate(
    options: ConfigDict, schedule_step: ArrayLike, total_steps: int, stage_step: ArrayLike
) -> Float[Array, ""]:
    """Returns the learning rate.

    Args:
      options: `config.optimizer`.
      schedule_step: the position in the decay schedule, from 0 to `total_steps`.
      total_steps: the run's length.
      stage_step: the steps since the start of the stage, which determine the warm-up.
    """
    warmup: Any = 1.0
    if options.warmup_steps:
        warmup = optax.linear_schedule(WARMUP_INIT_FACTOR, 1.0, options.warmup_steps)(stage_step)
    if options.schedule == "paper":
        boundaries = {round(fraction * total_steps): 0.1 for fraction in PAPER_DECAY_FRACTIONS}
        decay = optax.piecewise_constant_schedule(1.0, boundaries)(schedule_step)
    elif options.schedule == "cosine":
        decay = optax.cosine_decay_schedule(1.0, total_steps, alpha=0.01)(schedule_step)
    else:
        decay = jnp.minimum(1, (1 - jnp.asarray(schedule_step) / total_steps) / (1 - LINEAR_CONSTANT_FRACTION))
    return jnp.asarray(options.learning_rate * warmup * decay, jnp.float32)


def create_transform(options: ConfigDict) -> optax.GradientTransformationExtraArgs:
    """Returns the transformation from gradients to updates at a learning rate of 1.

    Its `update` takes the keywords `is_finite` and `gradient_norm`. The order of the chain determines the keys of the
    optimizer state in checkpoints.
    """

    def get_kernel_mask(params: Params) -> dict[str, bool]:
        return {path: path.endswith("/kernel") for path in params}

    def get_trunk_mask(params: Params) -> dict[str, bool]:
        return {path: path.startswith("params/trunk/") for path in params}

    weight_decay = optax.add_decayed_weights(options.weight_decay, get_kernel_mask)
    if options.name == "sgd":
        transforms = [weight_decay, skip_if_nonfinite(optax.trace(options.momentum))]
    elif options.name == "adamw":
        transforms = [skip_if_nonfinite(optax.scale_by_adam(b1=options.momentum, b2=ADAM_B2)), weight_decay]
    else:
        transforms = [skip_if_nonfinite(scale_by_muon(options.momentum)), weight_decay]
    clipping = clip_by_precomputed_norm(options.clip_norm) if options.clip_norm else optax.identity()
    trunk_scaling = optax.masked(optax.scale(options.trunk_rate), get_trunk_mask)
    return optax.chain(clipping, *transforms, trunk_scaling, optax.scale(-1))


def clip_by_precomputed_norm(max_norm: float) -> optax.GradientTransformationExtraArgs:
    """Like `optax.clip_by_global_norm`, but reuses the `gradient_norm` that the step computes for its metrics."""

    def update(gradients: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        return optax.tree.scale(max_norm / jnp.maximum(extra_args["gradient_norm"], max_norm), gradients), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


def skip_if_nonfinite(transform: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Wraps `transform` so that its state is unchanged unless `is_finite`."""

    def update(gradients: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        updates, new_state = transform.update(gradients, state, params)
        state = jax.lax.optimization_barrier(optax.tree.where(extra_args["is_finite"], new_state, state))
        # SGD's update is its momentum buffer. Reading that after the barrier lets XLA update the buffer and then the
        # parameters in place; otherwise each needs the other's old value, and both are copied.
        return (state.trace if isinstance(state, optax.TraceState) else updates), state

    return optax.GradientTransformationExtraArgs(transform.init, update)


def scale_by_muon(momentum: float) -> optax.GradientTransformation:
    """`optax.contrib.muon`, with a faster orthogonalization.

    Its updates have the RMS of AdamW's, so that the same learning rates and weight decay suit both.
    """
    settings: dict[str, Any] = {"adam_b2": ADAM_B2, "muon_weight_dimension_numbers": _get_muon_dimension_numbers}
    # optax negates the learning rate, so -1 leaves the updates unscaled; `create_transform` applies the sign. With
    # ns_steps=0, optax only normalizes each matrix, and `update` below runs the Newton-Schulz iterations instead.
    muon = optax.contrib.muon(-1.0, beta=momentum, consistent_rms=MUON_RMS, ns_steps=0, **settings)

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = muon.update(gradients, state, params)
        paths = [path for path, dimension_numbers in _get_muon_dimension_numbers(updates).items() if dimension_numbers]
        matrices = {path: updates[path].reshape(-1, updates[path].shape[-1]) for path in paths}
        scales = {path: MUON_RMS * max(matrices[path].shape) ** 0.5 for path in paths}
        for path, matrix in orthogonalize({path: matrices[path] / scales[path] for path in paths}).items():
            updates[path] = scales[path] * matrix.reshape(updates[path].shape)
        # Adam's update has the same magnitude for every weight, so its effect on the output grows with the fan-in.
        if OUTPUT_KERNEL in updates:
            updates[OUTPUT_KERNEL] *= min(1, MAX_FULL_RATE_FAN_IN / len(updates[OUTPUT_KERNEL]))
        return updates, state

    return optax.GradientTransformation(muon.init, update)


def _get_muon_dimension_numbers(params: Params) -> dict[str, Any]:
    """Muon updates each hidden layer's kernel as a matrix. None selects Adam, for all other parameters."""
    dimension_numbers = dict.fromkeys(params)
    for path, array in params.items():
        # optax also calls this on trees whose masked leaves are not arrays.
        if path.endswith("/kernel") and not OUTPUT_LAYER_PATTERN.search(path) and getattr(array, "ndim", 0) > 1:
            input_axes = tuple(range(array.ndim - 1))
            dimension_numbers[path] = optax.contrib.MuonDimensionNumbers(input_axes, array.ndim - 1)
    return dimension_numbers
