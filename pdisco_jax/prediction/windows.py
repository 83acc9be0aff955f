"""A photo as the squares that the model sees, and their maps joined to cover the photo."""

import dataclasses
import math
import os
from typing import Self

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from pdisco_jax.data.photos import Photo, as_shown, shown_size
from pdisco_jax.data.transforms import CentreCrop, View
from pdisco_jax.errors import UserError
from pdisco_jax.files import as_path
from pdisco_jax.report.overlays import fitted

Source = str | os.PathLike | Image.Image | np.ndarray

_MAX_SHOWN = 1280  # pixels on the longer side
_MAX_STRIDE = 0.6  # of a window
_NEGLIGIBLE = 0.02  # of a window: a margin that the nearest cell covers


@dataclasses.dataclass(frozen=True)
class Windows:
    image: Image.Image  # as a viewer shows it, and small enough for many to wait in a queue
    size: tuple[int, int]  # the width and height of the original
    squares: list[UInt8[np.ndarray, "side side 3"]]  # evaluation's crop comes first
    starts: list[float]  # of each along the longer side, in windows
    length: float  # of that side, in windows

    @classmethod
    def of(cls, source: Source, view: View, whole: bool) -> Self:
        image, size = _open(source, side := view.size)
        shown = image.resize(fitted(image.size, _MAX_SHOWN), Image.Resampling.BILINEAR, reducing_gap=2)
        if not isinstance(crop := view.crop(*image.size), CentreCrop):  # One square holds the whole photo.
            return cls(shown, size, [crop.image(image)], [0.0], 1.0)
        centre, slack = max(crop.corner), max(crop.resized) - side
        starts = [centre]
        if whole and slack > 2 * _NEGLIGIBLE * side:
            steps = math.ceil(slack / 2 / (_MAX_STRIDE * side))
            starts += [
                round(centre + (end - centre) * (n + 1) / steps) for end in (0, slack) for n in range(steps)
            ]
        pixels, is_wide = np.asarray(crop.resize(image)), size[0] >= size[1]
        squares = [pixels[:, at : at + side] if is_wide else pixels[at : at + side] for at in starts]
        return cls(shown, size, squares, [start / side for start in starts], 1 + slack / side)

    def join(
        self, maps: Float[np.ndarray, "windows grid grid channels"]
    ) -> Float[np.ndarray, "rows columns channels"]:
        """Blends the windows' maps, trusting each less towards its ends."""
        grid, is_wide = maps.shape[1], self.size[0] >= self.size[1]
        cells = round(grid * self.length)
        centres = (np.arange(cells) + 0.5) * self.length / cells
        joined, trusted = np.zeros((cells, *maps.shape[2:]), np.float32), np.zeros((cells, 1, 1), np.float32)
        for start, window in zip(self.starts, maps.swapaxes(1, 2) if is_wide else maps, strict=True):
            (covered,) = np.nonzero(np.abs(centres - start - 0.5) < 0.5 + 2 * _NEGLIGIBLE)
            place = centres[covered] - start
            trust = np.maximum(0.5 - np.abs(place - 0.5), 1e-4)[:, None]
            reads = np.maximum(
                1 - np.abs((place * grid - 0.5).clip(0, grid - 1)[:, None] - np.arange(grid)), 0
            )
            joined[covered] += np.tensordot((trust * reads).astype(np.float32), window, 1)
            trusted[covered] += trust[..., None]
        return (joined / trusted).swapaxes(0, 1) if is_wide else joined / trusted


def _open(source: Source, side: int) -> tuple[Image.Image, tuple[int, int]]:
    if isinstance(source, str | os.PathLike):
        try:
            content = as_path(source).read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read {source} ({error.strerror}).") from error
        photo = Photo(os.fspath(source), lambda: content)
        return photo.decode(at_least=side), photo.size()
    if not isinstance(source, Image.Image):
        source = _from_array(np.asarray(source))
    return as_shown(source, "An image"), shown_size(source)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise UserError(
            f"An image is a {array.dtype} array of shape {array.shape}. "
            "Give paths, PIL images, or uint8 arrays of shape [height, width, 3]."
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)
