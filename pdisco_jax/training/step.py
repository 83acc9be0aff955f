"""One training step: draws, loss, gradients and update, in one program over all devices."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from clu.metrics import Average
from flax import struct
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, PRNGKeyArray
from ml_collections import ConfigDict

from pdisco_jax import devices
from pdisco_jax.data.pipeline import Batch
from pdisco_jax.devices import BATCH_AXIS, REPLICATED
from pdisco_jax.errors import UserError
from pdisco_jax.methods.base import Loss, Method, Stage
from pdisco_jax.methods.network import Params
from pdisco_jax.training.optimizer import make_optimizer

# A batch is [passes, images of a pass, ...], and the devices share each pass.
BY_PASS = PartitionSpec(None, BATCH_AXIS)


class TrainState(struct.PyTreeNode):
    step: Array
    params: Params  # the trained ones
    optimizer: optax.OptState
    average: Params  # empty without weight averaging


Step = Callable[[TrainState, Params, Batch], tuple[TrainState, dict[str, Average]]]


@dataclasses.dataclass(frozen=True)
class BatchPlan:
    """How a batch is cut into passes, whose gradients are accumulated, and over devices."""

    mesh: Mesh
    passes: int

    @classmethod
    def of(cls, train: ConfigDict) -> Self:
        mesh = devices.make_mesh(train.num_devices)
        batch, group = train.batch_size, train.group_size
        if batch % mesh.size:
            raise UserError(
                f"{mesh.size} devices cannot share a batch of {batch}. "
                "Change train.batch_size or train.num_devices."
            )
        possible = [n for n in range(1, batch + 1) if batch % (n * math.lcm(group, mesh.size)) == 0]
        passes = train.accumulation_steps or max(
            n for n in possible if n == 1 or batch >= n * group * mesh.size
        )
        if passes not in possible:
            raise UserError(
                f"train.accumulation_steps is {passes}, but each pass needs whole groups of {group} that "
                f"{mesh.size} devices can share. Choose from {', '.join(map(str, possible))}."
            )
        return cls(mesh, passes)

    def suited_to(self, method: Method) -> Self:
        if method.spans_batch and method.config.train.accumulation_steps > 1:
            raise UserError(
                "This recipe needs the whole batch at once, so train.accumulation_steps must be 0 or 1. "
                "To save memory, set train.remat."
            )
        return dataclasses.replace(self, passes=1) if method.spans_batch else self

    def place(self, batch: Batch) -> Batch:
        cut = jax.tree.map(lambda x: x.reshape(self.passes, -1, *x.shape[1:]), batch)
        return devices.place(cut, self.mesh, BY_PASS)


def split_params(method: Method, params: Params) -> tuple[Params, Params]:
    """The trained parameters, and the frozen ones."""
    trained = {name: x for name, x in params.items() if method.parameter_group(name)}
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
    updates: Params


def gradients(
    method: Method, stage: Stage, trained: Params, frozen: Params, batch: Batch, key: PRNGKeyArray
) -> Gradients:
    """The whole batch's, from inside `shard_map`."""
    passes, share = batch["label"].shape
    places = jnp.arange(passes * jax.lax.axis_size(BATCH_AXIS) * share).reshape(passes, -1, share)

    def one_pass(inputs: tuple[Batch, Array]) -> Gradients:
        part, indices = inputs
        draws = jax.vmap(functools.partial(method.draw, key))(indices)
        seen = method.network.inputs_of(part)

        def loss_of(trained: Params) -> tuple[Array, Loss]:
            # A group whose rate is 0 stays in the state, and so in checkpoints, but costs no backward pass.
            held = {name: x for name, x in trained.items() if not method.rate(name, stage)}
            loss = method.loss(
                trained | jax.lax.stop_gradient(held) | frozen, seen, part["label"], draws, stage
            )
            return loss.total, loss

        grads, loss = jax.grad(loss_of, has_aux=True)(trained)
        return Gradients(grads, loss.logged | {"loss/total": loss.total}, loss.updates)

    inputs = batch, places[:, jax.lax.axis_index(BATCH_AXIS)]
    return jax.lax.pmean(_mean_over_passes(one_pass, inputs, passes), BATCH_AXIS)


def _mean_over_passes(function: Callable, inputs: tuple[Batch, Array], passes: int) -> Gradients:
    first, traced_once = jax.tree.map(lambda x: x[0], inputs), jax.jit(function)
    if passes == 1:
        return function(first)
    zeros = optax.tree.zeros_like(traced_once.eval_shape(first))
    total, _ = jax.lax.scan(
        lambda total, part: (optax.tree.add(total, traced_once(part)), None), zeros, inputs
    )
    return optax.tree.scale(1 / passes, total)


def make_step(method: Method, stage: Stage, steps_per_epoch: int, mesh: Mesh) -> Step:
    config, optimizer = method.config, make_optimizer(method, stage, steps_per_epoch)

    def step(state: TrainState, frozen: Params, batch: Batch) -> tuple[TrainState, dict[str, Average]]:
        key = jax.random.fold_in(random_key(config.seed, "steps"), state.step)
        grads, logged, unlearnt = gradients(method, stage, state.params, frozen, batch, key)
        updates, optimizer_state = optimizer.update(grads, state.optimizer, state.params)
        params = method.constrain(jax.tree.map(jnp.add, state.params, updates) | unlearnt)
        average = _update_average(state.average, params, config.optimizer.average_decay, state.step + 1)
        logged["train/gradient_norm"] = optax.tree.norm(grads)
        metrics = {name: Average(total=value, count=jnp.int32(1)) for name, value in logged.items()}
        return TrainState(state.step + 1, params, optimizer_state, average), metrics

    sharded = devices.per_device(step, mesh, (REPLICATED, REPLICATED, BY_PASS), REPLICATED)
    return devices.jit(sharded, donate_argnums=0)


def random_key(seed: int, purpose: str) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.key(seed), ("head", "steps", "evaluation", "views").index(purpose))


def image_keys(key: PRNGKeyArray, indices: Array) -> PRNGKeyArray:
    """What is drawn from these belongs to an image's place in its split, whatever the batches and devices."""
    return jax.vmap(functools.partial(jax.random.fold_in, key))(indices)


def _update_average(average: Params, params: Params, decay: float, count: Array) -> Params:
    """An exponential mean of the steps so far, so the random start has no weight in it."""
    if not average:
        return average
    weight = (1 - decay) / -jnp.expm1(count * math.log(decay))
    return {name: x + weight * (params[name] - x) for name, x in average.items()}
