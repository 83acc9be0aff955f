"""How well the parts, taken together, cover the annotated object."""

from typing import Self

import numpy as np
from jaxtyping import Array, Bool, Int

from pdisco_jax.metrics.agreement import Maps, Valid, count_pixels, label_pixels
from pdisco_jax.metrics.state import Scores, State


class ForegroundIoU(State):
    """Intersections and unions are summed over all images before dividing."""

    counts: Int[Array, "2 2"]  # annotated by found, with the background first

    @classmethod
    def of(cls, maps: Maps, masks: Bool[Array, "batch size size"], valid: Valid) -> Self:
        found = label_pixels(maps, masks.shape[1], align_corners=True) < maps.shape[-1] - 1
        return cls(count_pixels(masks, found, valid, 2, 2))

    def compute(self) -> Scores:
        counts = np.asarray(self.counts)
        both = counts.diagonal()
        either = counts.sum(axis=0) + counts.sum(axis=1) - both
        names = {"foreground_iou": 1, "background_iou": 0}
        return {name: float(100 * both[side] / either[side]) for name, side in names.items() if either[side]}
