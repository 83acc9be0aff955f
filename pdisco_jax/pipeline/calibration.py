"""How far to trust a prediction: calibrated probabilities, and thresholds for what is out of distribution."""

import dataclasses
import warnings
from typing import Self

import numpy as np
from jaxtyping import Array, Float, Int

from pdisco_jax.discovery import settings
from pdisco_jax.methods.head import Summary

FLAGS = {
    "no_object": "No object was found.",
    "unfamiliar": "It is unlike the training photos.",
    "doubtful_mask": "Its outline is less clear than those of the training photos.",
}
Vectors = Float[np.ndarray, "images width"]  # of unit length


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Its defaults are those of a model that no run has calibrated.

    Attributes:
      temperature: divides the logits before their softmax.
      most_distance: an object is unfamiliar beyond this cosine distance from the nearest reference.
      most_uncertainty: a mask is doubtful beyond this `Summary.uncertainty`.
      references: each is the mean of several training objects' mean tokens.
    """

    temperature: float = 1.0
    most_distance: float | None = None
    most_uncertainty: float | None = None
    references: Vectors | None = dataclasses.field(default=None, repr=False, compare=False)

    @classmethod
    def fit(cls, objects: Vectors, uncertainties: Float[np.ndarray, " images"], temperature: float) -> Self:
        """Sets each threshold a margin above a high quantile of the held-out training photos' scores."""
        num_folds = settings.CALIBRATION.folds
        if len(objects) < num_folds:
            return cls(temperature)
        folds = np.arange(len(objects)) % num_folds
        distances = [
            _distances(objects[folds == n], _references(objects[folds != n])) for n in range(num_folds)
        ]
        thresholds = _threshold(np.concatenate(distances)), _threshold(uncertainties)
        return cls(temperature, *thresholds, _references(objects))

    def probabilities(self, logits: Float[np.ndarray, "*images classes"]) -> np.ndarray:
        from scipy.special import softmax

        return softmax(logits / self.temperature, axis=-1)

    def flags(self, object_share: float, summary: Summary) -> tuple[str, ...]:
        """The `FLAGS` of one object, which covers `object_share` of its crop."""
        flags = []
        is_empty = object_share < settings.CALIBRATION.smallest_object
        if is_empty:
            flags.append("no_object")
        if self.references is not None and _distances(summary.object, self.references) > self.most_distance:
            flags.append("unfamiliar")
        if self.most_uncertainty is not None and not is_empty and summary.uncertainty > self.most_uncertainty:
            flags.append("doubtful_mask")
        return tuple(flags)


def fit_temperature(logits: Float[np.ndarray, "images classes"], labels: Int[np.ndarray, " images"]) -> float:
    """Temperature scaling, with Platt's soft targets, so that a few right answers do not mean certainty."""
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    slack = 1 / (len(labels) + 2)
    is_true = np.eye(logits.shape[1], dtype=bool)[labels]

    def loss(log_temperature: float) -> float:
        logs = log_softmax(logits / np.exp(log_temperature), axis=1)
        rivals = np.where(is_true, -np.inf, logs).max(axis=1)
        return -float(np.mean((1 - slack) * logs[is_true] + slack * rivals))

    return float(np.exp(minimize_scalar(loss, bounds=(-5, 5), method="bounded").x))


def _references(objects: Vectors) -> Vectors:
    """The directions of the means of like objects, by k-means."""
    from scipy.cluster.vq import kmeans2

    chosen = settings.CALIBRATION
    count = np.clip(len(objects) // chosen.images_per_reference, 1, chosen.references)
    start = objects[np.arange(count) * len(objects) // count]
    with warnings.catch_warnings(action="ignore"):  # of empty clusters, which are left out below
        centres, nearest = kmeans2(objects, start, minit="matrix")
    sizes = np.bincount(nearest, minlength=count)
    centres = centres[sizes >= min(2, int(sizes.max()))]  # One stray photo must not make its kind familiar.
    return (centres / np.linalg.norm(centres, axis=1, keepdims=True).clip(1e-9)).astype(np.float32)


def _distances(objects: np.ndarray | Array, references: Vectors) -> np.ndarray:
    return 1 - np.max(objects @ references.T, axis=-1)


def _threshold(scores: np.ndarray) -> float:
    """A margin above a high quantile, which a few stray training photos cannot raise far."""
    chosen = settings.CALIBRATION
    low, median, high, top = np.quantile(scores, [0.25, 0.5, 0.75, chosen.quantile])
    fence = max(high + chosen.outlier_fence * (high - low), chosen.lowest_fence * median)
    return float(chosen.margin * min(top, fence))
