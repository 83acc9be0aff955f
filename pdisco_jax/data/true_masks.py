"""Masks that users give: a number for each pixel of an upright photo."""

import os
from typing import Any

import numpy as np
from PIL import Image

from pdisco_jax.data.images import ImageFile
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path


def as_array(source: Any) -> np.ndarray:
    """The stored numbers of a file, a PIL image or an array."""
    if isinstance(source, str | os.PathLike):
        with ImageFile.at(as_path(source)).open() as image:
            return as_array(image)
    if isinstance(source, Image.Image) and source.mode in ("RGB", "RGBA", "LA"):
        grey, colours = (np.asarray(source.convert(mode)) for mode in ("L", "RGB"))
        return grey if (colours == grey[..., None]).all() else colours
    return np.asarray(source)


def read_mask(source: Any, name: str) -> np.ndarray:
    """A mask as uint8, or an error that names its photo."""
    mask = as_array(source)
    if mask.ndim != 2 or not mask.size or not np.array_equal(mask, numbers := mask.astype(np.uint8)):
        raise UserError(
            f"The mask of {name} is a {mask.dtype} array of shape {mask.shape}. "
            "It must be [height, width], with whole numbers from 0 to 255 and no colours."
        )
    return numbers
