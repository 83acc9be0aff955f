"""How far to trust a prediction: calibrated probabilities, and flags whose limits come from the run."""

import dataclasses
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

FLAGS = {
    "no_object": "No object was found.",
    "unfamiliar": "It is unlike the training photos.",
    "doubtful_mask": "Its outline is less clear than those of the training photos.",
}
Vectors = Float[np.ndarray, "images width"]  # of unit length

_SMALLEST_OBJECT = 0.005  # of the view
_REFERENCES, _PHOTOS_EACH = 64, 5
_FOLDS = 5
_QUANTILE = 0.99
_MARGIN = 1.6  # New photos come from other days and cameras, and so stray further than held-out ones.


@dataclasses.dataclass(frozen=True)
class Trust:
    """Its defaults are those of a model that no run has calibrated."""

    temperature: float = 1.0
    most_distance: float | None = None  # 1 - cosine, from the nearest reference
    most_doubt: float | None = None
    references: Any = dataclasses.field(default=None, repr=False)  # each the mean of several training objects

    @classmethod
    def fitted(cls, objects: Vectors, doubts: Float[np.ndarray, " images"], temperature: float) -> Self:
        """Limits a margin beyond what all but one training photo in a hundred keep, when held out."""
        if len(objects) < _FOLDS:
            return cls(temperature)
        folds = np.arange(len(objects)) % _FOLDS
        distances = [_distances(objects[folds == n], _references(objects[folds != n])) for n in range(_FOLDS)]
        return cls(temperature, _limit(np.concatenate(distances)), _limit(doubts), _references(objects))

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        odds = np.exp((np.asarray(logits) - np.max(logits, axis=-1, keepdims=True)) / self.temperature)
        return odds / odds.sum(axis=-1, keepdims=True)

    def flags(self, maps: np.ndarray, summary: Any) -> tuple[str, ...]:
        """The `FLAGS` of one photo."""
        is_empty = np.mean(maps[..., -1] < np.maximum(maps[..., :-1].max(axis=-1), 0.5)) < _SMALLEST_OBJECT
        raised = (
            is_empty,
            self.most_distance is not None
            and _distances(summary.object, self.references) > self.most_distance,
            self.most_doubt is not None and not is_empty and summary.doubt > self.most_doubt,
        )
        return tuple(flag for flag, is_raised in zip(FLAGS, raised, strict=True) if is_raised)


def fit_temperature(logits: Float[np.ndarray, "images classes"], labels: Int[np.ndarray, " images"]) -> float:
    """Temperature scaling, with Platt's soft targets, so that a few right answers do not mean certainty."""
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    slack = 1 / (len(labels) + 2)

    def loss(log_temperature: float) -> float:
        logs = log_softmax(logits / np.exp(log_temperature), axis=1)
        own = logs[np.arange(len(labels)), labels]
        rivals = np.where(np.eye(logits.shape[1], dtype=bool)[labels], -np.inf, logs).max(axis=1)
        return -float(np.mean((1 - slack) * own + slack * rivals))

    return float(np.exp(minimize_scalar(loss, bounds=(-5, 5), method="bounded").x))


def _references(objects: Vectors) -> Vectors:
    """Means of like objects, by a few rounds of spherical k-means."""
    count = min(max(len(objects) // _PHOTOS_EACH, 1), _REFERENCES)
    centres = objects[np.arange(count) * len(objects) // count]
    for _ in range(10):
        nearest = np.argmax(objects @ centres.T, axis=1)
        sums = (nearest == np.unique(nearest)[:, None]) @ objects
        centres = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-9)
    # One stray photo must not make its kind familiar.
    sizes = np.bincount(nearest)[np.unique(nearest)]
    return centres[sizes >= min(2, sizes.max())].astype(np.float32)


def _distances(objects: np.ndarray, references: Vectors) -> np.ndarray:
    return 1 - np.max(objects @ references.T, axis=-1)


def _limit(values: np.ndarray) -> float:
    """A high quantile, which a few stray training photos cannot raise far."""
    low, middle, high, top = np.quantile(values, [0.25, 0.5, 0.75, _QUANTILE])
    return float(_MARGIN * min(top, max(high + 4 * (high - low), 2 * middle)))
