"""Moves a foreground that is known by patches onto the image's edges."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from PIL import Image

from pdisco_jax.runtime import resampling

PIXELS_PER_PATCH = 7  # along a side, in the CRF

Colours = Float[Array, "batch side side 3"]  # from 0 to 255

SCORE_PER_LOGIT = 0.15  # for a taught classifier's logits
GAIN = 10.0  # from a probe's scores, which span about 1, to logits
_PAIRWISE = 12.0
_COLOUR_WIDTH = 14.0  # of 255
_DILATIONS = (1, 3, 6, 10, 15, 22)
_STEPS = 8
_PART_GAIN, _PART_DILATIONS, _PART_STEPS = 2.0, (2, 6, 12), 2
_CHUNK = 2**12  # pixels refined at a time, so that one program serves all photos


def colours_of(pixels: Float[Array, "batch size size 3"], grid: int) -> Colours:
    return resampling.enlarge(pixels, PIXELS_PER_PATCH * grid)


def outline(scores: Float[Array, "batch grid grid"], colours: Colours) -> Float[Array, "batch side side"]:
    """Foreground logits from a CRF, by mean-field steps among dilated neighbours, as in PAMR.

    Each pixel follows its neighbours of like colour, so a halo joins the sky and a thin leg stays.
    """
    unary = GAIN * resampling.enlarge(scores[..., None], colours.shape[1])[..., 0]
    return _mean_field(unary, lambda logits: jnp.tanh(logits / 2), colours, _DILATIONS, _STEPS)


def _mean_field(
    unary: Float[Array, "*channels batch side side"],
    beliefs: Callable[[Array], Array],
    colours: Colours,
    dilations: tuple[int, ...],
    steps: int,
) -> Array:
    side, reach = colours.shape[1], max(dilations)
    offsets = [(y * d, x * d) for d in dilations for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]

    def neighbours(x: Array, outside: float) -> list[Array]:
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(reach, reach)] * 2, constant_values=outside)
        return [padded[..., reach + y :, reach + x :][..., :side, :side] for y, x in offsets]

    own = jnp.moveaxis(colours, -1, 0)
    weights = jnp.stack([_affinity(own, other) for other in neighbours(own, -1e3)])
    weights *= _PAIRWISE / (weights.sum(axis=0) + 0.3)  # a pixel like none of its neighbours hears little

    def step(_: int, logits: Array) -> Array:
        return unary + sum(w * x for w, x in zip(weights, neighbours(beliefs(logits), 0), strict=True))

    return jax.lax.fori_loop(0, steps, step, unary)


def with_outline(
    maps: Array, logits: Float[Array, "batch side side"], colours: Colours | None = None
) -> Float[Array, "batch side side k"]:
    """Maps whose background is the outline's. Only with `colours` do borders between parts move onto edges.

    That suits parts that a person has drawn. Found parts need not follow a pattern's edges.
    """
    parts, inside = (
        resampling.enlarge(jnp.log(maps[..., :-1] + 1e-30), logits.shape[1]),
        jax.nn.sigmoid(logits),
    )
    if colours is not None:
        unary = _PART_GAIN * jnp.moveaxis(parts, -1, 0)
        parts = _mean_field(
            unary, lambda x: inside * jax.nn.softmax(x, 0), colours, _PART_DILATIONS, _PART_STEPS
        )
        parts = jnp.moveaxis(parts, 0, -1)
    return jnp.concatenate([inside[..., None] * jax.nn.softmax(parts), 1 - inside[..., None]], axis=-1)


def at_full_size(foreground: Float[np.ndarray, "side side"], image: Image.Image) -> Bool[np.ndarray, "h w"]:
    """The foreground at each pixel of the image that it covers, by joint bilateral upsampling."""
    side, inside = len(foreground), foreground > 0.5
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(inside, 1, "edge"), (3, 3))
    is_edge = windows.any(axis=(2, 3)) != windows.all(axis=(2, 3))
    kinds = Image.fromarray(np.where(is_edge, 2, inside).astype(np.uint8))
    found = np.array(kinds.resize(image.size, Image.Resampling.NEAREST))

    colours = np.asarray(image.resize((side, side), Image.Resampling.BOX))
    coarse = jnp.asarray(np.dstack([colours, 2 * foreground - 1]), jnp.float32)
    pixels, edge = np.asarray(image).reshape(-1, 3), np.flatnonzero(found == 2)
    for start in range(0, len(edge), _CHUNK):
        chunk = edge.take(np.arange(start, start + _CHUNK), mode="clip")
        places = (np.stack(np.divmod(chunk, image.width)) + 0.5) * side / [
            [image.height],
            [image.width],
        ] - 0.5
        found.ravel()[chunk] = _is_inside(coarse, places.astype(np.float32), pixels[chunk])
    return found > 0


@jax.jit
def _is_inside(coarse: Float[Array, "side side 4"], places: Float[Array, "2 n"], colours: Array) -> Array:
    """Each pixel's vote among the 4 x 4 coarse pixels round it, weighted by nearness and by colour."""
    votes = []
    for offset in np.ndindex(4, 4):
        row, column = (jnp.floor(x) + step - 1 for x, step in zip(places, offset, strict=True))
        near = coarse[tuple(x.astype(int).clip(0, len(coarse) - 1) for x in (row, column))]
        votes.append(vote(near, colours, (row - places[0]) ** 2 + (column - places[1]) ** 2))
    return jnp.greater(sum(votes), 0)


def vote(coarse: Float[Array, "*pixels 4"], colours: Array, squared_distances: Array) -> Array:
    """What a coarse pixel, with its colour and its foreground from -1 to 1, says of a fine one."""
    likeness = _affinity(*([x[..., n] for n in range(3)] for x in (coarse, colours)))
    return jnp.exp(-squared_distances) * (likeness + 0.02) * coarse[..., 3]


def _affinity(first: Any, second: Any) -> Array:
    """Of colours with their channels first. XLA fuses this sum, and not a reduction."""
    return jnp.exp(-sum((first[n] - second[n]) ** 2 for n in range(3)) / (2 * _COLOUR_WIDTH**2))
