"""Oxford Flowers-102. Its files have no class names, so a class is named by its label, from 1."""

import functools

import numpy as np
from etils import epath

from pdisco_jax.data.benchmarks.tables import variables_of
from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.data.folders.listing import find
from pdisco_jax.data.images.files import ImageFile, require_files
from pdisco_jax.runtime.errors import UserError


def read(root: epath.Path) -> Dataset:
    listing = find(root, "setid.mat")
    splits = [np.sort(numbers).tolist() for numbers in _read_vectors(listing, "trnid", "valid", "tstid")]
    (labels,) = _read_vectors(find(root, "imagelabels.mat"), "labels")
    label_of = dict(enumerate(labels.tolist(), start=1))
    numbers = [number for split in splits for number in split]
    if len(label_of.keys() & numbers) != len(numbers):
        raise UserError(f"{listing} names an image twice, or one with no label. Restore the official files.")

    image_folder, mask_folder = find(root, "jpg"), find(root, "segmim")
    images = {number: image_folder / f"image_{number:05}.jpg" for number in numbers}
    masks = {number: mask_folder / f"segmim_{number:05}.jpg" for number in numbers}
    has_masks = mask_folder.is_dir()
    require_files([*images.values(), *(masks.values() if has_masks else ())], listing)
    classes = sorted({label_of[number] for number in numbers})

    def example(number: int) -> Example:
        path, label = images[number], classes.index(label_of[number])
        mask = functools.partial(_read_mask, masks[number]) if has_masks else None
        return Example(path.name, label, ImageFile.at(path), foreground=mask)

    train, validation, test = (list(map(example, split)) for split in splits)
    return Dataset("Flowers-102", tuple(map(str, classes)), train, validation, test)


def _read_vectors(path: epath.Path, *names: str) -> list[np.ndarray]:
    with variables_of(path) as variables:
        return [variables[name].ravel().astype(int) for name in names]


def _read_mask(path: epath.Path) -> np.ndarray:
    """A mask file is the photo on pure blue."""
    import scipy.ndimage

    red, green, blue = np.moveaxis(np.asarray(ImageFile.at(path).decode(), np.float32), -1, 0)
    is_flower = blue / (red + green + 1e-6) <= 100
    # The 5 x 5 median of a binary image is its majority, which a mean finds many times faster.
    return scipy.ndimage.uniform_filter(is_flower.astype(np.float32), 5, mode="nearest") > 0.5
