"""Found masks against true ones, over whole photos of any sizes. Every photo weighs the same."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Int

from pdisco_jax.data.annotations.mask_values import UNLABELLED, Mask
from pdisco_jax.metrics.agreement import Agreement, ForegroundIoU
from pdisco_jax.metrics.state import GROUPS, Scores, jackknife
from pdisco_jax.runtime.errors import UserError


class PhotoMasks:
    """Gathers each photo's table of true against found values."""

    def __init__(self, photos: Iterable[tuple[str, Mask, Mask]] = ()) -> None:
        """`photos` are the first to `add`."""
        self._tables = np.zeros((GROUPS, 256, 256), np.int64)  # with a million to each photo
        # For each photo: the true background and parts, by the found background and parts.
        self._sides: list[np.ndarray] = []
        for photo in photos:
            self.add(*photo)

    def __len__(self) -> int:
        return len(self._sides)

    def add(self, name: str, found: Mask, true: Mask) -> None:
        if found.shape != true.shape:
            cure = "Are its axes swapped?" if found.shape == true.shape[::-1] else "Give both one size."
            raise UserError(f"The masks of {name} differ: {found.shape} found, {true.shape} true. {cure}")
        pairs = true.astype(np.uint16) << 8 | found
        counts = np.bincount(pairs.ravel(), minlength=256**2).reshape(256, 256)
        self._tables[len(self) % GROUPS] += np.rint(counts * (1e6 / true.size)).astype(np.int64)
        self._sides.append(_summed(counts[:UNLABELLED]))

    def counts(self, without: int = -1) -> Int[np.ndarray, "true found"]:
        """The table of all photos, or of all but one group."""
        if not self._sides:
            raise UserError("There are no masks to score.")
        counts = self._tables[np.arange(GROUPS) != without].sum(axis=0)
        counts[UNLABELLED] = 0
        return counts

    def compute(self, without: int = -1) -> Scores:
        """The scores of all photos, or of all but one group."""
        counts = self.counts(without)
        sides = np.stack(self._sides)[np.arange(len(self)) % GROUPS != without]
        both, either = sides[:, 1, 1], sides.sum(axis=(1, 2)) - sides[:, 0, 0]
        ious = np.where(either, both / np.maximum(either, 1), 1)  # 1 if there is rightly no object
        scores = {"photo_iou": 100 * float(ious.mean()), "photos_lost": 100 * float(np.mean(ious < 0.5))}
        scores |= ForegroundIoU(_summed(counts)).compute()  # type: ignore[arg-type]
        parts = 1 + np.flatnonzero(counts[1:].any(axis=1))
        if len(parts) > 1:
            scores |= Agreement(counts).compute()  # type: ignore[arg-type]
            scores["part_iou"] = _part_iou(counts, parts)
        return scores

    def errors(self) -> Scores:
        return jackknife(self.compute, len(self))


def _part_iou(counts: np.ndarray, parts: Int[np.ndarray, " parts"]) -> float:
    """The mean IoU of the true parts, each matched to its own found part so that the mean is highest."""
    from scipy.optimize import linear_sum_assignment

    either = counts.sum(axis=0) + counts.sum(axis=1, keepdims=True) - counts
    ious = (counts / np.maximum(either, 1))[parts, 1:]
    return 100 * float(ious[linear_sum_assignment(ious, maximize=True)].mean())


def _summed(counts: np.ndarray) -> np.ndarray:
    """The table with all true parts merged, and all found parts merged."""
    return np.add.reduceat(np.add.reduceat(counts, [0, 1], axis=0), [0, 1], axis=1)
