"""The losses of the paper's section 3, as the authors' code computes them. Classification is in `base`.

Maps have K parts and then the background on their last axis. They saturate to exactly 0 in float32,
so every logarithm and division here has a floor.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pdisco_jax.methods.base import Scalar
from pdisco_jax.methods.head import FULL, Embeddings, Maps, unit


def orthogonality(embeddings: Embeddings) -> Scalar:
    """Different parts look different."""
    directions = unit(embeddings)
    cosines = jnp.matmul(directions, directions.mT, precision=FULL)
    return jnp.mean((cosines - jnp.eye(cosines.shape[-1])) ** 2)


def equivariance(maps: Maps, warped_back: Maps) -> Scalar:
    """Parts move with the image."""
    first, second = (unit(x[..., :-1], axis=(1, 2)) for x in (maps, warped_back))
    return 1 - jnp.sum(first * second, axis=(1, 2)).mean()


def peaks(maps: Maps) -> Float[Array, "batch channels"]:
    """How strongly each channel shows anywhere in each image."""
    return _smooth(maps).max(axis=(1, 2))


def presence(peaks: Float[Array, "batch parts"], group_size: int) -> Scalar:
    """Every part shows in some image of each group."""
    return 1 - peaks.reshape(-1, group_size, peaks.shape[-1]).max(axis=1).mean()


def background(maps: Maps) -> Scalar:
    """The background shows in every image, towards its edges."""
    smoothed = _smooth(maps[..., -1])
    y, x = (jnp.linspace(-1, 1, side) for side in smoothed.shape[1:])
    off_centre = (y[:, None] ** 2 + x**2) / 2
    return -jnp.log(jnp.maximum((smoothed * off_centre).max(axis=(1, 2)), 1e-30)).mean()


def entropy(maps: Maps) -> Scalar:
    """Each patch belongs to one part."""
    return -jnp.sum(maps * jnp.log(jnp.maximum(maps, 1e-7)), axis=-1).mean()


def total_variation(maps: Maps) -> Scalar:
    """Parts are connected regions, of any shape."""
    steps = (jnp.diff(maps, axis=axis) for axis in (1, 2))
    # |x| as x sign(x) has no slope at 0, as in PyTorch. That counts where maps are hard.
    return sum(jnp.sum(step * jnp.sign(step)) for step in steps) / jnp.float32(maps[..., 0].size)


def concentration(maps: Maps) -> Scalar:
    """PDiscoNet's prior, which total variation replaces: each part is one compact blob."""
    parts = maps[..., :-1]
    _, height, width, _ = parts.shape
    mass = jax.lax.stop_gradient(jnp.maximum(parts.sum(axis=(1, 2), keepdims=True), 1e-8))

    def spread(position: Array) -> Array:
        return (position - jnp.sum(parts * position, axis=(1, 2), keepdims=True) / mass) ** 2

    rows, columns = jnp.arange(height)[:, None, None] / height, jnp.arange(width)[:, None] / width
    return jnp.mean(parts * (spread(rows) + spread(columns)))


def _smooth(x: Array) -> Array:
    """A 3 x 3 mean over axes 1 and 2, with no padding."""
    x = x[:, :-2] + x[:, 1:-1] + x[:, 2:]
    return (x[:, :, :-2] + x[:, :, 1:-1] + x[:, :, 2:]) / 9
