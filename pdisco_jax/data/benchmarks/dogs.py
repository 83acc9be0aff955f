"""Stanford Dogs. A class is named by its folder, such as n02085620-Chihuahua."""

import logging
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

from etils import epath

from pdisco_jax.data.benchmarks.tables import number, variables_of
from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.data.folders.listing import find
from pdisco_jax.data.images.files import ImageFile, require_files
from pdisco_jax.runtime.errors import UserError, repeated
from pdisco_jax.runtime.files import read_annotations

log = logging.getLogger(__name__)

_MAX_XML_BYTES = 10**6


def read(root: epath.Path) -> Dataset:
    lists = find(root, "train_list.mat"), find(root, "test_list.mat")
    train, test = map(_read_list, lists)
    if twice := repeated(name for name, _ in train + test):
        raise UserError(
            f"{lists[0]} and {lists[1].name} name {twice[0]} twice, so it may be in both splits. Keep one."
        )
    classes = sorted({(class_id, name.partition("/")[0]) for name, class_id in train + test})
    labels = {class_id: label for label, (class_id, _) in enumerate(classes)}
    if not len(classes) == len(labels) == len({folder for _, folder in classes}):
        raise UserError(
            f"The labels in {lists[0]} and {lists[1].name} do not match the folders. Restore both."
        )
    image_folder, box_folder = find(root, "Images"), find(root, "Annotation")
    has_boxes = box_folder.is_dir()

    def examples(split: list[tuple[str, int]], listed_in: epath.Path) -> list[Example]:
        images = {name: image_folder / name for name, _ in split}
        boxes = {name: box_folder / name.rpartition(".")[0] for name in images if has_boxes}
        require_files([*images.values(), *boxes.values()], listed_in)
        return [
            Example(name, labels[n], ImageFile.at(images[name]), _Box(boxes[name]) if has_boxes else None)
            for name, n in split
        ]

    class_names = tuple(folder for _, folder in classes)
    dataset = Dataset("Stanford Dogs", class_names, examples(train, lists[0]), test=examples(test, lists[1]))
    if not has_boxes:
        log.warning("There is no %s, so the images have no boxes and are used whole.", box_folder)
    return dataset


def _read_list(path: epath.Path) -> list[tuple[str, int]]:
    with variables_of(path) as variables:
        names = [str(name.item()) for name in variables["file_list"].ravel()]
        return sorted(zip(names, variables["labels"].ravel().astype(int).tolist(), strict=True))


class _Box(Sequence[float]):
    """Each image has an XML file of its own, so its box is read on first use."""

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._numbers: tuple[float, ...] = ()

    def __len__(self) -> int:
        return 4

    def __getitem__(self, index: Any) -> Any:
        self._numbers = self._numbers or _read_box(self._path)
        return self._numbers[index]


def _read_box(path: epath.Path) -> tuple[float, ...]:
    """The box round all of an image's dogs."""
    try:
        boxes = ElementTree.fromstring(read_annotations(path, _MAX_XML_BYTES)).findall(".//bndbox")
        left, top = (min(number(box.findtext(edge, "")) for box in boxes) for edge in ("xmin", "ymin"))
        right, bottom = (max(number(box.findtext(edge, "")) for box in boxes) for edge in ("xmax", "ymax"))
    except (ElementTree.ParseError, ValueError):
        raise UserError(f"Cannot read a box from {path}. Restore the official file.") from None
    # These are ImageNet's boxes: the first and last pixels inside, from 0.
    return left, top, right - left + 1, bottom - top + 1
