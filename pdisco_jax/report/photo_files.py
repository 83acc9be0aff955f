"""The work on a predicted photo's own pixels. It needs no model, so any process can do it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pdisco_jax.data.annotations.polygons import run_lengths
from pdisco_jax.masks.measures import Measures, measured
from pdisco_jax.masks.regions import Crop
from pdisco_jax.masks.windows import Windows
from pdisco_jax.report import overlays


class PhotoFiles(NamedTuple):
    measures: Measures
    pictures: dict[str, bytes]  # by kind
    shapes: dict[int, Any]  # each part's, for COCO


def photo_files(
    part_names: Sequence[str], pictures: bool, photo: tuple[Windows | Crop, np.ndarray] | None
) -> PhotoFiles | None:
    """`photo` is the windows and their maps, or None for a file that could not be read."""
    if photo is None:
        return None
    mask, measures = measured(*photo)
    if not pictures:
        return PhotoFiles(measures, {}, {})
    overlay = overlays.keyed_overlay(photo[0].image, mask, part_names)
    encoded = {"overlay": overlays.encoded(overlay, "JPEG"), "mask": overlays.encoded(mask, "PNG")}
    return PhotoFiles(measures, encoded, run_lengths(np.asarray(mask)))
