"""How well the found parts agree with annotated ones, from a table of counts of fixed size."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pdisco_jax import resampling
from pdisco_jax.metrics.state import Scores, State

Maps = Float[Array, "batch grid grid channels"]
Valid = Bool[Array, " batch"]


class Agreement(State):
    """NMI and ARI."""

    counts: Int[Array, "annotated found"]

    @classmethod
    def at_keypoints(
        cls, maps: Maps, keypoints: Float[Array, "batch points 3"], size: int, valid: Valid
    ) -> Self:
        """Enlarges the maps at the keypoints' pixels alone."""
        enlarge = jnp.asarray(resampling.bilinear(maps.shape[1], size))
        x, y = jnp.unstack(keypoints[..., :2].astype(jnp.int32).clip(0, size - 1), axis=-1)
        found = jnp.einsum("bph,bhwk,bpw->bpk", enlarge[y], maps, enlarge[x], precision="highest").argmax(-1)
        points = keypoints.shape[1]
        counted = (keypoints[..., 2] > 0) & valid[:, None]
        return cls(
            _count(jnp.broadcast_to(jnp.arange(points), x.shape), found, counted, points, maps.shape[-1])
        )

    @classmethod
    def on_masks(
        cls, maps: Maps, labels: Int[Array, "batch size size"], categories: int, valid: Valid
    ) -> Self:
        """Over every pixel, the background's too."""
        found = label_pixels(maps, labels.shape[1])
        return cls(count_pixels(labels, found, valid, categories, maps.shape[-1]))

    def compute(self) -> Scores:
        counts = np.asarray(self.counts)
        return {"nmi": 100 * _nmi(counts), "ari": 100 * _ari(counts)} if counts.any() else {}


def label_pixels(maps: Maps, size: int, align_corners: bool = False) -> Int[Array, "batch size size"]:
    return resampling.enlarge(maps, size, align_corners).argmax(-1)


def count_pixels(
    annotated: Array, found: Array, valid: Valid, rows: int, columns: int
) -> Int[Array, "rows columns"]:
    images = len(valid)
    return _count(annotated.reshape(images, -1), found.reshape(images, -1), valid[:, None], rows, columns)


def _count(
    annotated: Array, found: Array, counted: Array, rows: int, columns: int
) -> Int[Array, "rows columns"]:
    """A product of one-hot codes for each image, which accelerators do far faster than a scatter."""
    first = (annotated[..., None] == jnp.arange(rows)) & counted[..., None]
    second = found[..., None] == jnp.arange(columns)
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
    """In Python's integers, because the products of pair counts overflow 64 bits."""

    def pairs(counts: np.ndarray) -> int:
        return sum(n * (n - 1) // 2 for n in np.ravel(counts).tolist())

    both, every = pairs(counts), pairs(counts.sum())
    first, second = pairs(counts.sum(axis=0)), pairs(counts.sum(axis=1))
    room = every * (first + second) - 2 * first * second
    return 2 * (every * both - first * second) / room if room else 1.0
