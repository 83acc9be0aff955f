"""Parts drawn over their images."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image

from pdisco_jax import resampling
from pdisco_jax.data.transforms import CentreCrop

_OPACITY = 0.6


def part_colours(count: int) -> np.ndarray:
    """A part's colour depends on its number alone. Hues step by the golden angle, so neighbours differ."""
    shades = ((0.9, 1.0), (0.9, 0.65), (0.45, 1.0))
    colours = [colorsys.hsv_to_rgb(part * 0.381966 % 1, *shades[part // 5 % 3]) for part in range(count)]
    return np.round(255 * np.array(colours)).astype(np.uint8)


def overlay(image: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Tints each pixel of a square image by its part, and leaves the background as it is."""
    enlarge = resampling.bilinear(len(maps), len(image))
    found = (enlarge @ np.moveaxis(maps, -1, 0) @ enlarge.T).argmax(axis=0)
    grey = image.mean(axis=-1, keepdims=True)  # the object's own colours would disguise the parts'
    tinted = (1 - _OPACITY) * grey + _OPACITY * part_colours(maps.shape[-1])[found]
    return np.where(found[..., None] < maps.shape[-1] - 1, tinted, image).astype(np.uint8)


def contact_sheet(images: Sequence[Image.Image], maps: np.ndarray, side: int = 224) -> Image.Image:
    """The images' test views in one row, and their overlays beneath."""
    tiles = [CentreCrop(*image.size, side).image(image) for image in images]
    overlays = [overlay(tile, tile_maps) for tile, tile_maps in zip(tiles, maps, strict=True)]
    return Image.fromarray(np.vstack([np.hstack(tiles), np.hstack(overlays)]))
