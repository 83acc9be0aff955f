"""A bounded sample of a training set's features, and the closed-form linear fits on it."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from pdisco_jax.discovery import settings
from pdisco_jax.masks.probe import Probe


@dataclasses.dataclass(frozen=True)
class Sample:
    """Some images' features. The fields that only one kind of fit needs may be None."""

    tokens: Float[np.ndarray, "images patches width"]
    attention: Float[np.ndarray, "images patches"]  # the class token's, in the last block
    colours: Float[np.ndarray, "images side side 3"] | None = None  # for the CRF
    labels: Int[np.ndarray, " images"] | None = None
    foreground: Bool[np.ndarray, "images patches"] | None = None
    # The scatter of the differences between foreground tokens and their twins in the flipped images.
    mirror: Float[np.ndarray, "width width"] | None = None

    @classmethod
    def of(cls, images: Iterable[Mapping[str, np.ndarray]], with_colours: bool = False) -> Self:
        """Stacks each image's features. Without colours, a fine grid of patches is thinned."""
        tokens, attention, colours = [], [], []
        for features in images:
            stride = (
                1 if with_colours else math.ceil(len(features["tokens"]) / settings.SAMPLING.largest_grid)
            )
            # Copies, since a view would keep all of the image's features.
            grid = features["tokens"][::stride, ::stride].copy()
            tokens.append(grid.reshape(-1, grid.shape[-1]))
            attention.append(features["attention"][::stride, ::stride].flatten())
            if with_colours:
                colours.append(features["colours"].copy())
        return cls(
            np.stack(tokens, dtype=np.float32),
            np.maximum(np.stack(attention, dtype=np.float32), 1e-4),  # Its logarithm is taken.
            np.stack(colours, dtype=np.float32) if with_colours else None,
        )

    @property
    def side(self) -> int:
        """Patches along a side of an image."""
        return math.isqrt(self.tokens.shape[1])

    @property
    def rows(self) -> Float[np.ndarray, "rows width"]:
        """Every image's tokens in one table."""
        return self.tokens.reshape(-1, self.tokens.shape[-1])

    @property
    def grids(self) -> Float[np.ndarray, "images side side width"]:
        return self.tokens.reshape(len(self.tokens), self.side, self.side, -1)

    def ridge(self, values: Float[np.ndarray, "images patches"]) -> Probe:
        """A ridge regression from the tokens to each patch's value."""
        centred = (values - values.mean()).astype(np.float32).ravel()
        weights = self._precision @ (centred @ self.rows / len(centred))
        return np.append(weights, values.mean() - self._mean @ weights).astype(np.float32)

    def discriminant(
        self, labels: Int[np.ndarray, "images patches"], count: int
    ) -> tuple[Float[np.ndarray, "count width"], Float[np.ndarray, " count"]]:
        """The weights and biases of a linear discriminant from the tokens to each patch's label."""
        members = (labels.ravel() == np.arange(count)[:, None]).astype(np.float32)
        sizes = np.maximum(members.sum(axis=1), 1e-3)
        means, priors = (members @ self.rows).astype(float) / sizes[:, None], sizes / sizes.sum()
        within = self._second_moment - (means.T * priors) @ means
        weights = np.linalg.solve(_shrink(within, settings.SAMPLING.discriminant_shrinkage), means.T).T
        return weights, np.log(priors) - np.sum(weights * means, axis=1) / 2

    @functools.cached_property
    def _mean(self) -> Float[np.ndarray, " width"]:
        return self.rows.mean(axis=0, dtype=float)

    @functools.cached_property
    def _second_moment(self) -> Float[np.ndarray, "width width"]:
        return (self.rows.T @ self.rows).astype(float) / len(self.rows)

    @functools.cached_property
    def _precision(self) -> Float[np.ndarray, "width width"]:
        covariance = self._second_moment - np.outer(self._mean, self._mean)
        return np.linalg.inv(_shrink(covariance, settings.SAMPLING.ridge_shrinkage))


def _shrink(covariance: np.ndarray, share: float) -> np.ndarray:
    """Moves a covariance this share of the way to a sphere of the same size."""
    variance = max(covariance.diagonal().mean(), 1e-4)
    return (1 - share) * covariance + share * variance * np.eye(len(covariance))
