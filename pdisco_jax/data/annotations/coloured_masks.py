"""Masks whose colours say which part is which: ours after an image editor has saved them, and CVAT's."""

import re

import numpy as np
from etils import epath
from PIL import Image

from pdisco_jax.config.settings import MAX_PARTS
from pdisco_jax.data.annotations.polygons import Numbers
from pdisco_jax.data.images.colours import part_colours
from pdisco_jax.runtime.files import decoded

UNLABELLED = 255
LABEL_MAP = "labelmap.txt"
Palette = dict[tuple[int, ...], int]  # each colour's value

_STRAY = 0.02  # of the pixels, which a soft brush may leave in no part's colour


def our_palette() -> Palette:
    return {(0, 0, 0): 0} | {tuple(x): n for n, x in enumerate(part_colours(MAX_PARTS).tolist(), start=1)}


def read_label_map(path: epath.Path, numbers: Numbers) -> Palette:
    """From CVAT's lines, such as `wing:250,50,83::`."""
    rows = re.findall(r"(?m)^([^#:\n][^:\n]*):(\d+),(\d+),(\d+):", decoded(path.read_bytes()))
    return {tuple(map(int, colour)): numbers[name] for name, *colour in rows}


def by_colour(image: Image.Image, palette: Palette) -> np.ndarray | None:
    """The mask, if the image is in the palette's colours. An editor may have renumbered an indexed one."""
    if image.mode not in ("P", "RGB", "RGBA"):
        return None
    pixels = np.array(image.convert("RGBA"))
    pixels[pixels[..., 3] == 0] = 0  # erased
    codes, known = pixels.view("<u4")[..., 0] & 0xFFFFFF, np.array(list(palette)) @ [1, 2**8, 2**16]
    order = np.argsort(known)
    places = order[np.searchsorted(known[order], codes).clip(max=len(known) - 1)]
    mask = np.where(known[places] == codes, np.array(list(palette.values()), np.uint8)[places], UNLABELLED)
    strays = np.count_nonzero(mask == UNLABELLED)
    is_ours = strays <= _STRAY * mask.size and strays < np.count_nonzero(mask) - strays
    is_empty = not mask.any() and image.mode != "P"
    return mask.astype(np.uint8) if is_ours or is_empty else None
