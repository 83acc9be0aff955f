"""Active learning: chooses the photos whose masks would teach the most."""

import numpy as np
from jaxtyping import Float

from pdisco_jax.discovery import settings


def select_for_labelling(
    objects: Float[np.ndarray, "images width"], taught: int = 0, count: int | None = None
) -> list[int]:
    """Greedy facility location: each next photo is typical of the most photos that no earlier one is like.

    Args:
      objects: each photo's mean token.
      taught: how many of the first photos have masks already.
      count: how many to choose, if not the usual number.

    Returns:
      The chosen photos' indices, best first.
    """
    directions = objects - objects.mean(axis=0)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True) + 1e-9
    similarities = directions @ directions.T
    covered = similarities[:taught].max(axis=0, initial=-1)
    chosen: list[int] = []
    for _ in range(min(count or settings.CALIBRATION.suggestions, len(objects) - taught)):
        gains = np.maximum(similarities - covered, 0).sum(axis=1)
        gains[[*range(taught), *chosen]] = -1
        chosen.append(int(gains.argmax()))
        covered = np.maximum(covered, similarities[chosen[-1]])
    return chosen
