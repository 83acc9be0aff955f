"""What the values in a set of mask pictures stand for. One meaning holds for the whole set.

In the end 0 is the background, parts count from 1, a whole object is one part, and 255 is unlabelled.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt8

from pdisco_jax.data.images.files import THREADS
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.threads import in_threads

log = logging.getLogger(__name__)

UNLABELLED = 255
Mask = UInt8[np.ndarray, "height width"]
Reader = Callable[[], Mask]
Numbering = UInt8[np.ndarray, " 256"]  # what each stored value becomes

_MOST_NUMBERS = 64  # Beyond it, a few values are grey levels that were chosen to be seen.
_MOST_STRAYS = 2  # grey levels that fill no area, as thin parts may. More are blends along soft edges
_MOST_THIN_PARTS = 8  # likewise, among numbers
_BRIGHT = 128
_BORDER_SHARE = 0.9  # A value that covers this much of the pictures' borders is their backdrop.


class Survey(NamedTuple):
    """For each of the 256 values, over one or more masks."""

    pixels: Int[np.ndarray, " 256"]
    on_border: Int[np.ndarray, " 256"]
    fills_an_area: Bool[np.ndarray, " 256"]  # of 3 x 3 pixels, which a blend along an edge does not
    beside_255: Bool[np.ndarray, " 256"]  # whether one mask holds both


def as_meant(
    readers: Sequence[Reader], origin: str, known_parts: int = 0, is_zero_sure: bool = False
) -> list[Reader]:
    """Readers of the same true masks with the values that they mean, or an error if that is in doubt.

    Args:
      readers: of the stored values. One that fails is left to fail where its photo is known.
      origin: the masks' source, for messages.
      known_parts: values up to this are the numbers of a model's parts.
      is_zero_sure: whether 0 is known to be the background, as in pictures with our own colours.
    """
    survey = _survey(readers)
    if not survey.pixels.any():
        return list(readers)
    numbering = _numbering(survey, origin, known_parts)
    if not is_zero_sure:
        _require_background(survey, numbering, origin)
    log.info("In %s, %s.", origin, _describe(survey, numbering))
    return [functools.partial(renumbered, read, numbering) for read in readers]


def with_hard_edges(readers: Sequence[Reader]) -> list[Reader]:
    """For another tool's masks, whose values need no meaning: only soft edges are cut at their middle."""
    survey = _survey(readers)
    if not _has_soft_edges(survey):
        return list(readers)
    brightest = np.flatnonzero(survey.pixels)[-1]
    numbering = np.where(2 * np.arange(256) > brightest, brightest, 0).astype(np.uint8)
    return [functools.partial(renumbered, read, numbering) for read in readers]


def renumbered(read: Reader, numbering: Numbering) -> Mask:
    return numbering[read()]


def _survey(readers: Sequence[Reader]) -> Survey:
    total = np.zeros((4, 256), np.int64)
    for counts in in_threads(_count_values, readers, THREADS):
        total += counts
    return Survey(total[0], total[1], total[2] > 0, total[3] > 0)


def _count_values(read: Reader) -> Int[np.ndarray, "4 256"]:
    try:
        mask = read()
    except UserError:
        return np.zeros((4, 256), np.int64)
    border = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
    # Which pixels equal both their neighbours in the row, and then all eight round them.
    is_level = (mask[:, :-2] == mask[:, 1:-1]) & (mask[:, 2:] == mask[:, 1:-1])
    middle = mask[1:-1, 1:-1]
    is_inside = is_level[:-2] & is_level[1:-1] & is_level[2:]
    is_inside &= (mask[:-2, 1:-1] == middle) & (mask[2:, 1:-1] == middle)
    counts = [np.bincount(x.ravel(), minlength=256) for x in (mask, border, middle[is_inside])]
    return np.stack([*counts, counts[0] * (counts[0][UNLABELLED] > 0)])


def _has_soft_edges(survey: Survey) -> bool:
    """Whether the masks are black and white, with greys only where the two meet."""
    values = np.flatnonzero(survey.pixels[1:]) + 1
    if len(values) < 2 or values[-1] < _BRIGHT or not survey.fills_an_area[values[-1]]:
        return False
    greys = values[:-1]
    if not survey.fills_an_area[greys].any():
        return bool(greys[-1] > _MOST_NUMBERS)  # Otherwise they are the numbers of thin parts.
    # A wide feather has level places too, but no grey covers nearly as much as white.
    is_ramp = len(greys) > _MOST_NUMBERS and 4 * greys[-1] > 3 * values[-1]
    return bool(is_ramp and survey.pixels[values[-1]] > 4 * survey.pixels[greys].max())


def _numbering(survey: Survey, origin: str, known_parts: int) -> Numbering:
    numbering, values = np.arange(256, dtype=np.uint8), np.flatnonzero(survey.pixels[1:]) + 1
    below_255 = values[values < UNLABELLED]
    if _has_soft_edges(survey):
        return (2 * np.arange(256) > values[-1]).astype(np.uint8)
    strays = np.count_nonzero(~survey.fills_an_area[values])
    if not len(below_255) or (values.tolist() == [1, UNLABELLED] and not survey.beside_255[1]):
        numbering[UNLABELLED] = 1  # Some tools save an object as 1, and others as white.
        return numbering
    is_noisy = strays > _MOST_THIN_PARTS and survey.fills_an_area[0]  # as JPEG leaves it
    if below_255[-1] <= max(_MOST_NUMBERS, known_parts) and (below_255[-1] <= known_parts or not is_noisy):
        return numbering
    are_consecutive = 2 * len(below_255) > below_255[-1]  # as the numbers of very many parts are
    if are_consecutive and len(values) < 0.9 * UNLABELLED and not is_noisy:
        return numbering
    if are_consecutive or strays > _MOST_STRAYS:
        raise UserError(
            f"The masks in {origin} have {len(values)} values, as if their parts had soft edges. "
            "Save them with hard edges, as PNG."
        )
    if len(values) == 2 and values[-1] == UNLABELLED:
        raise UserError(
            f"The masks in {origin} have the values {values[0]} and 255. Those may be two parts, or an "
            "object and a doubtful band. Number parts 1 and 2; or give the object 1 and the band "
            "255."
        )
    numbering[values] = np.arange(1, len(values) + 1)
    return numbering


def _require_background(survey: Survey, numbering: Numbering, origin: str) -> None:
    pixels, on_border = (np.bincount(numbering, x, 256) / x.sum() for x in (survey.pixels, survey.on_border))
    commonest = int(on_border[:UNLABELLED].argmax())
    stored = int(np.where(numbering == commonest, survey.on_border, -1).argmax())
    if not pixels[0]:
        raise UserError(
            f"The masks in {origin} have no 0, which marks the background. If {stored} is their background, "
            "make it 0."
        )
    if commonest and on_border[commonest] > _BORDER_SHARE and 2 * on_border[0] < pixels[0]:
        raise UserError(
            f"In the masks in {origin}, {stored} covers the borders and 0 lies inside. If the object is "
            "black, invert them, since 0 marks the background. If it fills the frame, give them as COCO."
        )


def _describe(survey: Survey, numbering: Numbering) -> str:
    """What each stored value was taken for."""
    values = np.flatnonzero(survey.pixels)
    is_one_object = len(set(numbering[values].tolist()) - {0, UNLABELLED}) == 1
    phrases = []
    for number in np.unique(numbering[values]).tolist():
        low, high = values[numbering[values] == number][[0, -1]]
        part = "the object" if is_one_object else f"part {number}"
        meaning = {0: "the background", UNLABELLED: "unlabelled"}.get(number, part)
        phrases.append(f"{low} is {meaning}" if low == high else f"{low} to {high} are {meaning}")
    return ", ".join(phrases)
