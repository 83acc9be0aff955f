"""PartImageNet's OOD and Seg variants: ImageNet's classes, with parts drawn as COCO polygons."""

import collections
import functools
import itertools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from pdisco_jax.data.annotations.polygons import coco_region
from pdisco_jax.data.benchmarks import downloads
from pdisco_jax.data.benchmarks.tables import Table, flag
from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.data.folders.listing import child
from pdisco_jax.data.images.files import MAX_PIXELS, ImageFile, require_files
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import as_path, read_json

# WordNet ids by their ImageNet description, which is how the authors' checkpoints number the classes.
_CLASS_ORDER = pathlib.Path(__file__).with_name("imagenet_class_order.txt")

Json = dict[str, Any]


class _Photo(NamedTuple):
    path: epath.Path
    wordnet_id: str
    num_categories: int
    part_labels: Callable[[], np.ndarray] | None  # None without annotations


def read_ood(root: epath.Path) -> Dataset:
    """The variant's own splits have different classes, so the authors divide its `train`."""
    folder = child(root, "train")
    photos = _read_coco(root / "train.json", lambda name: folder / _wordnet_id(name) / name)
    listing = root / downloads.OOD_SPLIT.file_name
    if not listing.exists():
        listing = as_path(downloads.fetch("partimagenet_ood")) / listing.name
    is_test = {name: side for side, _, _, name in Table(listing, flag, str, str, str).values()}
    if unlisted := {photo.path.name for photo in photos} - is_test.keys():
        raise UserError(f"{listing} does not place {some_of(unlisted, 3)}. Restore the official files.")
    train, test = ([photo for photo in photos if is_test[photo.path.name] == side] for side in (False, True))
    return _dataset("PartImageNet OOD", train, [], test)


def read_seg(root: epath.Path) -> Dataset:
    def split(name: str) -> list[_Photo]:
        listing = child(child(root, "annotations"), name) / f"{name}.json"
        return _read_coco(listing, child(child(root, "images"), name).joinpath) if listing.exists() else []

    splits = {name: split(name) for name in ("train", "val", "test")}
    names = {name: {photo.path.name for photo in photos} for name, photos in splits.items()}
    for one, other in itertools.combinations(splits, 2):
        if shared := names[one] & names[other]:
            raise UserError(f"{root} lists {some_of(shared, 3)} in both {one} and {other}. Keep one split.")
    return _dataset("PartImageNet Seg", *splits.values())


def _dataset(layout: str, *splits: Sequence[_Photo]) -> Dataset:
    photos = [photo for split in splits for photo in split]
    present = {photo.wordnet_id for photo in photos}
    classes = [name for name in _CLASS_ORDER.read_text().split() if name in present]
    if unknown := present - set(classes):
        raise UserError(f"{layout} file names start with an ImageNet class, unlike {some_of(unknown, 3)}.")

    def example(photo: _Photo) -> Example:
        label = classes.index(photo.wordnet_id)
        return Example(photo.path.name, label, ImageFile.at(photo.path), part_labels=photo.part_labels)

    train, validation, test = ([example(photo) for photo in split if photo.part_labels] for split in splits)
    categories = max((photo.num_categories for photo in photos), default=0)
    return Dataset(layout, tuple(classes), train, validation, test, num_part_labels=categories + 1)


def _read_coco(listing: epath.Path, locate: Callable[[str], epath.Path]) -> list[_Photo]:
    coco = read_json(listing)
    annotations: dict[Any, list[Json]] = collections.defaultdict(list)

    def photo(image: Json) -> _Photo:
        name, drawn = image["file_name"].rpartition("/")[2], annotations[image["id"]]
        if not 0 < image["height"] * image["width"] <= MAX_PIXELS:
            raise UserError(f"{listing} gives {name} no pixels, or over {MAX_PIXELS:,}. Check its size.")
        draw = functools.partial(_draw_labels, drawn, int(image["height"]), int(image["width"]), categories)
        return _Photo(locate(name), _wordnet_id(name), categories, draw if drawn else None)

    try:
        categories = 1 + max(int(category["id"]) for category in coco["categories"])
        for annotation in coco["annotations"]:
            annotations[annotation["image_id"]].append(annotation)
        photos = sorted(map(photo, coco["images"]), key=lambda photo: photo.path.name)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{listing} is not a COCO file ({error!r}). Restore the official file.") from error
    require_files([photo.path for photo in photos if photo.part_labels], listing)
    return photos


def _wordnet_id(file_name: str) -> str:
    return file_name.partition("_")[0]


def _draw_labels(annotations: Sequence[Json], height: int, width: int, background: int) -> np.ndarray:
    """A pixel's label is the category with most annotations over it, and the lowest on ties."""
    votes: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros((height, width), np.int16))
    for annotation in annotations:
        if annotation["area"] and not annotation.get("iscrowd"):
            votes[int(annotation["category_id"])] += _draw_mask(annotation, height, width)
    labels, most = np.full((height, width), background, np.int16), np.zeros((height, width), np.int16)
    for category in sorted(votes):
        labels[votes[category] > most] = category
        most = np.maximum(most, votes[category])
    return labels


def _draw_mask(annotation: Json, height: int, width: int) -> np.ndarray:
    x, y, box_width, box_height = annotation["bbox"]
    box = [x, y, x, y + box_height, x + box_width, y + box_height, x + box_width, y]
    # As in the authors' code, the box stands in for a polygon of two points.
    polygons = [polygon if len(polygon) > 4 else box for polygon in annotation["segmentation"]]
    return coco_region(polygons or [box], height, width)
