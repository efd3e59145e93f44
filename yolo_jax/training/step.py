"""The training step: one jitted function that is sharded over the batch and donates its state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from yolo_jax.models.network import Variables, flatten_variables, unflatten_variables
from yolo_jax.runtime import devices, distributed
from yolo_jax.training import weight_sharding
from yolo_jax.training.optimizer import StepInfo
from yolo_jax.training.tasks.base import Metrics, Stage, Task

Arrays = dict[str, Array]  # Keyed by path, such as "params/trunk/conv1/kernel".


class TrainState(NamedTuple):
    """The state on the devices. Checkpoints store these fields by position, so their order must not change.

    Attributes:
      params: the parameters that the current stage trains.
      frozen_params: all other parameters, and the projection that maps the teacher's features to distillation targets.
      batch_stats: the batch norm statistics.
      opt_state: the optimizer's state.
      ema_params: the exponential moving average of `params` and `batch_stats`. It is empty if the EMA is disabled.
    """

    params: Arrays
    frozen_params: Arrays
    batch_stats: Arrays
    opt_state: Any
    ema_params: Arrays

    def get_variables(self) -> Variables:
        """Returns the current variables, as Flax's nested collections."""
        return unflatten_variables(self.params | self.frozen_params | self.batch_stats)

    def get_eval_variables(self) -> Variables:
        """Returns the variables to evaluate and save: the EMA, if there is one."""
        return unflatten_variables(self.params | self.frozen_params | self.batch_stats | self.ema_params)


def create_train_state(task: Task, stage: Stage, variables: Variables, previous_opt_state: Any = None) -> TrainState:
    """Returns the state at the start of `stage`, given the variables and the previous stage's optimizer state."""
    params, frozen_params, batch_stats = {}, {}, {}
    for path, array in flatten_variables(variables).items():
        if path.startswith("batch_stats/"):
            batch_stats[path] = array
        elif path.startswith(stage.frozen_prefixes):
            frozen_params[path] = array
        else:
            params[path] = array
    ema_params = jax.tree.map(jnp.copy, params | batch_stats) if task.config.optimizer.average else {}
    return TrainState(params, frozen_params, batch_stats, task.optimizer.init(params, previous_opt_state), ema_params)


def get_train_state_shapes(task: Task, stage: Stage) -> TrainState:
    """Returns the state of `stage` with shapes and dtypes as leaves. Nothing is computed."""
    return jax.eval_shape(lambda variables: create_train_state(task, stage, variables), task.get_variable_shapes())


def get_train_state_shardings(state: TrainState, mesh: Mesh) -> TrainState:
    """Returns the sharding of each leaf of `state`. What the optimizer updates is sharded, and the rest replicated."""
    fields = state.frozen_params, state.batch_stats
    frozen_params, batch_stats = jax.tree.map(lambda _: devices.get_replicated_sharding(mesh), fields)
    shardings: TrainState = weight_sharding.get_weight_shardings(state, mesh)
    return shardings._replace(frozen_params=frozen_params, batch_stats=batch_stats)


def shard_train_state(state: TrainState, mesh: Mesh) -> TrainState:
    """Returns `state`, of which every process has a complete copy, on the devices of `mesh` as the step expects it."""
    return jax.tree.map(distributed.shard_array, state, get_train_state_shardings(state, mesh))


def make_train_step(task: Task, stage: Stage, mesh: Mesh) -> Callable[..., tuple[TrainState, Metrics]]:
    """Returns the jitted `train_step(state, constants, batch, step) -> (state, metrics)` of one stage.

    Its random keys depend only on the seed and `step`. `constants` is `task.constants`. A step with a non-finite loss,
    gradient or batch statistic leaves the state unchanged, and returns `metrics["finite"] = False`. `state` is
    sharded as by `shard_train_state`.
    """
    config, optimizer = task.config, task.optimizer

    def compute_gradients(
        state: TrainState, constants: Any, batch: Any, key: PRNGKeyArray
    ) -> tuple[Arrays, Arrays, Metrics]:
        def compute_scaled_loss(params: Arrays) -> tuple[Array, tuple[Metrics, Variables]]:
            variables = state._replace(params=params).get_variables()
            metrics, updated_variables = task.compute_loss(stage, variables, constants, batch, key)
            return metrics["loss"] * optimizer.loss_scale / config.accumulate, (metrics, updated_variables)

        with weight_sharding.use_model_parallel_layers(state.params, mesh):
            gradients, (metrics, updated_variables) = jax.grad(compute_scaled_loss, has_aux=True)(state.params)
        gradients = weight_sharding.shard_gradients(gradients, mesh)
        return gradients, state.batch_stats | flatten_variables(updated_variables), metrics

    def accumulate_gradients(
        state: TrainState, constants: Any, batch: Any, key: PRNGKeyArray
    ) -> tuple[Arrays, Arrays, Metrics]:
        def add_microbatch(carry: tuple[Arrays, Arrays], inputs: Any) -> tuple[tuple[Arrays, Arrays], Metrics]:
            gradient_sum, batch_stats = carry
            gradients, batch_stats, metrics = compute_gradients(
                state._replace(batch_stats=batch_stats), constants, *inputs
            )
            return (optax.tree.add(gradient_sum, gradients), batch_stats), metrics

        # Interleaved, so that every microbatch spans all devices and no example moves between them.
        microbatches = jax.tree.map(lambda x: x.reshape(-1, config.accumulate, *x.shape[1:]).swapaxes(0, 1), batch)
        keys = jax.random.split(key, config.accumulate)
        initial_carry = optax.tree.zeros_like(state.params), state.batch_stats
        (gradients, batch_stats), metrics = jax.lax.scan(add_microbatch, initial_carry, (microbatches, keys))
        return gradients, batch_stats, jax.tree.map(jnp.mean, metrics)

    def train_step(state: TrainState, constants: Any, batch: Any, step: Array) -> tuple[TrainState, Metrics]:
        key = jax.random.fold_in(jax.random.key(config.seed), step)
        gradient_fn = compute_gradients if config.accumulate == 1 else accumulate_gradients
        gathered_state = state._replace(params=weight_sharding.gather_params(state.params, mesh))
        gradients, batch_stats, metrics = gradient_fn(gathered_state, constants, batch, key)

        gradient_norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(metrics["loss"] + gradient_norm + optax.tree.norm(batch_stats))
        stage_step = step - stage.first_step
        step_info = StepInfo(is_finite, gradient_norm, task.get_schedule_step(stage, stage_step), stage_step)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # Muon divides its matrices among these devices.
            params, opt_state, learning_rate = optimizer.apply_gradients(
                gradients, state.opt_state, state.params, step_info
            )

        ema_params = state.ema_params
        if config.optimizer.average:
            # The decay starts low, so that the EMA quickly forgets the initial weights.
            ema_decay = jnp.minimum(config.optimizer.average, (stage_step + 1) / (stage_step + 10))
            ema_params = optax.incremental_update(params | batch_stats, ema_params, 1 - ema_decay)

        # On a non-finite step, keep the old values. `apply_gradients` has already done that for `opt_state`.
        old_values = state.params, state.batch_stats, state.ema_params
        params, batch_stats, ema_params = optax.tree.where(is_finite, (params, batch_stats, ema_params), old_values)
        metrics |= {"gradient_norm": gradient_norm, "finite": is_finite, "learning_rate": learning_rate}
        return TrainState(params, state.frozen_params, batch_stats, opt_state, ema_params), metrics

    replicated, batch_sharding = devices.get_replicated_sharding(mesh), devices.get_batch_sharding(mesh)
    state_shardings = get_train_state_shardings(get_train_state_shapes(task, stage), mesh)
    in_shardings = state_shardings, replicated, batch_sharding, replicated
    return jax.jit(train_step, in_shardings=in_shardings, out_shardings=(state_shardings, replicated), donate_argnums=0)
