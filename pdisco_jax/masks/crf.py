"""A conditional random field (CRF) that moves what is known by patches onto an image's colour edges."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pdisco_jax.runtime import resampling
from pdisco_jax.runtime.resampling import AnyArray

Colours = Float[Array, "batch side side 3"]  # from 0 to 255, at the CRF's resolution


@dataclasses.dataclass(frozen=True)
class CrfSettings:
    """Stored models do not hold these, so a change alters what every one of them predicts."""

    pixels_per_patch: int = 7  # along a side: half of DINOv2's 14, at a quarter of the cost
    logits_per_score: float = 10.0  # a probe's scores span about 1, and the CRF needs logits
    pairwise_weight: float = 12.0  # above most logits, so that colour can overrule a patch
    colour_width: float = 14.0  # of 255: the distance within which two colours count as alike
    lone_pixel_damping: float = 0.3  # so that a pixel which is like none of its neighbours hears little
    dilations: tuple[int, ...] = (1, 3, 6, 10, 15, 22)  # neighbours reach three patches, across a halo
    steps: int = 8  # of mean-field inference
    background_reach: float = 2.0  # in patches: far enough to pass a tab, and find the background beside it
    part_gain: float = 2.0  # on the parts' log-probabilities, so that colour moves their borders less
    part_dilations: tuple[int, ...] = (2, 6, 12)  # fewer, since the cost grows with K
    part_steps: int = 2  # likewise
    upsampling_floor: float = 0.02  # the say, at full size, of a neighbour of quite another colour
    # Where a taught head's logits stand in for a probe's scores:
    scores_per_taught_logit: float = 0.15  # brings them to about a probe's span of 1
    highest_taught_score: float = 0.22  # if parts follow edges, so that colour can clear the gap between legs
    taught_gain: float = 3.0  # if they do not, since colour then says little about the outline


CRF = CrfSettings()


def foreground_logits(
    scores: Float[Array, "batch grid grid"], colours: Colours, fades_at_border: bool = True
) -> Float[Array, "batch side side"]:
    """A probe's scores as logits that follow edges: a halo joins the sky, and a thin leg stays.

    Args:
      scores: each patch's.
      colours: of the image.
      fades_at_border: whether the foreground's scores fall to 0 across the outermost patches, and at once
        where a pixel has the background's colour. No background patch lies beyond them to end a halo, which
        would reach the border as a rectangular tab. An object that the border cuts keeps its pixels.
    """
    side = colours.shape[1]
    enlarged = resampling.enlarge(scores[..., None], side)[..., 0]
    if fades_at_border:
        centres = np.arange(side, dtype=np.float32) + 0.5
        from_ends = np.minimum(centres, side - centres) * scores.shape[1] / side  # in patches
        from_border = np.minimum(from_ends[:, None], from_ends)
        share = from_border * (1 - _like_nearby_background(scores, colours))
        faded = jnp.minimum(enlarged, share * jnp.clip(enlarged, 0, 1))
        enlarged = jnp.where(from_border < 1, faded, enlarged)
    unary = CRF.logits_per_score * enlarged
    return _mean_field(unary, lambda logits: jnp.tanh(logits / 2), colours, CRF.dilations, CRF.steps)


def _like_nearby_background(
    scores: Float[Array, "batch grid grid"], colours: Colours
) -> Float[Array, "batch side side"]:
    """How like each pixel's colour is to the mean colour of the background patches round it, from 0 to 1."""
    grid, side = scores.shape[1], colours.shape[1]
    patches = np.arange(grid, dtype=np.float32)
    blur = np.exp(-((patches[:, None] - patches) ** 2) / (2 * CRF.background_reach**2))
    weights = jnp.maximum(-scores, 0)[..., None]
    sums = resampling.resize(weights * resampling.by_patch(colours, grid), blur)
    background = resampling.enlarge(sums / (resampling.resize(weights, blur) + 1e-3), side)
    return colour_affinity(jnp.moveaxis(colours, -1, 0), jnp.moveaxis(background, -1, 0))


def part_logits(
    logits: Float[Array, "batch side side parts"], inside: Float[Array, "batch side side"], colours: Colours
) -> Float[Array, "batch side side parts"]:
    """The parts' logits, with their borders moved onto edges. Only pixels `inside` the object have a say."""
    unary = CRF.part_gain * jnp.moveaxis(logits, -1, 0)
    refined = _mean_field(
        unary, lambda x: inside * jax.nn.softmax(x, axis=0), colours, CRF.part_dilations, CRF.part_steps
    )
    return jnp.moveaxis(refined, 0, -1)


def colour_affinity(first: Sequence[AnyArray] | AnyArray, second: Sequence[AnyArray] | AnyArray) -> AnyArray:
    """How alike two colours are, from 0 to 1. Their channels come first."""
    # XLA fuses this sum, and not a reduction.
    distance = (first[0] - second[0]) ** 2 + (first[1] - second[1]) ** 2 + (first[2] - second[2]) ** 2
    return distance.__array_namespace__().exp(-distance / (2 * CRF.colour_width**2))


def _mean_field(
    unary: Float[Array, "*channels batch side side"],
    beliefs_of: Callable[[Array], Array],
    colours: Colours,
    dilations: tuple[int, ...],
    steps: int,
) -> Array:
    """Mean-field steps in which each pixel follows its dilated neighbours of like colour, as in PAMR."""
    side, reach = colours.shape[1], max(dilations)
    offsets = [(y * d, x * d) for d in dilations for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]

    def neighbours(values: Array, outside: float) -> list[Array]:
        padding = [(0, 0)] * (values.ndim - 2) + [(reach, reach)] * 2
        padded = jnp.pad(values, padding, constant_values=outside)
        return [padded[..., reach + y :, reach + x :][..., :side, :side] for y, x in offsets]

    own = jnp.moveaxis(colours, -1, 0)
    weights = jnp.stack([colour_affinity(own, other) for other in neighbours(own, outside=-1e3)])
    weights *= CRF.pairwise_weight / (weights.sum(axis=0) + CRF.lone_pixel_damping)

    def step(_: int, logits: Array) -> Array:
        beliefs = neighbours(beliefs_of(logits), outside=0)
        return unary + sum(weight * belief for weight, belief in zip(weights, beliefs, strict=True))

    return jax.lax.fori_loop(0, steps, step, unary)
