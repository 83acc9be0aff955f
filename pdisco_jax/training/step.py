"""One training step: draws, loss, gradients and update, in one program over all devices."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from pdisco_jax.backbones.base import Params
from pdisco_jax.data.batches import Batch
from pdisco_jax.methods.base import Loss, Method, Microbatch, Stage
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.devices import BATCH_AXIS, REPLICATED
from pdisco_jax.runtime.rng import random_key
from pdisco_jax.training.layout import BY_MICROBATCH
from pdisco_jax.training.optimizer import make_optimizer


class TrainState(struct.PyTreeNode):
    step: Array
    params: Params  # the trained ones
    optimizer: optax.OptState
    average: Params  # empty without weight averaging


def split_params(method: Method, params: Params) -> tuple[Params, Params]:
    """The trained parameters, and the frozen ones."""
    trained = {name: x for name, x in params.items() if method.group_of(name)}
    return trained, {name: x for name, x in params.items() if name not in trained}


def initial_state(method: Method, trained: Params, mesh: Mesh) -> TrainState:
    optimizer = make_optimizer(method, Stage("any", 1), steps_per_epoch=1)

    @jax.jit
    def build(params: Params) -> TrainState:
        average = params if method.config.optimizer.average_decay else {}
        return TrainState(jnp.int32(0), params, optimizer.init(params), jax.tree.map(jnp.copy, average))

    return devices.place(build(trained), mesh)


class Gradients(NamedTuple):
    grads: Params
    logged: dict[str, Array]
    buffers: Params


def gradients(
    method: Method, stage: Stage, trained: Params, frozen: Params, batch: Batch, key: PRNGKeyArray
) -> Gradients:
    """The whole batch's gradients, logged values and new buffers, from inside `shard_map`."""
    microbatches, share = jax.tree.leaves(batch)[0].shape[:2]
    places = jnp.arange(microbatches * jax.lax.axis_size(BATCH_AXIS) * share).reshape(microbatches, -1, share)

    def one_microbatch(inputs: tuple[Batch, Array]) -> Gradients:
        part, indices = inputs
        microbatch = Microbatch(method.network.inputs_of(part), part.get("label"), key, indices)

        def loss_of(trained: Params) -> tuple[Array, tuple[Loss, dict[str, Array]]]:
            # A group whose rate is 0 stays in the state, and so in checkpoints, but costs no backward pass.
            held = {name: x for name, x in trained.items() if not method.rate(name, stage)}
            # The method runs its head, and adds its own terms. `terms` adds the cross-entropy of the logits.
            loss = method.loss(trained | jax.lax.stop_gradient(held) | frozen, microbatch, stage)
            terms = method.terms(loss, microbatch.labels)
            total = method.total_loss(terms)
            return total, (loss, {f"loss/{name}": x for name, x in (terms | {"total": total}).items()})

        grads, (loss, logged) = jax.grad(loss_of, has_aux=True)(trained)
        maps, logits = loss.outputs.maps, loss.outputs.logits
        logged["part_usage"] = jax.nn.one_hot(maps.argmax(-1), maps.shape[-1]).mean(axis=(0, 1, 2))
        if logits is not None and microbatch.labels is not None:
            logged["train/top1"] = 100 * jnp.mean(logits.argmax(-1) == microbatch.labels)
        return Gradients(grads, logged, loss.buffers)

    inputs = batch, places[:, jax.lax.axis_index(BATCH_AXIS)]
    return jax.lax.pmean(_accumulate(one_microbatch, inputs, microbatches), BATCH_AXIS)


def _accumulate(
    function: Callable[[tuple[Batch, Array]], Gradients], inputs: tuple[Batch, Array], microbatches: int
) -> Gradients:
    first, traced_once = jax.tree.map(lambda x: x[0], inputs), jax.jit(function)
    if microbatches == 1:
        return function(first)
    zeros = optax.tree.zeros_like(traced_once.eval_shape(first))
    total, _ = jax.lax.scan(lambda x, part: (optax.tree.add(x, traced_once(part)), None), zeros, inputs)
    return optax.tree.scale(1 / microbatches, total)


def make_step(method: Method, stage: Stage, steps_per_epoch: int, mesh: Mesh) -> jax.stages.Wrapped:
    """The jitted function from a state, the frozen parameters and a batch to the next state and its log."""
    config, optimizer = method.config, make_optimizer(method, stage, steps_per_epoch)

    def step(state: TrainState, frozen: Params, batch: Batch) -> tuple[TrainState, dict[str, Array]]:
        key = jax.random.fold_in(random_key(config.seed, "steps"), state.step)
        grads, logged, buffers = gradients(method, stage, state.params, frozen, batch, key)
        updates, optimizer_state = optimizer.update(grads, state.optimizer, state.params)
        params = method.constrain(jax.tree.map(jnp.add, state.params, updates) | buffers)
        average = _update_average(state.average, params, config.optimizer.average_decay, state.step + 1)
        logged["train/gradient_norm"] = optax.tree.norm(grads)
        return TrainState(state.step + 1, params, optimizer_state, average), logged

    sharded = devices.per_device(step, mesh, (REPLICATED, REPLICATED, BY_MICROBATCH), REPLICATED)
    return devices.jit(sharded, donate_argnums=0)


def _update_average(average: Params, params: Params, decay: float, count: Array) -> Params:
    """A debiased exponential moving average, in which the initial weights have no part."""
    if not average:
        return average
    step_size = (1 - decay) / -jnp.expm1(count * math.log(decay))
    return optax.incremental_update(params, average, step_size)
