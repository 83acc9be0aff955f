"""Masks that users give, as PNG files, COCO or LabelMe: a number for each pixel of an upright photo."""

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath
from PIL import Image, ImageOps

from pdisco_jax.data.annotations import coloured_masks, polygons
from pdisco_jax.data.dataset import SPLITS, Dataset, Example
from pdisco_jax.data.folders.listing import files_under
from pdisco_jax.data.folders.names import match_names
from pdisco_jax.data.images.files import THREADS, ImageFile
from pdisco_jax.data.images.scans import refuse_faults
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path, read_json

log = logging.getLogger(__name__)

Reader = Callable[[], np.ndarray]


def as_array(source: Any) -> np.ndarray:
    """The stored numbers of a file, a PIL image or an array."""
    if isinstance(source, str | os.PathLike):
        with ImageFile.at(as_path(source)).open() as image:
            return as_array(ImageOps.exif_transpose(image))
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


class MaskSet:
    """The masks in some folders and files, each under the name of its photo."""

    def __init__(self, sources: Sequence[epath.PathLike], names: Sequence[str] = ()) -> None:
        """Categories are numbered from 1, with any `names` first. `numbers` then has them all."""
        self.origin = ", ".join(map(str, sources))
        self.numbers = numbers = polygons.Numbers({name: n for n, name in enumerate(names, start=1)})
        self.masks = [entry for source in sources for entry in _listed(as_path(source), numbers)]
        if not self.masks:
            raise UserError(f"{self.origin} holds no masks: PNG files, a COCO file or LabelMe files.")

    def matched(self, photos: Sequence[str]) -> list[Reader | None]:
        """Each photo's mask."""
        places = match_names(photos, [name for name, _ in self.masks], f"mask in {self.origin}")
        if all(place is None for place in places):
            raise UserError(f"No mask in {self.origin} is named after a photo, such as {photos[0]}.")
        return [None if place is None else self.masks[place][1] for place in places]


def require_fitting_masks(examples: Sequence[Example]) -> None:
    """Names every mask that is damaged or not of its photo's size, so that none waits for the scoring."""

    def fault_of(example: Example) -> str | None:
        try:
            for read in filter(None, (example.foreground, example.part_labels)):
                read()
            if example.mask and (size := example.mask().shape[::-1]) != example.image.size():
                return f"{example.name} is {example.image.size()} pixels, and its mask is {size}."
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


def _listed(source: epath.Path, numbers: polygons.Numbers) -> Iterator[tuple[str, Reader]]:
    if not source.exists():
        raise UserError(f"There is no file or folder of masks {source}.")
    files = list(files_under(source)) if source.is_dir() else [source]
    pictures = [file for file in files if file.suffix.lower() == ".png"]
    drawn = [(file, read_json(file)) for file in files if file.suffix.lower() == ".json"]
    drawn = [(file, x) for file, x in drawn if isinstance(x, dict) and ("shapes" in x or "annotations" in x)]
    for file, content in drawn:
        if "shapes" in content:  # It is named after its photo; its `imagePath` is of another machine.
            yield str(file.with_suffix("")), polygons.from_labelme(content, file, numbers)
        else:
            yield from polygons.from_coco(content, file, numbers)
    if drawn:  # Beside drawn annotations, PNG files are the photos.
        return
    palette = None
    if label_maps := [file for file in files if file.name == coloured_masks.LABEL_MAP]:
        palette = coloured_masks.read_label_map(label_maps[0], numbers)
        pictures = [file for file in pictures if "SegmentationObject" not in file.parts]  # CVAT's instances
    yield from ((str(x.with_suffix("")), functools.partial(_read_png, x, palette)) for x in pictures)


def _read_png(path: epath.Path, palette: coloured_masks.Palette | None) -> np.ndarray:
    with ImageFile.at(path).open() as image:
        upright = ImageOps.exif_transpose(image)
        mask = coloured_masks.by_colour(upright, palette or coloured_masks.our_palette())
    return read_mask(upright, str(path)) if mask is None else mask
