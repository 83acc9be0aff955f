"""How well the found parts and foreground agree with annotated ones, from tables of counts of fixed size."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pdisco_jax.metrics.state import Scores, State

Maps = Float[Array, "batch grid grid channels"]
Masks = Int[Array, "batch size size"]  # 0 is the background, and the parts count from 1
Keypoints = Float[Array, "batch points 3"]


class Agreement(State):
    """NMI and ARI."""

    counts: Int[Array, "annotated found"]

    @classmethod
    def at_keypoints(cls, found: Masks, keypoints: Keypoints, parts: int) -> Self:
        x, y = jnp.unstack(keypoints[..., :2].astype(jnp.int32).clip(0, found.shape[1] - 1), axis=-1)
        at_points, points = found[jnp.arange(len(found))[:, None], y, x], x.shape[1]
        visible = jnp.where(keypoints[..., 2] > 0, jnp.arange(points), -1)
        return cls(count_pairs(visible, at_points, points, parts + 1))

    @classmethod
    def on_masks(cls, found: Masks, labels: Masks, parts: int, categories: int) -> Self:
        """The agreement over every pixel, the background's too."""
        return cls(count_pairs(labels, found, categories, parts + 1))

    def compute(self) -> Scores:
        counts = np.asarray(self.counts)
        return {"nmi": 100 * _nmi(counts), "ari": 100 * _ari(counts)} if counts.any() else {}


class ForegroundIoU(State):
    """The IoU of all parts together with the object, with intersections and unions summed over images."""

    counts: Int[Array, "2 2"]  # annotated by found, with the background first

    @classmethod
    def of(cls, found: Masks, masks: Bool[Array, "batch size size"]) -> Self:
        return cls(count_pairs(masks, found > 0, 2, 2))

    def compute(self) -> Scores:
        counts = np.asarray(self.counts)
        both = counts.diagonal()
        either = counts.sum(axis=0) + counts.sum(axis=1) - both
        names = {"foreground_iou": 1, "background_iou": 0}
        return {name: float(100 * both[side] / either[side]) for name, side in names.items() if either[side]}


def count_pairs(annotated: Array, found: Array, rows: int, columns: int) -> Int[Array, "rows columns"]:
    """Counts by a matmul of one-hot codes, which accelerators do far faster than a scatter."""
    first = annotated.reshape(len(found), -1, 1) == jnp.arange(rows)
    second = found.reshape(len(found), -1, 1) == jnp.arange(columns)
    # Exact: the codes are 0 or 1, and float32 sums count up to 2^24, which is more than an image has pixels.
    tables = jnp.einsum("bnr,bnc->brc", first.astype(jnp.float32), second.astype(jnp.float32))
    return tables.astype(jnp.int32).sum(axis=0)


def _nmi(counts: np.ndarray) -> float:
    """Mutual information over the arithmetic mean of the two entropies."""

    def entropy(counts: np.ndarray) -> float:
        shares = counts[counts > 0] / counts.sum()
        return float(-np.sum(shares * np.log(shares)))

    apart = entropy(counts.sum(axis=0)) + entropy(counts.sum(axis=1))
    return max(2 * (apart - entropy(counts)) / apart, 0.0) if apart else 1.0


def _ari(counts: np.ndarray) -> float:
    """The adjusted Rand index, in Python's integers, since products of pair counts overflow 64 bits."""

    def pairs(counts: np.ndarray) -> int:
        return sum(n * (n - 1) // 2 for n in np.ravel(counts).tolist())

    both, every = pairs(counts), pairs(counts.sum())
    first, second = pairs(counts.sum(axis=0)), pairs(counts.sum(axis=1))
    room = every * (first + second) - 2 * first * second
    return 2 * (every * both - first * second) / room if room else 1.0
