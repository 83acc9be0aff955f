"""The whole pipeline as one function of arrays, for export: from photos of one size to labels and masks.

It follows what `predict` does with Pillow, by matmuls, which converters take at any size.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt8

from pdisco_jax.backbones.base import Params
from pdisco_jax.masks.outline import vote
from pdisco_jax.masks.regions import object_region
from pdisco_jax.methods.head import FULL
from pdisco_jax.methods.network import Network

Photos = Float[Array, "batch height width 3"]
Boxes = Float[Array, "batch 4"]  # left, top, right and bottom, in pixels


def find_boxes(network: Network, params: Params, photos: Photos) -> Boxes:
    """What the model sees of each photo."""
    width, height = (jnp.ones_like(x).sum(axis=1) for x in (photos[:, 0, :, 0], photos[:, :, 0, 0]))
    sizes = jnp.stack([width, height] * 2, axis=1)
    whole = sizes * jnp.array([0.0, 0, 1, 1])
    if network.second_look:
        return sizes * jax.vmap(object_region)(
            network.first_look(params, squashed(photos, whole, network.view.size))
        )
    margins = (sizes - jnp.minimum(width, height)[:, None]) / 2 * (network.framing == "centre")
    return whole + margins * jnp.array([1.0, 1, -1, -1])


def squashed(
    photos: Photos, boxes: Boxes, side: int, is_smooth: bool = True
) -> Float[Array, "batch side side 3"]:
    """Pillow's resizing of each box, with its bilinear filter or else its box filter."""

    def weights(axis: int) -> Float[Array, "batch side length"]:
        start, step = boxes[:, axis, None, None], (boxes[:, axis + 2] - boxes[:, axis])[:, None, None] / side
        centres = start + (jnp.arange(side)[:, None] + 0.5) * step
        distances = jnp.abs(_centres(photos, axis)[:, None] - centres) / jnp.maximum(step, 1)
        taps = jnp.maximum(1 - distances, 0) if is_smooth else (distances <= 0.5).astype(jnp.float32)
        return taps / jnp.maximum(taps.sum(axis=2, keepdims=True), 1e-6)

    narrowed = jnp.round(jnp.einsum("bxw,bhwc->bhxc", weights(0), photos, precision=FULL))
    return jnp.round(jnp.einsum("byh,bhxc->byxc", weights(1), narrowed, precision=FULL))


def masks_of(
    maps: Array, photos: Photos, boxes: Boxes, is_outlined: bool
) -> UInt8[Array, "batch height width"]:
    """Each pixel's part, from 1, or 0. Outside its box, a photo is background."""
    side, boxes = maps.shape[1], jnp.round(boxes)
    across, down = (
        (_centres(photos, n) - boxes[:, n, None]) / (boxes[:, n + 2] - boxes[:, n])[:, None] * side - 0.5
        for n in (0, 1)
    )

    def at(values: Array, rows: Array, columns: Array) -> Array:
        first, second = (
            jnp.maximum(1 - jnp.abs(x.clip(0, side - 1)[..., None] - jnp.arange(side)), 0)
            for x in (rows, columns)
        )
        lowered = jnp.einsum("bhy,byxk->bhxk", first, values, precision=FULL)
        return jnp.einsum("bwx,bhxk->bhwk", second, lowered, precision=FULL)

    enlarged = at(maps, down, across)
    inside = enlarged[..., :-1].max(axis=-1) >= enlarged[..., -1]
    if is_outlined:
        coarse = jnp.concatenate(
            [squashed(photos, boxes, side, is_smooth=False), 1 - 2 * maps[..., -1:]], axis=-1
        )
        taps = [(jnp.floor(down) + y, jnp.floor(across) + x) for y in range(-1, 3) for x in range(-1, 3)]
        distances = [(y - down)[:, :, None] ** 2 + (x - across)[:, None] ** 2 for y, x in taps]
        votes = (vote(at(coarse, *tap), photos, x) for tap, x in zip(taps, distances, strict=True))
        inside = jnp.greater(sum(votes), 0)
    in_rows, in_columns = (jnp.abs(x + 0.5 - side / 2) < side / 2 for x in (down, across))
    inside &= in_rows[:, :, None] & in_columns[:, None]
    return jnp.where(inside, enlarged[..., :-1].argmax(axis=-1) + 1, 0).astype(jnp.uint8)


def _centres(photos: Photos, axis: int) -> Float[Array, "batch length"]:
    """The pixels' x or y."""
    return jnp.cumsum(jnp.ones_like(photos[:, :, 0, 0] if axis else photos[:, 0, :, 0]), axis=1) - 0.5
