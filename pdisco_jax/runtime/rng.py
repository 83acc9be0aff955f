"""Random keys that depend on a seed, a purpose and an image's place, and never on the devices."""

import functools
import math

import jax
from jaxtyping import Array, PRNGKeyArray


def random_key(seed: int | Array, purpose: str) -> PRNGKeyArray:
    return jax.random.fold_in(jax.random.key(seed), ("head", "steps", "evaluation", "views").index(purpose))


def image_keys(key: PRNGKeyArray, indices: Array) -> PRNGKeyArray:
    return jax.vmap(functools.partial(jax.random.fold_in, key))(indices)


def gumbel(key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """The numbers of `jax.random.gumbel`, drawn flat. A CPU's compiler takes seconds to unroll short axes."""
    return jax.random.gumbel(key, (math.prod(shape),)).reshape(shape)
