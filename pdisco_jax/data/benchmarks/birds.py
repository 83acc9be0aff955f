"""CUB-200-2011 and NABirds, which share a layout."""

import functools
import itertools

import numpy as np
from etils import epath

from pdisco_jax.data.benchmarks.tables import Table, flag, in_id_order, number, read_text
from pdisco_jax.data.dataset import Concepts, Dataset, Example
from pdisco_jax.data.folders.listing import child
from pdisco_jax.data.images.files import ImageFile, require_files
from pdisco_jax.runtime.errors import UserError, repeated
from pdisco_jax.runtime.files import absolute


def read(root: epath.Path) -> Dataset:
    files = Table(root / "images.txt", str)
    classes = Table(root / "image_class_labels.txt", str)
    is_train = Table(root / "train_test_split.txt", flag)
    listing = root / "bounding_boxes.txt"
    boxes = Table(listing, number, number, number, number) if listing.exists() else None
    ids = sorted(files, key=in_id_order)
    folder = child(root, "images")
    paths = {image: folder / files[image] for image in ids}
    if twice := repeated(files.values()):
        raise UserError(f"{files.path} names {twice[0]} twice, so it may be in both splits. Keep one row.")
    require_files(list(paths.values()), files.path)

    # NABirds also lists its hierarchy's inner nodes, so the classes are those that have images.
    class_ids = sorted({classes[image] for image in ids}, key=in_id_order)
    labels = {class_id: label for label, class_id in enumerate(class_ids)}
    names = Table(root / "classes.txt", str)
    keypoints = _read_keypoints(child(root, "parts") / "part_locs.txt", ids)
    masks = _find_masks(root, files)

    examples = {
        image: Example(
            name=files[image],
            label=labels[classes[image]],
            image=ImageFile.at(paths[image]),
            box=None if boxes is None else boxes[image],
            keypoints=keypoints.get(image),
            foreground=functools.partial(_read_mask, masks[image]) if masks else None,
        )
        for image in ids
    }
    return Dataset(
        "CUB or NABirds",
        tuple(names[class_id] for class_id in class_ids),
        train=[examples[image] for image in ids if is_train[image]],
        test=[examples[image] for image in ids if not is_train[image]],
        read_concepts=functools.partial(_read_concepts, root, {x: names[x] for x in class_ids}),
    )


def _read_concepts(root: epath.Path, class_names: dict[str, str]) -> Concepts:
    """A class has an attribute that at least half of its annotators saw. Row i is class id i + 1."""
    path = root / "attributes" / "class_attribute_labels_continuous.txt"
    places = absolute(root).parent, root, root / "attributes"
    listings = [place for place in places if (place / "attributes.txt").exists()]
    if not (path.exists() and listings):
        return {}
    names = Table(listings[0] / "attributes.txt", str)
    try:
        percent = np.loadtxt(read_text(path).splitlines(), ndmin=2)
        rows = np.stack([percent[int(class_id) - 1] for class_id in class_names])
        columns = zip(sorted(names, key=in_id_order), rows.T, strict=True)
        return {names[n]: frozenset(itertools.compress(class_names.values(), x >= 50)) for n, x in columns}
    except (ValueError, IndexError):
        raise UserError(
            f"{path} needs a row for each class and a number for each attribute. Restore the official file."
        ) from None


def _read_keypoints(path: epath.Path, ids: list[str]) -> dict[str, np.ndarray]:
    if not path.exists():
        return {}
    locations = Table(path, number, number, flag, ids=2)
    parts = sorted({part for _, part in locations}, key=in_id_order)
    return {image: np.array([locations[image, part] for part in parts]) for image in ids} if parts else {}


def _find_masks(root: epath.Path, files: Table) -> dict[str, epath.Path]:
    for place in (absolute(root), *absolute(root).parents[:2]):
        folder = child(place, "segmentations")
        masks = {image: (folder / name).with_suffix(".png") for image, name in files.items()}
        # A folder beside this one may belong to another data set.
        if folder.is_dir() and any(mask.exists() for mask in masks.values()):
            require_files(list(masks.values()), files.path)
            return masks
    return {}


def _read_mask(path: epath.Path) -> np.ndarray:
    """Grey levels count the annotators who agreed."""
    return np.asarray(ImageFile.at(path).decode().convert("L")) > 200
