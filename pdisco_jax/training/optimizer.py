"""Adam or SGD with a rate for each parameter group, one gradient clip, and the schedules."""

import math

import jax.numpy as jnp
import optax
from jaxtyping import Array
from ml_collections import ConfigDict

from pdisco_jax.backbones.base import Params
from pdisco_jax.methods.base import Method, Stage

_MOMENTUM = 0.9


def make_optimizer(method: Method, stage: Stage, steps_per_epoch: int) -> optax.GradientTransformation:
    """A stage's optimiser. Its state has the same form in every stage, and starts as zeros."""
    settings = method.config.optimizer
    batch_factor = math.sqrt(method.config.train.batch_size / settings.reference_batch)

    def add_l2(grads: Params, params: Params) -> Params:
        applies = {name: not method.l2_groups or method.group_of(name) in method.l2_groups for name in grads}
        return {name: x + settings.l2 * applies[name] * params[name] for name, x in grads.items()}

    def is_decayed(params: Params) -> dict[str, bool]:
        spared = *method.network.backbone.spec.no_weight_decay, *method.network.head.no_weight_decay
        return {name: x.ndim > 1 and name not in spared for name, x in params.items()}

    def scale_by_group(updates: Params, _: Params | None) -> Params:
        return {name: x * method.rate(name, stage) * batch_factor for name, x in updates.items()}

    # Checkpoints hold the state under these names.
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()),
        *([("l2", optax.stateless(add_l2))] if settings.l2 else []),
        ("adam", optax.scale_by_adam()) if settings.name == "adam" else ("momentum", optax.trace(_MOMENTUM)),
        ("decay", optax.add_decayed_weights(settings.weight_decay, is_decayed)),
        ("rates", optax.stateless(scale_by_group)),
        ("schedule", optax.scale_by_learning_rate(make_schedule(method.config, stage, steps_per_epoch))),
    )


def make_schedule(config: ConfigDict, stage: Stage, steps_per_epoch: int) -> optax.Schedule:
    """The factor on every rate at each step of the stage."""
    if (first_epoch := stage.schedule_from) is None:
        return optax.constant_schedule(1.0)
    settings, steps = config.optimizer, config.train.epochs * steps_per_epoch
    warmup_steps = int(settings.warmup_epochs * steps_per_epoch)
    if settings.schedule == "cosine":
        decay = optax.cosine_decay_schedule(1.0, max(steps - warmup_steps, 1))
    elif settings.schedule == "step":
        every = settings.drop_every * steps_per_epoch
        decay = optax.exponential_decay(1.0, every, settings.drop_to, staircase=True)
    else:
        decay = optax.constant_schedule(1.0)

    def warm_up(step: Array) -> Array:
        return jnp.asarray(step + 1) / (warmup_steps + 1)

    whole = optax.join_schedules([warm_up, decay], [warmup_steps])
    return lambda step: whole(step + first_epoch * steps_per_epoch)
