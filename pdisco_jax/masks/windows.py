"""A photo as the squares that the model sees, and their maps joined to cover the photo."""

import dataclasses
import math
from typing import Self

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from pdisco_jax.data.images.files import ImageFile
from pdisco_jax.data.views import CentreCrop, View
from pdisco_jax.masks.pixels import for_overlays, photo_mask
from pdisco_jax.runtime import resampling

_MAX_STRIDE = 0.6  # of a window
_NEGLIGIBLE = 0.02  # of a window: a margin that the nearest patch covers


@dataclasses.dataclass(frozen=True)
class Windows:
    photo: ImageFile
    image: Image.Image  # for overlays
    size: tuple[int, int]  # the width and height of the original
    squares: list[UInt8[np.ndarray, "side side 3"]]  # evaluation's crop comes first
    starts: list[float]  # of each along the longer side, in windows
    length: float  # of that side, in windows

    @classmethod
    def of(cls, photo: ImageFile, view: View, whole: bool) -> Self:
        image, size = photo.decode(side := view.size), photo.size()
        shown = for_overlays(image)
        if not isinstance(crop := view.crop(*image.size), CentreCrop):  # One square holds the whole photo.
            return cls(photo, shown, size, [crop.image(image)], [0.0], 1.0)
        centre, slack = max(crop.corner), max(crop.resized) - side
        starts = [centre]
        if whole and slack > 2 * _NEGLIGIBLE * side:
            steps = math.ceil(slack / 2 / (_MAX_STRIDE * side))
            starts += [
                round(centre + (x - centre) * (n + 1) / steps) for x in (0, slack) for n in range(steps)
            ]
        pixels, is_wide = np.asarray(crop.resize(image)), size[0] >= size[1]
        squares = [pixels[:, at : at + side] if is_wide else pixels[at : at + side] for at in starts]
        return cls(photo, shown, size, squares, [start / side for start in starts], 1 + slack / side)

    @property
    def box(self) -> np.ndarray:
        """The left, top, right and bottom of evaluation's crop, in the photo's pixels."""
        start, end = self.starts[0] / self.length, (self.starts[0] + 1) / self.length
        return np.multiply(
            (start, 0, end, 1) if self.size[0] >= self.size[1] else (0, start, 1, end), self.size * 2
        )

    def mask(
        self, maps: Float[np.ndarray, "windows grid grid channels"], whole: Image.Image | None = None
    ) -> Image.Image:
        return photo_mask(self.join(maps), self.size)

    def join(
        self, maps: Float[np.ndarray, "windows grid grid channels"]
    ) -> Float[np.ndarray, "rows columns channels"]:
        """Blends the windows' maps, trusting each less towards its ends."""
        grid, is_wide = maps.shape[1], self.size[0] >= self.size[1]
        length = round(grid * self.length)
        centres = (np.arange(length) + 0.5) * self.length / length
        joined = np.zeros((length, *maps.shape[2:]), np.float32)
        trusted = np.zeros((length, 1, 1), np.float32)
        for start, window in zip(self.starts, maps.swapaxes(1, 2) if is_wide else maps, strict=True):
            (covered,) = np.nonzero(np.abs(centres - start - 0.5) < 0.5 + 2 * _NEGLIGIBLE)
            place = centres[covered] - start
            trust = np.maximum(0.5 - np.abs(place - 0.5), 1e-4)[:, None]
            reads = resampling.linear_weights(place * grid - 0.5, grid)
            joined[covered] += np.tensordot((trust * reads).astype(np.float32), window, 1)
            trusted[covered] += trust[..., None]
        return (joined / trusted).swapaxes(0, 1) if is_wide else joined / trusted
