"""Online clustering of each class's patches, over the whole batch, from inside `shard_map`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pdisco_jax.backbones.base import Grid
from pdisco_jax.methods.base import Scalar
from pdisco_jax.methods.head import FULL, unit
from pdisco_jax.methods.per_class import Prototypes, Similarities, of_class
from pdisco_jax.runtime.devices import BATCH_AXIS

Indices = Int[Array, "batch grid grid"]

_SINKHORN_SOFTNESS = 0.05
_SINKHORN_ROUNDS = 3
_MOMENTUM = 0.99
_CONTRAST_TEMPERATURE = 0.1
_BACKGROUND_WEIGHT = 0.1


class Patches(NamedTuple):
    """A patch has its image's class if it is foreground, and else the background's."""

    labels: Int[Array, " batch"]
    foreground: Bool[Array, "batch grid grid"]
    num_classes: int

    @property
    def classes(self) -> Indices:
        return jnp.where(self.foreground, self.labels[:, None, None], self.num_classes)

    def own(self, similarities: Similarities) -> Float[Array, "batch grid grid parts"]:
        on_object = of_class(similarities, self.labels)
        return jnp.where(self.foreground[..., None], on_object, similarities[..., -1, :])

    def totals(
        self, weights: Float[Array, "batch grid grid parts"], values: Grid | None = None
    ) -> Prototypes:
        """The weighted sum of `values`, or of ones, over each class's patches on all devices."""
        values = jnp.ones_like(weights[..., :1]) if values is None else values
        sides = jnp.stack([self.foreground, ~self.foreground])[..., None] * weights
        # An image has two classes only, so matmuls do this more cheaply than a scatter, and repeatably.
        objects, backgrounds = jnp.einsum("sbhwk,bhwd->sbkd", sides, values, precision=FULL)
        is_class = jax.nn.one_hot(self.labels, self.num_classes)
        by_class = jnp.einsum("bc,bkd->ckd", is_class, objects, precision=FULL)
        return jax.lax.psum(jnp.concatenate([by_class, backgrounds.sum(axis=0, keepdims=True)]), BATCH_AXIS)


def assign(similarities: Similarities, patches: Patches) -> Indices:
    """Sinkhorn-Knopp: each patch's prototype, such that a class's K prototypes share its patches evenly."""
    plan = jnp.exp(patches.own(jax.lax.stop_gradient(similarities)) / _SINKHORN_SOFTNESS)
    # The targets 1 / K and 1 / n scale a whole class alike, and so drop out.
    for _ in range(_SINKHORN_ROUNDS):
        plan /= patches.totals(plan)[patches.classes, :, 0]
        plan /= plan.sum(axis=-1, keepdims=True)
    return plan.argmax(axis=-1)


def updated(prototypes: Prototypes, tokens: Grid, assigned: Indices, patches: Patches) -> Prototypes:
    """Each moves towards the sum of its patches. Classes with no patch in the batch stay."""
    members = jax.nn.one_hot(assigned, prototypes.shape[1])
    moved = _MOMENTUM * prototypes + (1 - _MOMENTUM) * patches.totals(members, unit(tokens))
    return jnp.where(patches.totals(members).any(axis=1, keepdims=True), moved, prototypes)


def contrast(similarities: Similarities, assigned: Indices, patches: Patches) -> Scalar:
    """A patch is nearer to its own prototype than to any other, of any class."""
    logits = similarities / _CONTRAST_TEMPERATURE
    own = jnp.sum(patches.own(logits) * jax.nn.one_hot(assigned, logits.shape[-1]), axis=-1)
    weights = jnp.where(patches.foreground, 1, _BACKGROUND_WEIGHT)
    losses = jax.nn.logsumexp(logits, axis=(-2, -1)) - own
    return jnp.sum(weights * losses) / jax.lax.pmean(weights.sum(), BATCH_AXIS)
