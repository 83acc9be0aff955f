"""Adam with a rate for each parameter group, one gradient clip, and the schedules."""

import math

import jax.numpy as jnp
import optax
from jaxtyping import Array

from pdisco_jax.methods.base import Method, Params

_REFERENCE_BATCH = 16
_DECAYED = ("/kernel", "/prototypes", "/classifier")  # not tokens, norms, gains or biases


def make_optimizer(method: Method, steps_per_epoch: int) -> optax.GradientTransformation:
    settings = method.config.optimizer
    batch_factor = math.sqrt(method.config.train.batch_size / _REFERENCE_BATCH)

    def scale_by_group(updates: Params, _: Params | None) -> Params:
        return {name: x * method.rate(name) * batch_factor for name, x in updates.items()}

    # Checkpoints hold the state under these names.
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(settings.clip_norm)),
        ("adam", optax.scale_by_adam()),
        ("decay", optax.add_decayed_weights(settings.weight_decay, _is_decayed)),
        ("rates", optax.stateless(scale_by_group)),
        ("schedule", optax.scale_by_learning_rate(make_schedule(method, steps_per_epoch))),
    )


def make_schedule(method: Method, steps_per_epoch: int) -> optax.Schedule:
    """The factor on every rate at each step."""
    settings, steps = method.config.optimizer, method.config.train.epochs * steps_per_epoch
    warmup_steps = int(settings.warmup_epochs * steps_per_epoch)
    if settings.schedule == "cosine":
        decay = optax.cosine_decay_schedule(1.0, steps - warmup_steps)
    else:
        decay = optax.exponential_decay(1.0, settings.halve_every * steps_per_epoch, 0.5, staircase=True)

    def warm_up(step: Array) -> Array:
        return jnp.asarray(step + 1) / (warmup_steps + 1)

    return optax.join_schedules([warm_up, decay], [warmup_steps])


def _is_decayed(params: Params) -> dict[str, bool]:
    return {name: name.endswith(_DECAYED) for name in params}
