"""Confirms that two photos with like hashes are one, by looking where they differ most.

A hash sees a whole photo, so it pairs a fixed camera's frames, which differ only where the animal is.
"""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from pdisco_jax.data.images.files import THREADS, ImageFile
from pdisco_jax.data.images.perceptual_hash import TRIMS
from pdisco_jax.runtime.threads import in_threads

Thumbnail = Float[np.ndarray, "side side 3"]

_SIDE = 64
_SLACK = 1  # pixels by which the two may be out of line. Trims are tried in steps, and get twice that
# Differences are out of 255, and count where they fill a square patch of so many pixels.
_COARSE_PATCH, _MOST_COARSE = 5, 20  # lets retouching and a watermark pass
_FINE_PATCH, _MOST_FINE = 3, 10  # lets only saving and resizing pass
_FEWEST_DISTINCT = 3  # pairs, to show a fixed camera
_MOST_LOOKS = 4  # for each photo, at its nearest lookalikes, so that a fixed camera's frames take linear time
_THUMBNAILS_HELD = 2048
_FITTED_SHARE = 0.9  # of the pixels


class Pair(NamedTuple):
    """Two photos with like hashes, by index."""

    photo: int
    other: int
    frame: int  # which of the first one's hashes was nearest, and so how it has to be trimmed or turned


def confirmed(pairs: Sequence[Pair], files: Sequence[ImageFile]) -> list[Pair]:
    """The pairs that show the same everywhere, but for their tone. Give the nearest first.

    Where most pairs prove distinct, the photos are a fixed camera's, and a small difference is enough.
    """

    @functools.lru_cache(_THUMBNAILS_HELD)
    def thumbnail(index: int) -> Image.Image:
        return files[index].decode(at_least=2 * _SIDE).resize((2 * _SIDE,) * 2, Image.Resampling.BOX)

    def compare(pair: Pair) -> tuple[float, float]:
        one, other = _framed(thumbnail(pair.photo), pair.frame), _framed(thumbnail(pair.other), 0)
        slack = 2 * _SLACK if 0 < pair.frame < len(TRIMS) else _SLACK
        # A copy may be grey or clipped, so that only its original explains it, and not the reverse.
        return min(
            _greatest_differences(one, other, slack), _greatest_differences(other, one, slack), key=sum
        )

    chosen: dict[frozenset[int], Pair] = {}
    looks: collections.Counter[int] = collections.Counter()
    for pair in pairs:
        if looks[pair.photo] < _MOST_LOOKS and frozenset(pair[:2]) not in chosen:
            chosen[frozenset(pair[:2])] = pair
            looks[pair.photo] += 1
    coarse, fine = np.reshape(list(in_threads(compare, chosen.values(), THREADS)), (-1, 2)).T
    are_one = coarse < _MOST_COARSE
    if np.count_nonzero(~are_one) >= max(_FEWEST_DISTINCT, len(chosen) / 2):
        are_one &= fine < _MOST_FINE
    return list(itertools.compress(chosen.values(), are_one))


def _framed(image: Image.Image, frame: int) -> Thumbnail:
    """In the frames and the order of `perceptual_hashes`."""
    margin = image.width // 8
    padded = Image.fromarray(np.pad(np.asarray(image), ((margin,) * 2, (margin,) * 2, (0, 0)), mode="edge"))
    top, bottom, left, right = image.width * TRIMS[frame if frame < len(TRIMS) else 0]
    end = margin + image.width
    box = margin + left, margin + top, end - right, end - bottom
    pixels = np.asarray(padded.resize((_SIDE,) * 2, Image.Resampling.BILINEAR, box), np.float32)
    turn = max(frame - len(TRIMS) + 1, 0)
    pixels = pixels.swapaxes(0, 1) if turn & 4 else pixels
    return pixels[:: -1 if turn & 1 else 1, :: -1 if turn & 2 else 1]


def _greatest_differences(source: Thumbnail, target: Thumbnail, slack: int) -> tuple[float, float]:
    """Over a coarse and a fine patch, once the source has the target's tone and may move by `slack`."""
    from scipy import ndimage

    toned = _with_tone_of(source, target)
    window = 2 * slack + 1, 2 * slack + 1, 1

    def beyond(values: Thumbnail, other: Thumbnail) -> Thumbnail:
        return np.maximum(
            values - ndimage.maximum_filter(other, window), ndimage.minimum_filter(other, window) - values
        )

    differences = np.maximum(beyond(toned, target), beyond(target, toned)).max(axis=-1).clip(0)
    inner = 2 * slack  # Along the borders, one may show what was trimmed from the other.
    coarse, fine = (ndimage.minimum_filter(differences, patch) for patch in (_COARSE_PATCH, _FINE_PATCH))
    return float(coarse[inner:-inner, inner:-inner].max()), float(fine[inner:-inner, inner:-inner].max())


def _with_tone_of(source: Thumbnail, target: Thumbnail) -> Thumbnail:
    """By a smooth map of colours. It is fitted where it fits best, so that it cannot hide an animal."""
    colours, wanted = source.reshape(_SIDE**2, -1) / 255, target.reshape(_SIDE**2, -1)
    terms = np.column_stack([np.ones(_SIDE**2), colours, np.sqrt(colours)])
    errors = np.abs(255 * colours - wanted - np.median(255 * colours - wanted, axis=0)).max(axis=1)
    for _ in range(2):
        fits = errors <= np.quantile(errors, _FITTED_SHARE)
        toned = (terms @ np.linalg.lstsq(terms[fits], wanted[fits])[0]).clip(0, 255)
        errors = np.abs(toned - wanted).max(axis=1)
    return toned.reshape(target.shape)
