"""Scores masks from any tool by our metrics."""

import functools
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from etils import epath

from pdisco_jax.data.annotations.mask_files import MaskSet
from pdisco_jax.data.annotations.mask_pictures import as_array, read_mask
from pdisco_jax.data.annotations.mask_values import Reader, as_meant, with_hard_edges
from pdisco_jax.masks.pixels import label_pixels
from pdisco_jax.metrics.photo_masks import PhotoMasks
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import as_path, is_output

log = logging.getLogger(__name__)


def score(found_masks: Any, true_masks: Any, background: int | None = None) -> dict[str, Any]:
    """The scores of `evaluate` that need only masks, in percent.

    Args:
      found_masks: for each photo, a path, a PIL image or an array of integers of the true mask's size;
        or probabilities of shape [rows, columns, K + 1] over the same region, which are enlarged.
      true_masks: for each photo, a mask in which 0 is the background. Both may instead be a folder of PNG
        or LabelMe files or a COCO file, and are then matched by name.
      background: the found masks' background value or channel. If it is not given, it is the value 0 or the
        last channel, and masks whose background plainly lies elsewhere are refused.
    """
    if isinstance(found_masks, str | os.PathLike) != isinstance(true_masks, str | os.PathLike):
        raise UserError("Give both the found and the true masks as lists, or both as folders or files.")
    if isinstance(found_masks, str | os.PathLike):
        return score_files(found_masks, [true_masks], background)
    found, true = list(found_masks), list(true_masks)
    if len(found) != len(true):
        raise UserError(f"{len(found)} masks are found and {len(true)} true. Put photos on the first axis.")
    readers = as_meant(
        [functools.partial(read_mask, x, f"photo {n}") for n, x in enumerate(true)], "the list"
    )
    are_maps = bool(found) and as_array(found[0]).ndim == 3
    arrays: list[Reader] = [functools.partial(as_array, x) for x in found]
    if background is None and not are_maps:
        arrays = with_hard_edges([functools.partial(read_mask, x, f"photo {n}") for n, x in enumerate(found)])
    pairs = ((f"photo {n}", read(), readers[n]()) for n, read in enumerate(arrays))
    return _scores(pairs, background, are_maps)


def score_files(found: epath.PathLike, truths: Sequence[Any], background: int | None) -> dict[str, Any]:
    """The scores of the found masks that have a true one."""
    predicted = as_path(found) / "masks"
    listed = MaskSet([predicted if is_output(predicted) else found]).as_found()
    matches = MaskSet(truths).matched([name for name, _ in listed])
    if unmatched := [name for (name, _), true in zip(listed, matches, strict=True) if not true]:
        log.warning("%d found masks have no true one: %s.", len(unmatched), some_of(unmatched, 3))
    pairs = ((name, read(), true()) for (name, read), true in zip(listed, matches, strict=True) if true)
    return _scores(pairs, background)


def _scores(pairs: Iterable[Any], background: int | None, are_maps: bool = False) -> dict[str, Any]:
    masks = PhotoMasks((name, _numbered(x, true.shape, background, name), true) for name, x, true in pairs)
    if background is None:
        _check_background(masks.counts(), are_maps)
    return masks.compute() | {"images": len(masks)}


def _numbered(found: np.ndarray, shape: tuple[int, ...], background: int | None, name: str) -> np.ndarray:
    """A mask in which 0 is the background."""
    if found.ndim != 3:
        if background:  # trades places with 0
            found = np.where(found == background, 0, np.where(found == 0, background % 256, found))
        return read_mask(found, name)
    summing = [axis for axis in (2, 0) if np.allclose(found.sum(axis, float), 1, atol=0.02)]
    if summing == [0]:
        raise UserError(f"The maps of {name}, {found.shape}, have their channels first. Move that axis last.")
    if not summing or found.min() < 0 or found.shape[2] > 256:
        raise UserError(
            f"The found mask of {name} has the shape {found.shape}. Give integers of [height, width], or "
            "probabilities that sum to 1 over the last axis, of up to 256 channels."
        )
    if abs(found.shape[0] * shape[1] / shape[0] - found.shape[1]) > max(1, shape[1] / shape[0]):
        raise UserError(f"The maps of {name}, {found.shape}, lack its true mask's proportions, {shape}.")
    if not -found.shape[2] <= (channel := -1 if background is None else background) < found.shape[2]:
        raise UserError(f"background is {background}, and the maps have {found.shape[2]} channels.")
    return label_pixels(np.roll(found.astype(np.float32), -1 - channel, axis=-1), (shape[1], shape[0]))


def _check_background(counts: np.ndarray, are_maps: bool) -> None:
    """Refuses masks in which another value covers the true background, and theirs does not mark it."""
    likeliest, outside, inside = int(counts[0].argmax()), counts[0], counts[1:].sum(axis=0)
    marks_background = outside[0] * inside.sum() > inside[0] * outside.sum()
    if likeliest and inside.any() and 2 * outside[likeliest] > outside.sum() and not marks_background:
        other, usual = (likeliest - 1, -1) if are_maps else (likeliest, 0)
        raise UserError(
            f"The true background is mostly the found {'channel' if are_maps else 'value'} {other}. If that "
            f"is the found background, give background={other}; to score as is, {usual}. "
            "In true masks the background must be 0."
        )
