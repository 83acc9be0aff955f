"""Gives a data set's photos their true masks, and checks that those fit."""

import dataclasses
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from etils import epath

from pdisco_jax.data.annotations.mask_files import MaskSet
from pdisco_jax.data.dataset import SPLITS, Dataset, Example
from pdisco_jax.data.images.files import THREADS
from pdisco_jax.data.images.scans import refuse_faults
from pdisco_jax.runtime.errors import UserError

log = logging.getLogger(__name__)

_TURNED = (
    " It was probably drawn on the photo as stored, before its EXIF rotation. Save the photo upright, and "
    "draw the mask again."
)


def require_fitting_masks(examples: Sequence[Example]) -> None:
    """Names every mask that is damaged or not of its photo's size, so that none waits for the scoring."""

    def fault_of(example: Example) -> str | None:
        try:
            for read in filter(None, (example.foreground, example.part_labels)):
                read()
            if example.mask and (size := example.mask().shape[::-1]) != example.image.size():
                fault = f"{example.name} is {example.image.size()} pixels, and its mask is {size}."
                return fault + (_TURNED if size == example.image.size()[::-1] else "")
        except UserError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(THREADS) as pool:
        faults = zip(examples, pool.map(fault_of, examples), strict=True)
        refuse_faults({example.name: fault for example, fault in faults if fault}, "masks")


def with_masks(dataset: Dataset, sources: Sequence[epath.PathLike]) -> Dataset:
    """The data with its photos' true masks. They are scored, and never learnt from."""
    if not sources:
        return dataset
    examples = [example for split in SPLITS for example in getattr(dataset, split)]
    found = MaskSet(sources).matched([example.name for example in examples])
    log.info("%d of the %d photos have a true mask.", sum(map(bool, found)), len(found))
    masks = iter(found)
    splits: Any = {x: [dataclasses.replace(y, mask=next(masks)) for y in getattr(dataset, x)] for x in SPLITS}
    return dataclasses.replace(dataset, **splits)
