"""Parts that the images share, found by clustering a frozen backbone's features."""

import math

import numpy as np
from jaxtyping import Float, Int

from pdisco_jax.discovery.foreground import Mask, find_foreground
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.runtime.errors import UserError

_FOCUS = 0.6  # the power of attention that weights a patch, so that telling regions get finer parts
_BETWEEN_IMAGES = 2.0  # how strongly the directions that tell images apart are damped
_DIMENSIONS = 32
_POINTS = 8000
_RESTARTS = 6
_SPARE = 1.25  # clusters fitted for each one kept


def cluster_parts(sample: Sample, num_parts: int, seed: int) -> Int[np.ndarray, "images patches"]:
    """Each patch's part. The background is the last."""
    foreground = find_foreground(sample)
    if foreground.sum() < 2 * num_parts:
        raise UserError(f"The images are too few or small for {num_parts} parts. Lower model.num_parts.")
    weights = sample.attention**_FOCUS * foreground
    weights = (weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30))[foreground].astype(float)
    weights /= weights.sum()

    labels = np.full(foreground.shape, num_parts)
    points = _part_space(sample, foreground, weights)
    labels[foreground] = _cluster(points, weights, np.nonzero(foreground)[0], num_parts, seed)
    return labels


def _part_space(
    sample: Sample, foreground: Mask, weights: np.ndarray
) -> Float[np.ndarray, "points dimensions"]:
    """Foreground tokens with their image's identity taken out, which leaves what part they are."""
    import scipy.linalg

    objects = [tokens[mask] for tokens, mask in zip(sample.tokens, foreground, strict=True) if mask.any()]
    means = np.stack([tokens.mean(axis=0) for tokens in objects])
    within = np.concatenate([tokens - mean for tokens, mean in zip(objects, means, strict=True)])
    between = np.cov(means, rowvar=False, bias=True)
    damping = np.eye(len(between)) + _BETWEEN_IMAGES * between / max(between.diagonal().mean(), 1e-9)
    _, directions = scipy.linalg.eigh((within.T * weights.astype(np.float32)) @ within, damping)
    return within @ directions[:, -_DIMENSIONS:].astype(np.float32)


def _cluster(
    points: np.ndarray, weights: np.ndarray, images: Int[np.ndarray, " points"], count: int, seed: int
) -> Int[np.ndarray, " points"]:
    """k-means, steered to clusters that many images share. The others are one species' markings."""
    from sklearn.cluster import KMeans

    rng = np.random.default_rng(seed)
    drawn = points[rng.choice(len(points), _POINTS, p=weights)]

    def attempt(seed: int) -> np.ndarray:
        spare = KMeans(math.ceil(_SPARE * count), n_init=1, random_state=seed).fit(drawn)
        kept = np.argsort(-_spread(spare.predict(points), images, spare.n_clusters))[:count]
        return KMeans(count, init=spare.cluster_centers_[kept], n_init=1).fit(drawn).predict(points)

    attempts = map(attempt, rng.integers(2**31, size=_RESTARTS).tolist())
    return max(attempts, key=lambda labels: _spread(labels, images, count).mean())


def _spread(labels: np.ndarray, images: np.ndarray, count: int) -> Float[np.ndarray, " count"]:
    """The entropy of each cluster over the images, with every image weighing the same."""
    shares = np.zeros((count, images.max() + 1))
    np.add.at(shares, (labels, images), 1 / np.bincount(images)[images])
    shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1e-30)
    return -np.sum(shares * np.log(np.maximum(shares, 1e-30)), axis=1)
