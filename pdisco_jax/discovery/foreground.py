"""Learns a linear probe for the foreground from many images' features, with no labels and no masks."""

import logging
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Bool, Float

from pdisco_jax.data.dataset import Region
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.masks.outline import PIXELS_PER_PATCH, outline
from pdisco_jax.runtime import devices

log = logging.getLogger(__name__)

Probe = Float[np.ndarray, " width+1"]  # weights, then a bias. The object scores above 0
Scores = Float[np.ndarray, "images patches"]
Mask = Bool[np.ndarray, "images patches"]

VERSION = 1  # of the probes in the cache: raise it when their fit changes
DOUBTS = (
    None,
    "covers nearly everything",
    "misses over a tenth of the photos",
    "lies along the borders as much as elsewhere",
    "has no clear edge",
)
# Cuts lie on a scale from the median patch of the background, 0, to that of the object, 1.
_TRAINING_CUT = 0.7  # above a half, so that a perch or a flower drops out from round to round
_THIN, _THICKENED = 7, 9  # in the outline's pixels
_BATCH = 8


def rough_probe(sample: Sample, regions: Sequence[Region] = ()) -> Probe:
    """A generous foreground: what the class token attends to and photographers aim at.

    `regions` says what each image is of its photo; by default, all of it.
    """
    attention = np.log(sample.attention)
    cues = [_standardised(attention, axis=1), -np.hypot(*_places(sample, regions))]
    # Both cues are wrong in many an image. What the tokens predict of them, across images, is not.
    agreed = np.minimum(*(_standardised(scores_of(sample.ridge(cue), sample.tokens)) for cue in cues))
    mask = agreed > _otsu(agreed)
    for _ in range(3):
        mask = scores_of(sample.ridge(mask), sample.tokens) > 0.52
    return _cut(sample.ridge(mask), 0.5)


def refined_probe(sample: Sample, start: Probe, rounds: int, cut: float) -> Probe:
    """Self-training on the probe's own outlines, by which it unlearns the halo round an object."""
    assert sample.colours is not None
    targets = scores_of(start, sample.tokens) > 0
    for _ in range(rounds):
        scores = scores_of(_cut(_normalised(sample, targets), _TRAINING_CUT), sample.tokens)
        targets = _patch_shares(outlines(scores, sample.colours)).reshape(scores.shape)
    return _cut(_normalised(sample, targets), cut)


def scores_of(probe: Probe, tokens: np.ndarray) -> np.ndarray:
    return tokens @ probe[:-1] + probe[-1]


def find_doubt(sample: Sample, probe: Probe) -> str | None:
    """What is suspect about the foreground of whole photos, if anything."""
    mask = (scores := scores_of(probe, sample.tokens)) > 0
    on_border = np.abs(_places(sample, ())).max(axis=0) > 1 - 2 / sample.side
    if mask.mean() > 0.9:
        return DOUBTS[1]
    if np.mean(~mask.any(axis=1)) > 0.1:
        return DOUBTS[2]
    if mask[on_border].mean() > 0.9 * mask.mean():
        return DOUBTS[3]
    if np.mean(np.abs(scores) < 0.15) > 0.5 * min(mask.mean(), 1 - mask.mean()):
        return DOUBTS[4]
    return None


def _normalised(sample: Sample, targets: np.ndarray) -> Probe:
    scores = scores_of(probe := sample.ridge(targets), sample.tokens)
    if not 0 < np.mean(scores > 0.5) < 1:
        return probe
    low, high = np.median(scores[scores <= 0.5]), np.median(scores[scores > 0.5])
    return _cut(probe, low) / (high - low)


def _cut(probe: Probe, level: float) -> Probe:
    return np.append(probe[:-1], probe[-1] - level).astype(np.float32)


@jax.jit
def _outline_each(scores: jax.Array, colours: jax.Array) -> jax.Array:
    return jax.lax.map(lambda x: outline(x[0][None], x[1][None])[0], (scores, colours))


def outlines(scores: Scores, colours: np.ndarray) -> Bool[np.ndarray, "images side side"]:
    grids = scores.reshape(len(scores), -1, colours.shape[1] // PIXELS_PER_PATCH)
    batches = np.arange(len(scores) + -len(scores) % _BATCH).reshape(-1, _BATCH) % len(scores)
    mesh = devices.make_mesh(1, local=True)
    logits = devices.streamed(lambda rows: _outline_each(grids[rows], colours[rows]), batches, mesh)
    return np.concatenate(list(logits))[: len(scores)] > 0


def _patch_shares(masks: Bool[np.ndarray, "images side side"]) -> Float[np.ndarray, "images grid grid"]:
    """Each patch's share of the object, with thin things widened, or legs would fade round by round."""
    from scipy.ndimage import maximum_filter, minimum_filter

    thick = maximum_filter(minimum_filter(masks, _THIN, axes=(1, 2)), _THIN + 2, axes=(1, 2))
    masks = masks | maximum_filter(masks & ~thick, _THICKENED, axes=(1, 2))
    grid = masks.shape[1] // PIXELS_PER_PATCH
    return masks.reshape(-1, grid, PIXELS_PER_PATCH, grid, PIXELS_PER_PATCH).mean(axis=(2, 4))


def _places(sample: Sample, regions: Sequence[Region]) -> Float[np.ndarray, "2 images patches"]:
    """Each patch's x and y in its photo, from -1 to 1."""
    starts, ends = np.reshape(regions or [(0, 0, 1, 1)] * len(sample.tokens), (-1, 2, 2)).transpose(1, 2, 0)
    centres = (np.indices((sample.side,) * 2)[::-1].reshape(2, 1, -1) + 0.5) / sample.side
    return 2 * (starts[..., None] + centres * (ends - starts)[..., None]) - 1


def _standardised(x: np.ndarray, axis: int | None = None) -> np.ndarray:
    return (x - x.mean(axis, keepdims=True)) / (x.std(axis, keepdims=True) + 1e-9)


def _otsu(x: np.ndarray) -> float:
    """The threshold with the most variance between its two sides."""
    values = np.sort(x, axis=None)
    sums, below = np.cumsum(values, dtype=float), np.arange(1, len(values))
    gaps = sums[:-1] / below - (sums[-1] - sums[:-1]) / below[::-1]
    return values[np.argmax(below * (below[::-1] * gaps**2))]
