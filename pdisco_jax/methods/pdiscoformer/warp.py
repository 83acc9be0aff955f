"""The equivariance loss's random warp of one image, and the way back for its maps.

Coordinates are (x, y) with y down, and follow torchvision's `affine`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

SHIFT = 0.11  # of the side

Square = Float[Array, "side side channels"]
Points = Float[Array, "side side 2"]


class Warp(NamedTuple):
    angle: Float[Array, ""]  # degrees
    shift: Float[Array, "2"]  # pixels
    scale: Float[Array, ""]


def draw_warp(key: PRNGKeyArray, max_shift: float) -> Warp:
    angle_key, shift_key, scale_key = jax.random.split(key, 3)
    return Warp(
        angle=jax.random.uniform(angle_key, minval=-90, maxval=90),
        shift=jnp.round(jax.random.uniform(shift_key, (2,), minval=-max_shift, maxval=max_shift)),
        scale=jax.random.uniform(scale_key, minval=0.8, maxval=1.4),
    )


def warp_image(image: Square, warp: Warp) -> Square:
    """Samples bilinearly, with zeros outside."""
    side = len(image)
    source = _turn(_points(side) - warp.shift, side, warp.angle, warp.scale)
    corner = jnp.floor(source)
    right, down = jnp.split(source - corner, 2, axis=-1)
    # Gathers are slow on a TPU, so each pixel's four neighbours are laid side by side and read at once.
    padded = jnp.pad(image, ((1, 1), (1, 1), (0, 0)))
    neighbours = jnp.dstack([padded[:-1, :-1], padded[:-1, 1:], padded[1:, :-1], padded[1:, 1:]])
    top_left, top_right, bottom_left, bottom_right = jnp.split(_read(neighbours, corner + 1), 4, axis=-1)
    top = top_left + right * (top_right - top_left)
    bottom = bottom_left + right * (bottom_right - bottom_left)
    return top + down * (bottom - top)


def warp_back(maps: Square, warp: Warp, image_size: int) -> Square:
    """Undoes the shift, then the turn, each by nearest neighbour with zeros outside, in one gather."""
    side = len(maps)
    unturned = jnp.round(_turn(_points(side), side, -warp.angle, 1 / warp.scale))
    unshifted = jnp.round(unturned + warp.shift * side / image_size)
    return _read(maps, unshifted) * _inside(unturned, side)


def _points(side: int) -> Points:
    return jnp.stack(jnp.meshgrid(jnp.arange(side), jnp.arange(side)), axis=-1).astype(jnp.float32)


def _turn(points: Points, side: int, angle: Array, scale: Array) -> Points:
    """Where each point reads from when the image is turned and scaled about its centre."""
    centre = (side - 1) / 2
    x, y = jnp.unstack(points - centre, axis=-1)
    cos, sin = jnp.cos(jnp.radians(angle)), jnp.sin(jnp.radians(angle))
    return centre + jnp.stack([cos * x + sin * y, cos * y - sin * x], axis=-1) / scale


def _inside(points: Points, side: int) -> Array:
    return jnp.all((points >= 0) & (points < side), axis=-1, keepdims=True)


def _read(square: Square, points: Points) -> Square:
    side = len(square)
    x, y = jnp.unstack(points.astype(jnp.int32).clip(0, side - 1), axis=-1)
    return square.reshape(side * side, -1)[y * side + x] * _inside(points, side)
