"""Adam or SGD with a rate for each parameter group, one gradient clip, and the schedules."""

import math

import jax.numpy as jnp
import optax
from jaxtyping import Array
from ml_collections import ConfigDict

from pdisco_jax.methods.base import Method, Stage
from pdisco_jax.methods.network import Params

_MOMENTUM = 0.9
_DECAYED = ("/kernel", "/prototypes", "/classifier")  # not tokens, norms, gains or biases


def make_optimizer(method: Method, stage: Stage, steps_per_epoch: int) -> optax.GradientTransformation:
    """Its state has the same form in every stage, and starts as zeros."""
    settings = method.config.optimizer
    batch_factor = math.sqrt(method.config.train.batch_size / settings.reference_batch)

    def add_l2(grads: Params, params: Params) -> Params:
        return {name: x + settings.l2 * method.has_l2(name) * params[name] for name, x in grads.items()}

    def scale_by_group(updates: Params, _: Params | None) -> Params:
        return {name: x * method.rate(name, stage) * batch_factor for name, x in updates.items()}

    # Checkpoints hold the state under these names.
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()),
        *([("l2", optax.stateless(add_l2))] if settings.l2 else []),
        ("adam", optax.scale_by_adam()) if settings.name == "adam" else ("momentum", optax.trace(_MOMENTUM)),
        ("decay", optax.add_decayed_weights(settings.weight_decay, _is_decayed)),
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
        decay = optax.exponential_decay(
            1.0, settings.drop_every * steps_per_epoch, settings.drop_to, staircase=True
        )
    else:
        decay = optax.constant_schedule(1.0)

    def warm_up(step: Array) -> Array:
        return jnp.asarray(step + 1) / (warmup_steps + 1)

    whole = optax.join_schedules([warm_up, decay], [warmup_steps])
    return lambda step: whole(step + first_epoch * steps_per_epoch)


def _is_decayed(params: Params) -> dict[str, bool]:
    return {name: name.endswith(_DECAYED) for name in params}
