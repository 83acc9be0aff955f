"""A bounded sample of a training set's features, and the closed-form linear fits on it."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Self

import numpy as np
from jaxtyping import Float, Int

MAX_IMAGES = 1024
_MAX_SIDE = 20  # a finer grid is thinned, since neighbouring patches are alike
_SHRINKAGE = 0.1


@dataclasses.dataclass(frozen=True)
class Sample:
    tokens: Float[np.ndarray, "images patches width"]
    attention: Float[np.ndarray, "images patches"]  # the class token's, in the last block
    cls_similarity: Float[np.ndarray, "images patches"]  # the cosine with the class token

    @classmethod
    def of(cls, features: Iterable[np.void]) -> Self:
        """A sample from each image's record of `Network.features`."""
        thinned = [{name: _thin(image[name]) for name in cls.__annotations__} for image in features]
        fields = {name: np.stack([x[name] for x in thinned], dtype=np.float32) for name in thinned[0]}
        return cls(**fields | {"attention": np.maximum(fields["attention"], 1e-6)})

    def smooth(self, values: Float[np.ndarray, "images patches"]) -> Float[np.ndarray, "images patches"]:
        """What a ridge regression on the tokens predicts for each patch's value."""
        rows, mean = self._rows, self._rows.mean(axis=0, dtype=float)
        covariance = _shrink(self._second_moment - np.outer(mean, mean))
        centred = (values - values.mean()).astype(np.float32).ravel()
        weights = np.linalg.solve(covariance, centred @ rows / len(rows)).astype(np.float32)
        return self.tokens @ weights - mean @ weights + values.mean()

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
    def _second_moment(self) -> Float[np.ndarray, "width width"]:
        return (self._rows.T @ self._rows).astype(float) / len(self._rows)


def _thin(grid: np.ndarray) -> np.ndarray:
    stride = math.ceil(len(grid) / _MAX_SIDE)
    return grid[::stride, ::stride].copy().reshape(-1, *grid.shape[2:])  # a view would keep the whole grid


def _shrink(covariance: np.ndarray) -> np.ndarray:
    variance = max(covariance.diagonal().mean(), 1e-4)
    return (1 - _SHRINKAGE) * covariance + _SHRINKAGE * variance * np.eye(len(covariance))
