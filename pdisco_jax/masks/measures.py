"""Each part's size, place and colour in a photo."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from pdisco_jax.data.images.colours import from_cielab, to_cielab
from pdisco_jax.masks.pixels import fitted

_SAMPLED = 512  # pixels along the longer side of the object, for centroids and colours


class Measures(NamedTuple):
    """An absent part's centroid and colour are NaN."""

    pixels: Int[np.ndarray, " parts"]
    centroids: Float[np.ndarray, "parts 2"]  # x and y
    colours: Float[np.ndarray, "parts 3"]  # in sRGB, from 0 to 255


def measure(mask: Image.Image, photo: Image.Image, num_parts: int) -> Measures:
    """Measures the parts of a mask in its photo, which has the same size.

    Colours are averaged in CIELAB, where a few stray bright pixels do not lighten a dark part much.
    """
    left, top, right, bottom = box = mask.getbbox() or (0, 0, 1, 1)
    size = fitted((right - left, bottom - top), _SAMPLED)
    # Picked and not blended, which would average in sRGB.
    numbers = np.asarray(mask.resize(size, Image.Resampling.NEAREST, box))
    colours = np.asarray(photo.resize(size, Image.Resampling.NEAREST, box))
    rows, columns = np.nonzero(numbers)
    parts = numbers[rows, columns].astype(int) - 1
    x = left + (columns + 0.5) * (right - left) / size[0]
    y = top + (rows + 0.5) * (bottom - top) / size[1]

    sums = [np.bincount(parts, values, num_parts) for values in (x, y, *to_cielab(colours[rows, columns]).T)]
    counts = np.bincount(parts, minlength=num_parts)
    means = np.column_stack(sums) / np.where(counts, counts, np.nan)[:, None]
    pixels = np.array(mask.crop(box).histogram()[1 : num_parts + 1])
    return Measures(pixels, means[:, :2], from_cielab(means[:, 2:]))
