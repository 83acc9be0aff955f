"""A data set from what a Python program holds: paths, PIL images or arrays."""

import dataclasses
import functools
import io
import os
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import ImageOps

from pdisco_jax.data.annotations.mask_pictures import read_mask
from pdisco_jax.data.annotations.mask_values import as_meant
from pdisco_jax.data.annotations.true_masks import with_masks
from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.data.folders.reader import Reading
from pdisco_jax.data.images.photos import Photo, Source, as_image, as_shown, settled
from pdisco_jax.data.images.scientific import is_deep
from pdisco_jax.data.sources import open_dataset
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path

Data = Dataset | str | os.PathLike | Iterable[Source]  # from `dataset`, or what it takes as `images`


def dataset(
    images: Iterable[Source] | str | os.PathLike,
    labels: Any = None,
    masks: Any = None,
    **reading: Any,
) -> Dataset:
    """Data for `train` and `evaluate`.

    Args:
      images: paths, PIL images or uint8 arrays of shape [height, width, 3]; or a folder in any known layout.
      labels: each image's class, as a name or a whole number. With none, a model learns parts alone.
        For a folder: the path of a table of file names and classes.
      masks: each image's true mask, as a path, a PIL image or an array of integers, in which 0 is the
        background; or a folder of PNG or LabelMe files, or a COCO file. They are scored, never learnt from.
      **reading: `near_copies`, and for a folder `layout`, `label_column` and `photo_column`, as in the
        `data.` settings.
    """
    sources: Any = [masks] if isinstance(masks, str | os.PathLike) else masks
    if isinstance(images, str | os.PathLike):
        tables = [labels] if isinstance(labels, str | os.PathLike) else list(() if labels is None else labels)
        if not all(isinstance(x, str | os.PathLike) and as_path(x).suffix for x in tables):
            raise UserError(
                "A folder's labels come from its folders or a table. For a list, list the photos."
            )
        if sources is not None and not all(isinstance(x, str | os.PathLike) for x in sources):
            raise UserError("A folder's masks must be files, so that they can be matched by name.")
        return with_masks(open_dataset(os.fspath(images), Reading(tables, **reading)), sources)
    if getattr(images, "shape", ())[2:] == (3,):
        raise UserError("This array is one image. Give a list, or an array of [images, height, width, 3].")
    if not (photos := [_photo(index, image) for index, image in enumerate(images)]):
        raise UserError("There are no images.")
    examples, names = [Example(photo.origin, None, photo) for photo in photos], tuple[str, ...]()
    if labels is not None:
        names, numbers = _classes(_one_each(labels, "labels", len(photos)))
        examples = [dataclasses.replace(x, label=n) for x, n in zip(examples, numbers, strict=True)]
    if isinstance(masks, str | os.PathLike):
        return with_masks(Dataset("in-memory", names, examples, is_split=False, **reading), sources)
    if masks is not None:
        pairs = zip(examples, _one_each(masks, "masks", len(photos)), strict=True)
        readers = as_meant([functools.partial(read_mask, mask, x.name) for x, mask in pairs], "the list")
        examples = [dataclasses.replace(x, mask=read) for x, read in zip(examples, readers, strict=True)]
    return Dataset("in-memory", names, examples, is_split=False, **reading)


def as_dataset(data: Data) -> Dataset:
    return data if isinstance(data, Dataset) else dataset(data)


def _photo(index: int, source: Source) -> Photo:
    if isinstance(source, str | os.PathLike):
        if not (path := as_path(source)).is_file():
            raise UserError(f"There is no photo {path}.")
        return Photo.at(path)
    as_image(source)  # refuses a wrong array now, and not in the middle of a run
    return Photo(f"image {index}", functools.partial(_encoded, settled(source)))


def _encoded(source: Source) -> bytes:
    image, file = as_image(source), io.BytesIO()
    if is_deep(image):  # A deep image waits for the scale of the whole set.
        ImageOps.exif_transpose(image).save(file, "TIFF")
    else:
        as_shown(image, "An image").save(file, "PPM")
    return file.getvalue()


def _one_each(values: Iterable, kind: str, count: int) -> list:
    listed = [values] if isinstance(values, str | os.PathLike) else list(values)
    if len(listed) != count:
        raise UserError(f"There are {count} images and {len(listed)} {kind}. Give one for each image.")
    return listed


def _classes(labels: list) -> tuple[tuple[str, ...], list[int]]:
    """The classes' names in order, and each label's place among them."""
    values = [x if isinstance(x, str) else np.asarray(x).tolist() for x in labels]
    if wrong := [x for x in values if not isinstance(x, str if isinstance(values[0], str) else int)]:
        raise UserError(f"A label is {wrong[0]!r:.40}. Give each image a name, or each a whole number.")
    values = [unicodedata.normalize("NFC", x) if isinstance(x, str) else x for x in values]
    classes, numbers = np.unique(values, return_inverse=True)
    return tuple(map(str, classes)), numbers.tolist()
