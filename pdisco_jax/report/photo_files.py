"""The work on a predicted photo's own pixels. It needs no model, so any process can do it."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pdisco_jax.data.annotations.polygons import Json, run_lengths
from pdisco_jax.masks.measures import Measures, measure
from pdisco_jax.pipeline.results import PhotoResult
from pdisco_jax.report import overlays
from pdisco_jax.runtime.errors import UserError

log = logging.getLogger(__name__)


class PhotoFiles(NamedTuple):
    measures: Measures
    pictures: dict[str, bytes]  # the content of its "overlay" and of its "mask"
    shapes: dict[int, Json]  # each part's, for COCO


def draw_and_measure(
    result: PhotoResult, part_names: Sequence[str], with_pictures: bool
) -> PhotoFiles | None:
    """Draws a photo's mask at full size, and measures it. It is None if the file can no longer be read."""
    try:
        photo = result.example.image.decode()
    except UserError as error:
        log.error("%s", error)
        return None
    mask = result.mask(photo)
    measures = measure(mask, photo, len(part_names))
    if not with_pictures:
        return PhotoFiles(measures, {}, {})
    overlay = overlays.keyed_overlay(photo, mask, part_names)
    del photo  # A large one is most of the memory that this takes.
    pictures = {"overlay": overlays.encoded(overlay, "JPEG"), "mask": overlays.encoded(mask, "PNG")}
    return PhotoFiles(measures, pictures, run_lengths(np.asarray(mask)))
