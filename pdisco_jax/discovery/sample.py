"""A bounded sample of a training set's features, and the closed-form linear fits on it."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float, Int

MAX_IMAGES = 1024
_MAX_SIDE = 20  # a finer grid is thinned, since neighbouring patches are alike
_SHRINKAGE, _RIDGE_SHRINKAGE = 0.1, 0.3


@dataclasses.dataclass(frozen=True)
class Sample:
    tokens: Float[np.ndarray, "images patches width"]
    attention: Float[np.ndarray, "images patches"]  # the class token's, in the last block
    colours: Float[np.ndarray, "images side side 3"] | None = None  # for outlines
    labels: Int[np.ndarray, " images"] | None = None
    foreground: Bool[np.ndarray, "images patches"] | None = None
    # The scatter of the differences between foreground tokens and their twins in the flipped images.
    mirror: Float[np.ndarray, "width width"] | None = None

    @classmethod
    def of(cls, records: Iterable[Any], with_colours: bool = False) -> Self:
        """A sample from each image's `Network.features`. One with colours keeps every patch."""
        rows = []
        for record in records:
            stride = 1 if with_colours else math.ceil(len(record["tokens"]) / _MAX_SIDE)
            # Copies, since a view would keep the whole record.
            grids = [record[name][::stride, ::stride].copy() for name in ("tokens", "attention")]
            flat = [grid.reshape(-1, *grid.shape[2:]) for grid in grids]
            rows.append(flat + ([record["colours"].copy()] if with_colours else []))
        tokens, attention, *colours = (np.stack(x, dtype=np.float32) for x in zip(*rows, strict=True))
        return cls(tokens, np.maximum(attention, 1e-4), *colours)

    @property
    def side(self) -> int:
        return math.isqrt(self.tokens.shape[1])

    def ridge(self, values: Float[np.ndarray, "images patches"]) -> Float[np.ndarray, " width+1"]:
        """The weights, and then the bias, of a ridge regression from the tokens to each patch's value."""
        centred = (values - values.mean()).astype(np.float32).ravel()
        weights = self._precision @ (centred @ self._rows / len(centred))
        return np.append(weights, values.mean() - self._mean @ weights).astype(np.float32)

    def discriminant(
        self, labels: Int[np.ndarray, "images patches"], count: int
    ) -> tuple[Float[np.ndarray, "count width"], Float[np.ndarray, " count"]]:
        """The weights and biases of a linear discriminant from the tokens to each patch's label."""
        members = (labels.ravel() == np.arange(count)[:, None]).astype(np.float32)
        sizes = np.maximum(members.sum(axis=1), 1e-3)
        means, shares = (members @ self._rows).astype(float) / sizes[:, None], sizes / sizes.sum()
        weights = np.linalg.solve(_shrink(self._second_moment - (means.T * shares) @ means), means.T).T
        return weights, np.log(shares) - np.sum(weights * means, axis=1) / 2

    @property
    def _rows(self) -> Float[np.ndarray, "rows width"]:
        return self.tokens.reshape(-1, self.tokens.shape[-1])

    @functools.cached_property
    def _mean(self) -> Float[np.ndarray, " width"]:
        return self._rows.mean(axis=0, dtype=float)

    @functools.cached_property
    def _second_moment(self) -> Float[np.ndarray, "width width"]:
        return (self._rows.T @ self._rows).astype(float) / len(self._rows)

    @functools.cached_property
    def _precision(self) -> Float[np.ndarray, "width width"]:
        return np.linalg.inv(
            _shrink(self._second_moment - np.outer(self._mean, self._mean), _RIDGE_SHRINKAGE)
        )


def _shrink(covariance: np.ndarray, share: float = _SHRINKAGE) -> np.ndarray:
    variance = max(covariance.diagonal().mean(), 1e-4)
    return (1 - share) * covariance + share * variance * np.eye(len(covariance))
