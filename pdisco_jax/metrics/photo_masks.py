"""Found masks against true ones, over whole photos of any sizes. Every photo weighs the same."""

import copy
from collections.abc import Iterable

import numpy as np
from jaxtyping import Int, UInt8

from pdisco_jax.data.annotations.coloured_masks import UNLABELLED
from pdisco_jax.metrics.agreement import Agreement, ForegroundIoU
from pdisco_jax.metrics.state import GROUPS, Scores, jackknife
from pdisco_jax.runtime.errors import UserError

Mask = UInt8[np.ndarray, "height width"]


class PhotoMasks:
    """Takes each photo's name, found mask and true mask."""

    def __init__(self, photos: Iterable[tuple[str, Mask, Mask]]) -> None:
        self._tables = np.zeros((GROUPS, 256, 256), np.int64)  # true by found, with a million to each photo
        sides: list[np.ndarray] = []
        for name, found, true in photos:
            if found.shape != true.shape:
                cure = "Are its axes swapped?" if found.shape == true.shape[::-1] else "Give both one size."
                raise UserError(f"The masks of {name} differ: {found.shape} found, {true.shape} true. {cure}")
            pairs = true.astype(np.uint16) << 8 | found
            counts = np.bincount(pairs.ravel(), minlength=256**2).reshape(256, 256)
            self._tables[len(sides) % GROUPS] += np.rint(counts * (1e6 / true.size)).astype(np.int64)
            sides.append(_summed(counts, [0, 1, UNLABELLED]))
        if not sides:
            raise UserError("There are no masks to score.")
        # 255 is the object in a set with no other value. Otherwise it is left out.
        if not self._tables[:, 1:UNLABELLED].any():
            self._tables[:, 1] = self._tables[:, UNLABELLED]
            sides = [side[[0, 2]] for side in sides]
        self._tables[:, UNLABELLED] = 0
        self.counts, self.photos = self._tables.sum(axis=0), len(sides)
        self._sides = np.stack(sides)[:, :2]  # background and object, true by found

    def compute(self) -> Scores:
        both, either = self._sides[:, 1, 1], self._sides.sum(axis=(1, 2)) - self._sides[:, 0, 0]
        ious = np.where(either, both / np.maximum(either, 1), 1)  # 1 if there is rightly no object
        scores = {"photo_iou": 100 * float(ious.mean()), "photos_lost": 100 * float(np.mean(ious < 0.5))}
        scores |= ForegroundIoU(_summed(self.counts, [0, 1])).compute()  # type: ignore[arg-type]
        if len(parts := 1 + np.flatnonzero(self.counts[1:].any(axis=1))) > 1:
            scores |= Agreement(self.counts).compute() | {"part_iou": self._part_iou(parts)}
        return scores

    def errors(self) -> Scores:
        def without(group: int) -> Scores:
            rest = copy.copy(self)
            rest.counts, rest._sides = (
                self.counts - self._tables[group],
                np.delete(self._sides, np.s_[group::GROUPS], 0),
            )
            return rest.compute()

        return jackknife(without, self.photos)

    def _part_iou(self, parts: Int[np.ndarray, " parts"]) -> float:
        """The mean IoU of the true parts, each matched to its own found part so that the mean is highest."""
        from scipy.optimize import linear_sum_assignment

        either = self.counts.sum(axis=0) + self.counts.sum(axis=1, keepdims=True) - self.counts
        ious = (self.counts / np.maximum(either, 1))[parts, 1:]
        return 100 * float(ious[linear_sum_assignment(ious, maximize=True)].mean())


def _summed(counts: np.ndarray, true_starts: list[int]) -> np.ndarray:
    """The table with runs of true values merged, and all found parts merged."""
    return np.add.reduceat(np.add.reduceat(counts, true_starts, axis=0), [0, 1], axis=1)
