"""Notices a model whose classes are numbered in another order than the data's."""

import numpy as np
from jaxtyping import Int

_GAIN = 0.25  # in accuracy, that another order must bring
_CHANCE = 1e-3


def mending_order(
    predicted: Int[np.ndarray, " images"], labels: Int[np.ndarray, " images"], count: int
) -> Int[np.ndarray, " count"] | None:
    """The label that each output means, if that is plainly not its own number."""
    from scipy.optimize import linear_sum_assignment
    from scipy.stats import binom

    def best_order(rows: np.ndarray) -> np.ndarray:
        confusion = 0.5 * np.eye(count)  # so that a class with no images keeps its place
        np.add.at(confusion, (predicted[rows], labels[rows]), 1)
        return linear_sum_assignment(confusion, maximize=True)[1]

    # Some order flatters any model, so each half of the images is scored under the other half's.
    halves = np.argsort(labels, kind="stable")[::2], np.argsort(labels, kind="stable")[1::2]
    right = sum(np.sum(best_order(x)[predicted[y]] == labels[y]) for x, y in (halves, halves[::-1]))
    guessing = np.bincount(labels).max() / len(labels)
    # Halved, since the two halves are not independent.
    is_plain = binom.sf(right // 2 - 1, len(labels) // 2, guessing) < _CHANCE
    gains = right - np.sum(predicted == labels) > _GAIN * len(labels)
    return best_order(np.arange(len(labels))) if is_plain and gains else None
