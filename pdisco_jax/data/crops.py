"""Crops: which squares of a photo a model sees, and how the maps of those squares go back into the photo."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from pdisco_jax.data.dataset import WHOLE_PHOTO, Region
from pdisco_jax.data.images.files import ImageFile
from pdisco_jax.runtime.resampling import AnyArray, linear_weights

Size = tuple[int, int]  # width and height
Square = UInt8[np.ndarray, "side side 3"]
SquareMaps = Float[np.ndarray, "squares grid grid channels"]
JoinedMaps = Float[np.ndarray, "rows columns channels"]

_LONGEST_STRIDE = 0.6  # between sliding windows, as a share of one
_NEGLIGIBLE_MARGIN = 0.02  # of a window. The nearest patch covers so thin a strip, and it gets no window


class Crop(Protocol):
    """One object's view of a photo."""

    region: Region  # what the first square shows. The label comes from that square

    def pixels(self, photo: ImageFile) -> list[Square]:
        """The squares that the model sees."""

    def join(self, maps: SquareMaps) -> tuple[JoinedMaps, Region]:
        """The squares' maps as one, and the region of the photo that it covers."""
        return maps[0], self.region


@dataclasses.dataclass
class ObjectCrop(Crop):
    """A region squashed to a square: a tile for the localiser, or the box that it then finds."""

    region: Region
    side: int

    def pixels(self, photo: ImageFile) -> list[Square]:
        left, top, right, bottom = self.region
        needed = math.ceil(self.side / 2 / min(right - left, bottom - top))
        image = photo.decode(max(self.side, needed))
        edges = left * image.width, top * image.height, right * image.width, bottom * image.height
        return [np.asarray(image.resize((self.side, self.side), Image.Resampling.BILINEAR, edges))]


class CentreCrop(Crop):
    """The centre square, once the shorter side is resized to `side`: the papers' test view.

    `keypoints`, `box` and `mask` move annotations from the photo into that square.
    """

    def __init__(self, size: Size, side: int) -> None:
        self.side = side
        self.scale = side / min(size)
        self.resized = side * size[0] // min(size), side * size[1] // min(size)
        self.corner = left, top = tuple(round((length - side) / 2) for length in self.resized)
        self.region = tuple(np.divide([left, top, left + side, top + side], self.resized * 2).tolist())

    def resize(self, photo: ImageFile) -> Image.Image:
        """The whole photo at the square's scale."""
        return photo.decode(self.side).resize(self.resized, Image.Resampling.BILINEAR)

    def pixels(self, photo: ImageFile) -> list[Square]:
        left, top = self.corner
        return [np.asarray(self.resize(photo).crop((left, top, left + self.side, top + self.side)))]

    def keypoints(self, keypoints: Float[np.ndarray, "points 3"]) -> Float[np.ndarray, "points 3"]:
        points = (keypoints[:, :2] * self.scale - self.corner).astype(np.float32)
        visible = (keypoints[:, 2] > 0) & np.all((points >= 0) & (points < self.side), axis=1)
        return np.column_stack([points, visible])

    def box(self, box: Sequence[float]) -> Float[np.ndarray, " 4"]:
        """The authors clip the corner to the crop, and leave the box's size uncut."""
        corner, extent = np.reshape(box, (2, 2)) * self.scale
        return np.concatenate([np.clip(corner - self.corner, 0, self.side), extent], dtype=np.float32)

    def mask(self, mask: np.ndarray) -> np.ndarray:
        """Reads source index floor(i x in / out), as PyTorch's `nearest` does."""
        axes = zip(self.corner, mask.shape[::-1], self.resized, strict=True)
        columns, rows = ((np.arange(self.side) + start) * old // new for start, old, new in axes)
        return mask[rows][:, columns]


class SlidingCrop(CentreCrop):
    """The centre square, and then overlapping squares along the longer side, which cover the whole photo."""

    def __init__(self, size: Size, side: int) -> None:
        super().__init__(size, side)
        self._is_wide = size[0] >= size[1]
        self._slack = np.asarray(max(self.resized) - side)
        steps = window_steps(self._slack, side)
        windows = np.arange(1 + 2 * int(steps))
        self._starts = window_starts(windows, steps, self._slack).astype(int)

    def pixels(self, photo: ImageFile) -> list[Square]:
        resized = np.asarray(self.resize(photo))
        if self._is_wide:
            return [resized[:, start : start + self.side] for start in self._starts]
        return [resized[start : start + self.side] for start in self._starts]

    def join(self, maps: SquareMaps) -> tuple[JoinedMaps, Region]:
        """Blends the windows' maps."""
        grid = maps.shape[1]
        windows = maps.swapaxes(1, 2) if self._is_wide else maps  # so that they slide down the rows
        rows = int(joined_rows(self._slack, self.side, grid))
        centres = (np.arange(rows) + 0.5) / rows * (self.side + self._slack)
        blended = np.zeros((rows, *maps.shape[2:]), np.float32)
        totals = np.zeros((rows, 1, 1), np.float32)
        for start, window in zip(self._starts, windows, strict=True):
            weights = blending_weights((centres - start) / self.side, grid)
            covered = weights.any(axis=1)
            blended[covered] += np.tensordot(weights[covered], window, 1)
            totals += weights.sum(axis=1)[:, None, None]
        blended /= totals
        return (blended.swapaxes(0, 1) if self._is_wide else blended), WHOLE_PHOTO


class BoxCrop(Crop):
    """An annotated box, or else the whole photo, squashed to a square: part prototypes' test view.

    `keypoints`, `box` and `mask` move annotations from the photo into that square.
    """

    def __init__(self, size: Size, side: int, box: Sequence[float] | None = None) -> None:
        self.side = side
        self._is_whole = box is None
        self._corner, extent = np.reshape((0, 0, *size) if box is None else box, (2, 2)).astype(int)
        self._extent = np.maximum(extent, 1)
        start = np.clip(self._corner, 0, np.subtract(size, 1))
        end = np.clip(self._corner + extent, start + 1, size)
        self._edges = (*start.tolist(), *end.tolist())
        self.region = tuple(np.divide(self._edges, size * 2).tolist())

    def pixels(self, photo: ImageFile) -> list[Square]:
        image = photo.decode(self.side) if self._is_whole else photo.decode().crop(self._edges)
        return [np.asarray(image.resize((self.side, self.side), Image.Resampling.BILINEAR))]

    def keypoints(self, keypoints: Float[np.ndarray, "points 3"]) -> Float[np.ndarray, "points 3"]:
        """As the authors do, by the box as annotated, even where it overshoots the image."""
        points = np.trunc(self.side * ((keypoints[:, :2] - self._corner) / self._extent))
        return np.column_stack([points, keypoints[:, 2] > 0]).astype(np.float32)

    def box(self, _: Sequence[float]) -> Float[np.ndarray, " 4"]:
        return np.array([0, 0, self.side, self.side], np.float32)

    def mask(self, mask: np.ndarray) -> np.ndarray:
        """Reads the source pixel under each pixel's centre."""
        left, top, right, bottom = self._edges
        centres = 2 * np.arange(self.side) + 1
        columns, rows = (a + centres * (b - a) // (2 * self.side) for a, b in ((left, right), (top, bottom)))
        return mask[rows][:, columns]


# The sliding windows' geometry, which exports share. `slack` is how many pixels longer than a window the
# resized photo is.


def window_steps(slack: np.ndarray, side: int) -> np.ndarray:
    """How many windows lie on each side of the centre one."""
    steps = np.ceil(slack / 2 / (_LONGEST_STRIDE * side))
    return np.where(slack > 2 * _NEGLIGIBLE_MARGIN * side, steps, 0)


def joined_rows(slack: np.ndarray, side: int, grid: int) -> np.ndarray:
    """How many values the blended maps have along the longer side, if a window's have `grid`."""
    return np.round(grid * (1 + slack / side))


def window_starts(windows: AnyArray, steps: AnyArray, slack: AnyArray) -> AnyArray:
    """The first pixel of each numbered window: 0 is the centre, then `steps` go back, and `steps` forward."""
    xp = windows.__array_namespace__()
    centre = xp.round(slack / 2)
    distances = xp.where(windows <= steps, -centre * windows, (slack - centre) * (windows - steps))
    return xp.round(centre + distances / xp.maximum(steps, 1))


def blending_weights(places: AnyArray, grid: int) -> AnyArray:
    """The weights `[places, grid]` of a window's rows at some places, which run from 0 to 1 along it.

    A window counts for less towards its ends, where it sees less of the surroundings.
    """
    xp = places.__array_namespace__()
    off_centre = xp.abs(places - 0.5)
    strengths = xp.where(off_centre < 0.5 + 2 * _NEGLIGIBLE_MARGIN, xp.maximum(0.5 - off_centre, 1e-4), 0)
    return strengths.astype(np.float32)[:, None] * linear_weights(places * grid - 0.5, grid)
