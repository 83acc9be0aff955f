"""Gives each pixel its part: 0 is the background, and the parts count from 1."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Float
from PIL import Image

from pdisco_jax.data.images.colours import part_colours
from pdisco_jax.runtime import resampling

FINEST = 1024  # pixels on the longer side. Maps hold no finer detail.
_MAX_SHOWN = 1280


def label_pixels(maps: Any, size: tuple[int, int], align_corners: bool = False) -> Any:
    """Masks of this width and height, from NumPy or JAX maps of shape [..., rows, columns, K + 1]."""
    arrays, (*_, rows, columns, channels) = maps.__array_namespace__(), maps.shape
    down = resampling.bilinear(rows, size[1], align_corners)
    across = resampling.bilinear(columns, size[0], align_corners)
    with jax.default_matmul_precision("highest"):
        strengths = down @ arrays.moveaxis(maps, -1, -3) @ across.T
    # In NumPy, two maxima over a leading axis are several times faster than an argmax. The first wins a tie.
    ranks = np.arange(channels - 1, -1, -1, dtype=np.uint8)[:, None, None]
    best = ((strengths == strengths.max(axis=-3, keepdims=True)) * ranks).max(axis=-3)
    return (best > 0) * (np.uint8(channels - 1) - best + 1)


def photo_mask(maps: Float[np.ndarray, "rows columns channels"], size: tuple[int, int]) -> Image.Image:
    """An indexed image, in the parts' colours, of this width and height."""
    return coloured(numbered(maps, size), maps.shape[-1] - 1)


def numbered(maps: Float[np.ndarray, "rows columns channels"], size: tuple[int, int]) -> Image.Image:
    # Only the parts that win somewhere are enlarged, so the cost does not grow with K.
    shown = np.union1d(maps.argmax(-1), maps.shape[-1] - 1)
    among_shown = label_pixels(maps[..., shown], fitted(size, FINEST))
    numbers = np.append(0, shown[:-1] + 1).astype(np.uint8)[among_shown]
    return Image.fromarray(numbers).resize(size, Image.Resampling.NEAREST)


def label_places(mask: Image.Image) -> dict[int, tuple[float, float]]:
    """Where to write each part's number: at its point furthest from any edge, as shares of the size."""
    small = np.asarray(mask.resize(fitted(mask.size, 80), Image.Resampling.NEAREST))
    padded = np.pad(small, 1)
    is_alike = np.all(small == np.array(_neighbours(padded)), axis=0) & (small > 0)
    depths, inner = np.ones(small.shape, int), np.pad(is_alike, 1)
    while inner.any():  # Erodes by hand, since SciPy takes longer to import than a photo to predict.
        depths += inner[1:-1, 1:-1]
        inner[1:-1, 1:-1] &= np.all(_neighbours(inner), axis=0)
    deepest = {
        x: divmod(int(np.argmax(depths * (small == x))), small.shape[1])
        for x in np.unique(small).tolist()
        if x
    }
    return {
        x: ((column + 0.5) / small.shape[1], (row + 0.5) / len(small)) for x, (row, column) in deepest.items()
    }


def _neighbours(padded: np.ndarray) -> list[np.ndarray]:
    return [padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]]


def coloured(mask: Image.Image, num_parts: int) -> Image.Image:
    mask.putpalette(bytes(3) + part_colours(num_parts).tobytes())
    return mask


def for_overlays(image: Image.Image) -> Image.Image:
    """The image, small enough for many to wait in a queue."""
    return image.resize(fitted(image.size, _MAX_SHOWN), Image.Resampling.BILINEAR, reducing_gap=2)


def fitted(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """The size, shrunk if its longer side exceeds `longest`."""
    scale = min(longest / max(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
