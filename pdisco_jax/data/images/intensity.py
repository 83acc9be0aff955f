"""Brings deep images, of over 8 bits or of floats, to 8 bits by one scale, so that colours can be compared.

A sensor leaves a file's top bits unused, and nothing in the file says so. So white is found from a whole set
of images, and a model keeps it.
"""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Real, UInt8

from pdisco_jax.runtime.errors import UserError

Values = Real[np.ndarray, "height width channels"]

_WHITE_OF_16_BITS = 2**16 - 1
_OVERSHOOT = 1 / 0.9  # Floats may exceed white by this much, as after sharpening.
_MOST_CLIPPED = 0.25  # of an image's values. With more over white, the scale is not its own


class Scale(NamedTuple):
    """The values that show as black and as white, in images of floats or else of integers."""

    black: float
    white: float
    of_floats: bool


# "full" is the whole range of an image's type. None is not known, and an image then sets its own scale.
Intensity = Scale | Literal["full"] | None


def levels_of(values: Values) -> Scale:
    """An image's lowest and highest levels, which single hot or dead pixels do not move."""
    finite = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    return Scale(-_highest(-finite), _highest(finite), values.dtype.kind == "f")


def scale_for(levels: Iterable[Scale]) -> Scale | None:
    """The scale of a set of images: white is the least power of 4 above all their levels."""
    levels = list(levels)
    if not levels:
        return None
    # Among other kinds of image, floats from 0 to 1 keep their own range.
    levels = [x for x in levels if not _lies_within_0_and_1(x)] or levels
    low, high = min(x.black for x in levels), max(x.white for x in levels)
    of_floats = all(x.of_floats for x in levels)
    if _runs_from_0_to_1(Scale(low, high, of_floats)):
        return Scale(0, 1, of_floats)
    black = low if low < -0.1 * high else 0  # Slight undershoot is noise.
    span = max((high - black) / _OVERSHOOT, 1e-12) if of_floats else max(high - black + 1, 256)
    return Scale(black, black + 4.0 ** math.ceil(math.log2(span) / 2), of_floats)


def wider(first: Intensity, second: Scale | None) -> Intensity:
    """A model's scale, widened where further images need it."""
    if second is None:
        return first
    if not isinstance(first, Scale) or first.of_floats != second.of_floats:
        return second
    return Scale(min(first.black, second.black), max(first.white, second.white), first.of_floats)


def to_8_bits(
    values: Values, intensity: Intensity, origin: str
) -> UInt8[np.ndarray, "height width channels"]:
    """The values as a picture's, or an error if they are far too bright for the scale."""
    finite = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    if intensity == "full":
        white = max(1 if values.dtype.kind == "f" else _WHITE_OF_16_BITS, float(finite.max()))
        return np.round(finite.clip(0) * (255 / white)).astype(np.uint8)
    scale = intensity
    if scale is None or scale.of_floats != (values.dtype.kind == "f"):
        scale = _for_another_kind(levels_of(values), scale)
    if np.mean(finite > _OVERSHOOT * scale.white) > _MOST_CLIPPED:
        raise UserError(
            f"{origin} has values up to {finite.max():g}, and the model's images had up to {scale.white:g}. "
            "Save it as those were, or train on it with --from."
        )
    return ((finite - scale.black) * (256 / (scale.white - scale.black))).clip(0, 255).astype(np.uint8)


def _for_another_kind(levels: Scale, scale: Scale | None) -> Scale:
    """For an image of floats where the scale is of integers, the reverse, or where there is no scale."""
    if scale is None or _runs_from_0_to_1(levels):
        return scale_for([levels]) or levels
    return scale if scale.white > 1 else Scale(0, _WHITE_OF_16_BITS + 1, of_floats=False)


def _runs_from_0_to_1(levels: Scale) -> bool:
    return _lies_within_0_and_1(levels) and levels.white > 1 / 256


def _lies_within_0_and_1(levels: Scale) -> bool:
    return levels.of_floats and levels.black > 1 - _OVERSHOOT and levels.white <= _OVERSHOOT


def _highest(values: Values) -> float:
    """The highest level that a whole square of four pixels reaches."""
    if min(values.shape[:2]) > 1:
        values = np.minimum(values[1:], values[:-1])
        values = np.minimum(values[:, 1:], values[:, :-1])
    return float(values.max())
