"""Chooses the photos whose masks would teach the most."""

import numpy as np
from jaxtyping import Float

SUGGESTED = 24


def worth_correcting(
    objects: Float[np.ndarray, "images width"], taught: int = 0, count: int = SUGGESTED
) -> list[int]:
    """Greedy facility location: each next photo is typical of the most that no earlier one is like.

    `objects` are the photos' mean tokens. The first `taught` photos have masks already.
    """
    looks = objects - objects.mean(axis=0)
    looks /= np.linalg.norm(looks, axis=1, keepdims=True) + 1e-9
    similarities = looks @ looks.T
    covered, chosen = similarities[:taught].max(axis=0, initial=-1), list[int]()
    for _ in range(min(count, len(objects) - taught)):
        gains = np.maximum(similarities - covered, 0).sum(axis=1)
        gains[[*range(taught), *chosen]] = -1
        chosen.append(int(gains.argmax()))
        covered = np.maximum(covered, similarities[chosen[-1]])
    return chosen
