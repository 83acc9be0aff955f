"""Finds the objects in a sample of images from the frozen backbone's features alone."""

import logging

import numpy as np
from jaxtyping import Bool, Float

from pdisco_jax.discovery.sample import Sample

log = logging.getLogger(__name__)

Scores = Float[np.ndarray, "images patches"]
Mask = Bool[np.ndarray, "images patches"]

# On a scale from an image's background, 0, to its foreground, 1. Perches and halos lie about half way.
_CUT = 0.8
_FALLBACK_SHARE = 0.35


def find_foreground(sample: Sample) -> Mask:
    """The patches that the class token attends to and resembles, by one rule for all images."""
    signals = np.log(sample.attention), sample.cls_similarity
    rough = _split_each_image(sample.tokens, guide=signals[0])
    salience = np.mean([_rescale(signal, rough) for signal in signals], axis=0)
    # Salience is noisy from patch to patch. What the tokens predict of it, across images, is not.
    mask = sample.smooth(salience) > _CUT
    if not (fault := find_fault(mask)):
        return mask

    mask = _top_share(_standardise(np.stack(signals)).sum(axis=0))
    source = "each image's most salient patches"
    if find_fault(mask):
        mask, source = _top_share(np.broadcast_to(-_off_centre(mask), mask.shape)), "each image's centre"
    log.warning("The foreground found %s, so it is taken from %s. Look at the parts.", fault, source)
    return mask


def find_fault(mask: Mask) -> str | None:
    if mask.mean() > 0.95:
        return "covers everything"
    if np.mean(mask.sum(axis=1) < 2) > 0.1:
        return "misses whole images"
    if mask[:, _off_centre(mask) > 0.9].mean() > 1.1 * mask.mean():
        return "lies along the borders"
    return None


def _split_each_image(tokens: np.ndarray, guide: Scores) -> Mask:
    """Cuts each image along its own first principal component. One for all would split unlike classes."""

    def split(image: np.ndarray, guide: np.ndarray) -> np.ndarray:
        unit = image / np.linalg.norm(image, axis=-1, keepdims=True)
        centred, scores = unit - unit.mean(axis=0), guide
        for _ in range(6):  # power iteration from the guide, which thereby decides the sign
            scores = _standardise(centred @ (scores @ centred))
        return scores > (scores.min() + scores.max()) / 2

    return np.stack([split(*pair) for pair in zip(tokens, _standardise(guide), strict=True)])


def _rescale(signal: Scores, mask: Mask) -> Scores:
    low, high = (np.average(signal, 1, side + 1e-9, keepdims=True) for side in (~mask, mask))
    return (signal - low) / np.maximum(high - low, signal.std(axis=1, keepdims=True) / 2 + 1e-9)


def _standardise(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(axis=-1, keepdims=True)) / (x.std(axis=-1, keepdims=True) + 1e-9)


def _top_share(scores: Scores) -> Mask:
    return scores >= np.quantile(scores, 1 - _FALLBACK_SHARE, axis=1, keepdims=True)


def _off_centre(mask: Mask) -> Float[np.ndarray, " patches"]:
    """0 at the centre and 1 on the border."""
    distance = np.abs(np.linspace(-1, 1, round(mask.shape[1] ** 0.5)))
    return np.maximum.outer(distance, distance).ravel()
