"""A metric is a small state: made from some images on the devices, then merged and computed on the host."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np
from flax import struct

Scores = dict[str, float]
Metrics = dict[str, Any]  # as in metrics.json: scores, and the counts and settings behind them
GROUPS = 10  # that images are dealt into, for the scores' standard errors


class State(struct.PyTreeNode):
    def merge(self, other: Self) -> Self:
        return jax.tree.map(np.add, self, other)

    def compute(self) -> Scores:
        raise NotImplementedError


def add_states(totals: dict[str, State], states: Mapping[str, State]) -> None:
    """Adds named states to the totals of those names, in place and in 64 bits."""
    for name, state in jax.tree.map(_widen, dict(states)).items():
        totals[name] = totals[name].merge(state) if name in totals else state


def jackknife(without: Callable[[int], Scores], images: int) -> Scores:
    """Each score's standard error, from the scores with one group of the images left out at a time."""
    if (groups := min(GROUPS, images)) < 3:
        return {}
    rounds = list(map(without, range(groups)))
    names = [name for name in rounds[0] if all(name in scores for scores in rounds)]
    return {name: float(np.std([x[name] for x in rounds]) * (groups - 1) ** 0.5) for name in names}


def _widen(values: np.ndarray) -> np.ndarray:
    return np.asarray(values, np.float64 if values.dtype.kind == "f" else np.int64)
