"""Clustered initialisation: prototypes that find parts before any gradient step."""

import numpy as np
from jaxtyping import Float

from pdisco_jax.discovery import settings
from pdisco_jax.discovery.part_clusters import cluster_parts
from pdisco_jax.discovery.sample import Sample

_LONGER_THAN_TWO_TOKENS = 1000  # A ViT's normalised tokens are some tens long.


def clustered_prototypes(sample: Sample, num_parts: int, seed: int) -> Float[np.ndarray, "channels width"]:
    slopes, biases = sample.discriminant(cluster_parts(sample, num_parts, seed), num_parts + 1)
    sharpness = settings.CLUSTERING.sharpness
    return as_prototypes(sharpness * slopes, sharpness * biases)


def as_prototypes(
    slopes: Float[np.ndarray, "channels width"], biases: Float[np.ndarray, " channels"]
) -> Float[np.ndarray, "channels width"]:
    """Prototypes whose 2 p·z - |p|² gives the same softmax as the logits w·z + b.

    Take p = w / 2 + m. The shared m drops out of the softmax, and the biases fix it.
    A channel whose bias is minus infinity gets a prototype that is too far away for any token.
    """
    is_used = np.isfinite(biases)
    slopes, biases = slopes[is_used] - slopes[is_used].mean(axis=0), biases[is_used]
    targets = -biases - np.sum(slopes**2, axis=1) / 4
    shift = np.linalg.lstsq(slopes, targets - targets.mean(), rcond=1e-9)[0]
    used = slopes / 2 + shift
    far = 2 * np.linalg.norm(used, axis=1).max() + _LONGER_THAN_TWO_TOKENS
    prototypes = np.full((len(is_used), used.shape[1]), far / used.shape[1] ** 0.5, np.float32)
    prototypes[is_used] = used
    return prototypes
