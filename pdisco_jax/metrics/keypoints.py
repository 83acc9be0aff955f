"""Keypoint error: how well a linear map from the parts' centroids finds the annotated keypoints."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from pdisco_jax.metrics.agreement import Keypoints, Maps
from pdisco_jax.metrics.state import Scores, State


class Landmarks(State):
    """Positions relative to each image's box. It keeps a few numbers for every image."""

    centroids: Float[Array, "images parts 2"]
    active: Bool[Array, "images parts"]
    keypoints: Float[Array, "images points 2"]
    visible: Bool[Array, "images points"]

    @classmethod
    def of(cls, maps: Maps, keypoints: Keypoints, boxes: Float[Array, "batch 4"], size: int) -> Self:
        parts, grid = maps[..., :-1], maps.shape[1]
        pixel = jnp.arange(grid)[:, None] * size / grid
        moments = jnp.stack([(parts.sum(axis) * pixel).sum(1) for axis in (1, 2)], axis=-1)
        centroids = moments / jnp.maximum(parts.sum(axis=(1, 2)), 1e-30)[..., None]
        corner, extent = boxes[:, None, :2], jnp.maximum(boxes[:, None, 2:], 1)
        return cls(
            centroids=(centroids - corner) / extent,
            active=parts.max(axis=(1, 2)) > 0.5,
            keypoints=(keypoints[..., :2] - corner) / extent,
            visible=keypoints[..., 2] > 0,
        )

    def error(self, train: Self) -> Scores:
        """The mean distance to this split's visible keypoints, with one fit on `train` for each."""
        distances = [self._distances(train, int(n)) for n in np.flatnonzero(train.visible.any(axis=0))]
        scored = np.concatenate([[], *distances])
        return {"keypoint_error": 100 * float(scored.mean())} if scored.size else {}

    def _distances(self, train: Self, point: int) -> np.ndarray:
        fitted, tested = train.visible[:, point] > 0, self.visible[:, point] > 0
        input_mean, input_std = _statistics(train.centroids[fitted])
        target_mean, target_std = _statistics(train.keypoints[fitted, point])

        def inputs(split: Self) -> Array:
            standardised = (split.centroids - input_mean) / input_std * split.active[..., None]
            return standardised.reshape(len(standardised), -1)

        targets = (train.keypoints[fitted, point] - target_mean) / target_std
        weights = np.linalg.lstsq(inputs(train)[fitted], targets)[0]
        predicted = inputs(self)[tested] @ weights * target_std + target_mean
        return np.linalg.norm(predicted - self.keypoints[tested, point], axis=-1)


def _statistics(values: Array) -> tuple[Array, np.ndarray]:
    deviation = values.std(axis=0)
    return values.mean(axis=0), np.where(deviation > 1e-12, deviation, 1)
