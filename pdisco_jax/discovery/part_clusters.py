"""Parts that the images share, found by clustering a frozen backbone's features."""

import numpy as np
from jaxtyping import Float, Int

from pdisco_jax.discovery.sample import Sample
from pdisco_jax.runtime.errors import UserError

Points = Float[np.ndarray, "points dimensions"]
Indices = Int[np.ndarray, " points"]

_FOCUS = 0.8  # the power of attention that weights a patch, so that telling regions get finer parts
_BETWEEN_IMAGES, _MIRROR = 1.0, 2.0  # how strongly what tells images, or left and right, apart is damped
_DIMENSIONS = 32
_POINTS = 12_000
_TEMPERATURES = np.geomspace(0.15, 0.02, 60, dtype=np.float32)  # in units of the points' variance
_BALANCE = 1.3  # how hard each image is pushed to have every part
_RESTARTS = 6
_UNLIKE = 0.18  # a cosine between objects' mean tokens. Species lie above it, and birds and cars below
_SMALLEST_GROUP, _FEWEST_PARTS = 0.04, 3  # a group's share of the images, and its parts


def cluster_parts(
    sample: Sample, num_parts: int, seed: int, in_groups: bool = True
) -> Int[np.ndarray, "i p"]:
    """Each patch's part, with the background last. `in_groups` gives unlike objects parts of their own."""
    assert sample.foreground is not None
    if sample.foreground.sum() < 2 * num_parts:
        raise UserError(f"Too little foreground was found for {num_parts} parts. Lower model.num_parts.")
    shown = np.flatnonzero(sample.foreground.any(axis=1))
    means = np.stack([sample.tokens[image, sample.foreground[image]].mean(axis=0) for image in shown])
    groups = _groups(means, num_parts // _FEWEST_PARTS if in_groups else 1)

    labels, rng = np.full(sample.foreground.shape, num_parts), np.random.default_rng(seed)
    for group, parts in enumerate(np.array_split(np.arange(num_parts), groups.max() + 1)):
        members, own_means = shown[groups == group], means[groups == group]
        images, patches = np.nonzero(sample.foreground[members])
        weights = sample.attention[members[images], patches] ** _FOCUS
        weights /= np.bincount(images, weights)[images] * len(members)  # Every image weighs the same.
        centred = sample.tokens[members[images], patches] - own_means[images]
        points = _part_space(centred, weights, own_means, sample.mirror)
        attempts = [_anneal(points, weights, images, len(parts), rng) for _ in range(_RESTARTS)]
        labels[members[images], patches] = parts[_tightest(attempts, points, weights)]
    return labels


def _groups(means: Float[np.ndarray, "images width"], most: int) -> Int[np.ndarray, " images"]:
    """Each image's kind of object, the commonest first. Rare kinds join the nearest."""
    from scipy.cluster.hierarchy import fclusterdata

    if most < 2 or len(means) < 2:
        return np.zeros(len(means), int)
    kinds = fclusterdata(means, 1 - _UNLIKE, "distance", "cosine", method="average")
    sizes = np.bincount(kinds)
    large = max(np.count_nonzero(sizes >= max(_SMALLEST_GROUP * len(means), 5)), 1)
    centres = np.stack([means[kinds == kind].mean(axis=0) for kind in np.argsort(-sizes)[: min(large, most)]])
    nearest = np.argmax(means @ centres.T / np.linalg.norm(centres, axis=1), axis=1)
    return np.unique(nearest, return_inverse=True)[1]


def _part_space(centred: Points, weights: np.ndarray, means: np.ndarray, mirror: np.ndarray | None) -> Points:
    """Tokens in the directions that vary within an object, but not between objects or with a flip."""
    import scipy.linalg

    damping = np.eye(means.shape[1]) + _BETWEEN_IMAGES * _unit_variance(
        np.cov(means, rowvar=False, bias=True)
    )
    damping += 0 if mirror is None else _MIRROR * _unit_variance(mirror)
    _, directions = scipy.linalg.eigh((centred.T * weights) @ centred, damping)
    points = centred @ directions[:, -_DIMENSIONS:].astype(np.float32)
    points /= np.linalg.norm(points, axis=1, keepdims=True) ** 0.3 + 1e-9  # tames the most striking patches
    return points - weights @ points


def _anneal(
    points: Points, weights: np.ndarray, images: Indices, count: int, rng: np.random.Generator
) -> Indices:
    """Soft k-means by deterministic annealing, which ends much the same from any start."""
    used = images % max(len(points) // _POINTS, 1) == 0
    x, weights, images = (
        points[used],
        weights[used] / weights[used].sum(),
        np.unique(images[used], return_inverse=True)[1],
    )
    firsts = np.flatnonzero(np.diff(images, prepend=-1))
    centres, metric = np.zeros((count, x.shape[1]), np.float32), np.eye(x.shape[1], dtype=np.float32)

    def closeness(x: Points) -> Float[np.ndarray, "count points"]:
        return 2 * (centres @ metric) @ x.T - np.sum(centres @ metric * centres, axis=1, keepdims=True)

    scatter = (x.T * weights) @ x
    for step, temperature in enumerate(_TEMPERATURES):
        variance = max(np.sum(metric * scatter), 1e-12)
        centres += 0.003 * variance**0.5 * rng.standard_normal(centres.shape, np.float32)  # lets twins split
        logits = closeness(x) / (temperature * variance)
        shares = np.exp(np.maximum(logits - logits.max(axis=0), -40))
        shares *= weights / shares.sum(axis=0)
        for _ in range(2):  # Sinkhorn steps, so that no part is one species' marking.
            by_image = np.add.reduceat(shares, firsts, axis=1)
            ratios = shares.sum(axis=1, keepdims=True) / (by_image / by_image.sum(axis=0) + 0.1 / count)
            shares *= (ratios**_BALANCE)[:, images] + 1e-12
            shares *= weights / shares.sum(axis=0)
        sizes = shares.sum(axis=1, keepdims=True) + 1e-12
        centres = shares @ x / sizes
        if step == 2 * len(_TEMPERATURES) // 3:  # From here, what varies within a part counts for less.
            within = _unit_variance(scatter - (centres * sizes).T @ centres)
            metric = np.linalg.inv(0.5 * np.eye(len(within)) + 0.5 * within).astype(np.float32)
    return closeness(points).argmax(axis=0)


def _tightest(attempts: list[Indices], points: Points, weights: np.ndarray) -> Indices:
    """The clustering that explains the most variance, on which seeds agree better than on a typical one."""

    def explained(parts: Indices) -> float:
        members = (parts == np.unique(parts)[:, None]) * weights
        return np.sum((members @ points) ** 2 / members.sum(axis=1, keepdims=True))

    return max(attempts, key=explained)


def _unit_variance(covariance: np.ndarray) -> np.ndarray:
    return covariance / max(covariance.diagonal().mean(), 1e-9)
