"""Parts that the images share, found by clustering a frozen backbone's features."""

import numpy as np
from jaxtyping import Float, Int

from pdisco_jax.discovery import settings
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.runtime.errors import UserError

Points = Float[np.ndarray, "points dimensions"]  # the foreground's patches, image after image
Weights = Float[np.ndarray, " points"]  # they sum to 1
Indices = Int[np.ndarray, " points"]


def cluster_parts(
    sample: Sample, num_parts: int, seed: int, in_groups: bool = True
) -> Int[np.ndarray, "images patches"]:
    """Clusters the foreground's patches into parts.

    Args:
      sample: with its `foreground`.
      num_parts: K.
      seed: of the annealing.
      in_groups: whether unlike kinds of object, such as birds and cars, get parts of their own.

    Returns:
      Each patch's part, from 0. The background is `num_parts`.
    """
    chosen = settings.CLUSTERING
    assert sample.foreground is not None
    if sample.foreground.sum() < 2 * num_parts:
        raise UserError(f"Too little foreground was found for {num_parts} parts. Lower model.num_parts.")
    shown = np.flatnonzero(sample.foreground.any(axis=1))
    means = np.stack([sample.tokens[image, sample.foreground[image]].mean(axis=0) for image in shown])
    groups = _group_objects(means, num_parts // chosen.fewest_group_parts if in_groups else 1)

    labels = np.full(sample.foreground.shape, num_parts)
    rng = np.random.default_rng(seed)
    for group, parts in enumerate(np.array_split(np.arange(num_parts), groups.max() + 1)):
        members, own_means = shown[groups == group], means[groups == group]
        images, patches = np.nonzero(sample.foreground[members])
        weights = sample.attention[members[images], patches] ** chosen.attention_power
        weights /= np.bincount(images, weights)[images] * len(members)  # Every image weighs the same.
        centred = sample.tokens[members[images], patches] - own_means[images]
        points = _project(centred, weights, own_means, sample.mirror)
        attempts = [_anneal(points, weights, images, len(parts), rng) for _ in range(chosen.restarts)]
        explained = [_explained_variance(attempt, points, weights) for attempt in attempts]
        labels[members[images], patches] = parts[attempts[np.argmax(explained)]]
    return labels


def _group_objects(means: Float[np.ndarray, "images width"], most: int) -> Int[np.ndarray, " images"]:
    """Each image's kind of object, of `most` kinds, the commonest first. Rare kinds join the nearest."""
    from scipy.cluster.hierarchy import fclusterdata

    chosen = settings.CLUSTERING
    if most < 2 or len(means) < 2:
        return np.zeros(len(means), int)
    kinds = fclusterdata(means, 1 - chosen.group_cosine, "distance", "cosine", method="average")
    sizes = np.bincount(kinds)
    smallest = max(chosen.smallest_group * len(means), chosen.fewest_group_images)
    count = np.clip(np.count_nonzero(sizes >= smallest), 1, most)
    centres = np.stack([means[kinds == kind].mean(axis=0) for kind in np.argsort(-sizes)[:count]])
    nearest = np.argmax(means @ centres.T / np.linalg.norm(centres, axis=1), axis=1)
    return np.unique(nearest, return_inverse=True)[1]


def _project(centred: Points, weights: Weights, means: np.ndarray, mirror: np.ndarray | None) -> Points:
    """Tokens in the directions that vary within an object, but not between objects or with a flip."""
    import scipy.linalg

    chosen = settings.CLUSTERING
    between_images = _unit_variance(np.cov(means, rowvar=False, bias=True))
    damping = np.eye(means.shape[1]) + chosen.image_damping * between_images
    if mirror is not None:
        damping += chosen.mirror_damping * _unit_variance(mirror)
    _, directions = scipy.linalg.eigh((centred.T * weights) @ centred, damping)
    points = centred @ directions[:, -chosen.dimensions :].astype(np.float32)
    points /= np.linalg.norm(points, axis=1, keepdims=True) ** chosen.norm_power + 1e-9
    return points - weights @ points


def _anneal(
    points: Points, weights: Weights, images: Indices, count: int, rng: np.random.Generator
) -> Indices:
    """Each point's cluster, by soft k-means with deterministic annealing, which ends alike from any start."""
    from scipy.special import softmax

    chosen = settings.CLUSTERING
    is_used = images % max(len(points) // chosen.points, 1) == 0  # whole images, which the balancing needs
    used, weights = points[is_used], weights[is_used] / weights[is_used].sum()
    _, image_starts, images = np.unique(images[is_used], return_index=True, return_inverse=True)
    scatter = (used.T * weights) @ used
    centres = np.zeros((count, used.shape[1]), np.float32)
    metric = np.eye(used.shape[1], dtype=np.float32)

    schedule = chosen.first_temperature, chosen.last_temperature, chosen.temperatures
    for step, temperature in enumerate(np.geomspace(*schedule, dtype=np.float32)):
        variance = max(np.sum(metric * scatter), 1e-12)
        centres += chosen.jitter * variance**0.5 * rng.standard_normal(centres.shape, np.float32)
        logits = _closeness(used, centres, metric) / (temperature * variance)
        # The floor keeps out subnormal numbers, which are slow.
        memberships = softmax(np.maximum(logits, logits.max(axis=0) - 40), axis=0) * weights
        for _ in range(chosen.sinkhorn_steps):
            by_image = np.add.reduceat(memberships, image_starts, axis=1)
            image_shares = by_image / by_image.sum(axis=0) + chosen.sinkhorn_smoothing / count
            ratios = memberships.sum(axis=1, keepdims=True) / image_shares
            memberships *= (ratios**chosen.sinkhorn_power)[:, images] + 1e-12
            memberships *= weights / memberships.sum(axis=0)
        sizes = memberships.sum(axis=1, keepdims=True) + 1e-12
        centres = memberships @ used / sizes
        if step == round(chosen.metric_from * chosen.temperatures):
            within = _unit_variance(scatter - (centres * sizes).T @ centres)
            shrunk = chosen.metric_shrinkage * np.eye(len(within)) + (1 - chosen.metric_shrinkage) * within
            metric = np.linalg.inv(shrunk).astype(np.float32)
    return _closeness(points, centres, metric).argmax(axis=0)


def _closeness(points: Points, centres: np.ndarray, metric: np.ndarray) -> Float[np.ndarray, "count points"]:
    """Minus the squared distance under `metric`, without the points' own norms, which no softmax sees."""
    return 2 * (centres @ metric) @ points.T - np.sum(centres @ metric * centres, axis=1, keepdims=True)


def _explained_variance(clusters: Indices, points: Points, weights: Weights) -> float:
    members = (clusters == np.unique(clusters)[:, None]) * weights
    return np.sum((members @ points) ** 2 / members.sum(axis=1, keepdims=True))


def _unit_variance(covariance: np.ndarray) -> np.ndarray:
    return covariance / max(covariance.diagonal().mean(), 1e-9)
