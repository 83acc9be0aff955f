"""Masks that users give, as PNG files, COCO or LabelMe: a number for each pixel of an upright photo."""

import collections
import dataclasses
import functools
import itertools
import logging
import os
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from etils import epath
from PIL import Image, ImageOps

from pdisco_jax.data import polygons
from pdisco_jax.data.dataset import SPLITS, Dataset
from pdisco_jax.data.images import ImageFile
from pdisco_jax.data.photos import SUFFIXES, files_under
from pdisco_jax.runtime.errors import UserError, some_of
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

    def __init__(self, sources: Sequence[epath.PathLike]) -> None:
        self.origin, numbers = ", ".join(map(str, sources)), polygons.Numbers()
        self.masks = [entry for source in sources for entry in _listed(as_path(source), numbers)]
        if not self.masks:
            raise UserError(f"{self.origin} holds no masks: PNG files, a COCO file or LabelMe files.")
        self._by_stem = collections.defaultdict(list)
        for index, (name, _) in enumerate(self.masks):
            self._by_stem[_steps(name)[0]].append(index)

    def matched(self, photos: Sequence[str]) -> list[Reader | None]:
        """Each photo's mask: of those with its stem, the one whose path ends most like its own."""
        claims: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
        for photo, name in enumerate(photos):
            fits = {x: _closeness(name, self.masks[x][0]) for x in self._by_stem.get(_steps(name)[0], ())}
            for mask in [mask for mask, fit in fits.items() if fit == max(fits.values())]:
                claims[mask].append((fits[mask], photo))
        found: list[Reader | None] = [None] * len(photos)
        for mask, claimants in claims.items():
            photo, *rivals = (photo for fit, photo in claimants if fit == max(claimants)[0])
            if rivals or found[photo]:
                names = some_of([photos[x] for x in (photo, *rivals)], 3)
                raise UserError(
                    f"Cannot tell which mask in {self.origin} belongs to which of {names}. "
                    "Give each mask its photo's folders and name."
                )
            found[photo] = self.masks[mask][1]
        if not claims:
            raise UserError(f"No mask in {self.origin} is named after a photo, such as {photos[0]}.")
        return found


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
    if not drawn:  # Beside drawn annotations, PNG files are the photos.
        yield from ((str(x.with_suffix("")), functools.partial(read_mask, x, str(x))) for x in pictures)


def _steps(name: str) -> list[str]:
    """A path's stem, and then its folders from the innermost."""
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/").casefold())
    return [path.stem if path.suffix in SUFFIXES else path.name, *path.parts[-2::-1]]


def _closeness(photo: str, mask: str) -> int:
    """How many trailing folders two paths share, with the photo's own suffix deciding a tie."""
    shared = len(list(itertools.takewhile(bool, map(str.__eq__, _steps(photo), _steps(mask)))))
    return 2 * shared + (PurePosixPath(photo).suffix.lower() == PurePosixPath(mask).suffix.lower())
