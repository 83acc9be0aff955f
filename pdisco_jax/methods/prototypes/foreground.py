"""The supplement's ways to tell the object's patches from the background's, from inside `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from pdisco_jax.backbones.base import Grid
from pdisco_jax.methods.head import FULL, unit
from pdisco_jax.runtime import resampling
from pdisco_jax.runtime.devices import BATCH_AXIS

Scores = Float[Array, "batch grid grid"]
Mask = Bool[Array, "batch grid grid"]

_BACKGROUND_SHARE = 0.4
_SQUARINGS = 7


def principal_scores(tokens: Grid) -> Scores:
    """Each unit token along the whole batch's first principal component, whose sign is arbitrary."""
    rows = unit(tokens)
    rows -= _mean(rows, axis=(0, 1, 2))
    power = jax.lax.psum(jnp.einsum("bhwi,bhwj->ij", rows, rows, precision=FULL), BATCH_AXIS)
    for _ in range(_SQUARINGS):  # An accelerator squares a matrix far faster than it decomposes one.
        power /= jnp.maximum(jnp.trace(power), 1e-30)
        power = jnp.matmul(power, power, precision=FULL)
    return jnp.matmul(rows, power[power.diagonal().argmax()], precision=FULL)


def cut_and_orient(scores: Scores) -> Mask:
    """Cuts half way along the batch's range. The side that is commoner on the borders is the background."""
    high = scores > (jax.lax.pmin(scores.min(), BATCH_AXIS) + jax.lax.pmax(scores.max(), BATCH_AXIS)) / 2
    border = np.pad(np.zeros(np.subtract(scores.shape[1:], 2), bool), 1, constant_values=True)
    on_border, overall = _mean(high[:, border]), _mean(high)
    high_is_background = jnp.where(on_border == overall, overall > 0.5, on_border > overall)
    return high != high_is_background


def most_salient(saliency: Scores) -> Mask:
    """Each image's most salient patches, for PaPr and for attention rollout."""
    return saliency >= jnp.quantile(saliency, _BACKGROUND_SHARE, axis=(1, 2), keepdims=True)


def papr_saliency(features: Grid, grid: int) -> Scores:
    """The mean of a convolutional network's last feature map."""
    weights = resampling.bicubic(features.shape[1], grid, align_corners=True)
    return resampling.resize(features.mean(axis=-1, keepdims=True), weights)[..., 0]


def _mean(x: Array, axis: tuple[int, ...] | None = None) -> Array:
    return jax.lax.pmean(x.mean(axis), BATCH_AXIS)
