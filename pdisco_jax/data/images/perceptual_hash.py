"""Perceptual hashes, which know a photo that was resized, saved again, retouched, turned or trimmed."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int, UInt8
from PIL import Image

BYTES = 32  # of a hash: the signs of 16 x 16 cosine coefficients, too few to show the photo
Hashes = UInt8[np.ndarray, "*photos 32"]

_SIDE, _FREQUENCIES = 64, 16
_NOISE = 4  # A coefficient under this many of the image's deviations has a chance sign, and gives a 0.
_FEWEST_BITS = 24
# Bits that may differ. Unrelated photos differ in about 128. Specimens that are posed alike come far nearer,
# so a photo with several lookalikes is a copy only of what is all but identical.
_IDENTICAL, _NEAR, _ALIKE = 12, 36, 60
_CROWDED = 0.05  # With lookalikes for this share of the photos, all are taken to be posed alike.
_PAIRS_AT_ONCE = 2**20
_MOST_COMPARED = 64  # for each word, so that time stays linear where a common backdrop makes words alike
# A copy is sought in these frames, trimmed or extended at a side, at a corner or all round.
# Each is the share that goes from the top, the bottom, the left and the right.
_EDGES = [(1, 1, 1, 1), *((*x, *y) for x, y in itertools.product([(0, 0), (1, 0), (0, 1)], repeat=2))]
TRIMS = [
    np.zeros(4),
    np.full(4, -0.055),
    *(np.multiply(x, y) for x in (0.03, 0.06, 0.09, -0.03) for y in _EDGES if any(y)),
]
NUM_HASHES = len(TRIMS) + 7
# Low frequencies come first, so that a hash's first words are its steadiest.
_ORDER = np.argsort(np.hypot(*np.indices((_FREQUENCIES,) * 2)), axis=None, kind="stable")


def perceptual_hashes(image: Image.Image) -> Hashes | None:
    """The image's hash, then those of its other frames, turns and flips. A blank image has none."""
    small = image.convert("L").reduce(max(min(image.size) // (4 * _SIDE), 1))
    grey = np.asarray(small.convert("F").resize((_SIDE,) * 2, Image.Resampling.BICUBIC))
    rows, columns = _cosines()
    framed = rows @ (grey - grey.mean()) @ columns.mT
    floor = _NOISE * max(grey.std(), 1)
    if np.count_nonzero(np.abs(framed[0]) > floor) < _FEWEST_BITS:
        return None
    flip = (-1) ** np.arange(1, _FREQUENCIES + 1)
    turned = [x * y * z for x in (framed[0], framed[0].T) for y in (1, flip) for z in (1, flip[:, None])]
    return np.packbits(
        np.concatenate([framed, turned[1:]]).reshape(NUM_HASHES, -1)[:, _ORDER] > floor, axis=1
    )


@functools.cache
def _cosines() -> np.ndarray:
    """For each axis and frame, the cosine transform of that frame. Beyond the image, edges are repeated."""
    centres = (np.arange(4 * _SIDE) + 0.5) / (4 * _SIDE)
    waves = np.cos(np.pi * np.arange(1, _FREQUENCIES + 1)[:, None] * centres) / 4
    before, after = np.reshape(TRIMS, (-1, 2, 2)).T[..., None]
    pixels = ((before + centres * (1 - before - after)) * _SIDE).clip(0, _SIDE - 1).astype(int)
    return (waves @ np.eye(_SIDE)[pixels]).astype(np.float32)


def near_copies(sought: UInt8[np.ndarray, "photos frames 32"], known: Hashes) -> Int[np.ndarray, "3 pairs"]:
    """Each photo in `sought` with the row of a near copy in `known`, and the frame that is nearest to it.

    The nearest pairs come first. Give each distinct hash once.
    """
    found = np.concatenate([np.zeros((3, 0), int), *_alike(sought.reshape(-1, BYTES), known)], axis=1)
    found = found[:, np.argsort(found[2], kind="stable")]
    _, nearest = np.unique(found[0] // NUM_HASHES * len(known) + found[1], return_index=True)
    hashes, rows, distances = found[:, np.sort(nearest)]
    photos, frames = np.divmod(hashes, NUM_HASHES)
    is_crowded = np.bincount(photos[distances > _IDENTICAL], minlength=len(sought)) > 1
    is_crowded &= np.bincount(photos[distances > _NEAR], minlength=len(sought)) > 0
    limits = np.where(is_crowded | (is_crowded.sum() > _CROWDED * len(sought) + 1), _IDENTICAL, _NEAR)
    return np.stack([photos, rows, frames])[:, distances <= limits[photos]]


def _alike(sought: Hashes, known: Hashes) -> Iterator[Int[np.ndarray, "3 pairs"]]:
    """Rows of `sought` and of `known` that are alike, and their distances, in batches and with repeats.

    This is multi-index hashing: near hashes nearly always share a 16-bit word, so no others are compared.
    """
    sought, known = np.ascontiguousarray(sought), np.ascontiguousarray(known)
    ones = _count(sought.view(np.uint64)), _count(known.view(np.uint64))
    for wanted, words in zip(sought.view(np.uint16).T, known.view(np.uint16).T, strict=True):
        order, sizes = np.argsort(words, kind="stable"), np.bincount(words, minlength=2**16)
        starts, counts = (
            (sizes.cumsum() - sizes)[wanted],
            np.minimum(sizes[wanted], _MOST_COMPARED) * (wanted > 0),
        )
        cuts = np.flatnonzero(np.diff(counts.cumsum() // _PAIRS_AT_ONCE)) + 1
        for rows in np.split(np.arange(len(sought)), cuts):
            firsts = np.repeat(rows, own := counts[rows])
            seconds = order[np.arange(own.sum()) + np.repeat(starts[rows] - own.cumsum() + own, own)]
            differing = sought.view(np.uint64)[firsts] ^ known.view(np.uint64)[seconds]
            # A smooth image sets few bits, so distances are scaled as if each hash set half of them.
            distances = 8 * BYTES * _count(differing) // np.maximum(ones[0][firsts] + ones[1][seconds], 1)
            yield np.stack([firsts, seconds, distances])[:, distances <= _ALIKE]


def _count(words: np.ndarray) -> np.ndarray:
    return np.bitwise_count(words).sum(axis=1, dtype=int)
