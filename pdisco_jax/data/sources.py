"""Opens a data set from a folder in any known layout, or by name."""

import dataclasses
from collections.abc import Callable

from etils import epath
from ml_collections import ConfigDict

from pdisco_jax.data import birds, cars, creatures, dogs, downloads, flowers, folders, part_imagenet, tfds
from pdisco_jax.data.dataset import Dataset
from pdisco_jax.data.true_masks import with_masks
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path


@dataclasses.dataclass(frozen=True)
class Layout:
    name: str
    markers: tuple[str, ...]  # patterns that only this layout's top folder matches, all of them
    read: Callable[[epath.Path], Dataset]


LAYOUTS = (
    Layout("CUB or NABirds", ("images.txt", "images"), birds.read),
    Layout("Flowers-102", ("jpg/image_?????.jpg",), flowers.read),
    Layout("PartImageNet OOD", ("train.json", "train/n????????"), part_imagenet.read_ood),
    Layout("PartImageNet Seg", ("annotations/*/*.json", "images"), part_imagenet.read_seg),
    Layout("Stanford Cars", ("cars_train/?????.jpg",), cars.read),
    Layout("Stanford Dogs", ("Images/n????????-*",), dogs.read),
    Layout("TFDS", ("dataset_info.json", "features.json"), tfds.read),
)
NEED_NO_FOLDER = ("creatures", "cub", "flowers")


def open_dataset(source: str) -> Dataset:
    """Reads a folder. Where there is none, draws or downloads the data set of that name."""
    return _open_by_name(source) if is_named(source) else _read_folder(as_path(source))


def is_named(source: str) -> bool:
    return source in NEED_NO_FOLDER and not as_path(source).exists()


def open_configured(data: ConfigDict, given: Dataset | None = None) -> Dataset:
    """The given data set, or else the config's, with its splits as the config wants them."""
    dataset = given or (open_dataset(data.dir) if data.dir else _open_by_name(data.name))
    if not given or not any(example.mask for example in (*given.train, *given.test)):
        dataset = with_masks(dataset, data.masks.splitlines())
    if data.train_on_validation:
        dataset = dataset.with_validation_in_training()
    needs_split = data.validation_fraction and not dataset.validation
    return dataset.with_held_out(data.validation_fraction) if needs_split else dataset


def _open_by_name(name: str) -> Dataset:
    if name not in NEED_NO_FOLDER:
        raise UserError("This config's images cannot be downloaded. Give their folder with --data DIR.")
    return creatures.draw_dataset() if name == "creatures" else _read_folder(as_path(downloads.fetch(name)))


def _read_folder(folder: epath.Path) -> Dataset:
    if not folder.is_dir():
        raise UserError(f"There is no data folder {folder}. Give the folder that the data set unpacks to.")
    found = _recognise(folder) or [match for child in sorted(folder.iterdir()) for match in _recognise(child)]
    if not found and (dataset := folders.read(folder)):
        return dataset
    if not found:
        known = "; ".join(f"{layout.name} has {layout.markers[0]}" for layout in LAYOUTS)
        raise UserError(f"{folder} holds no photos, and no data set in a known layout ({known}).")
    if len(found) > 1:
        choices = ", ".join(str(root) for root, _ in found)
        raise UserError(f"{folder} holds several data sets. Give one of {choices}.")
    root, layout = found[0]
    return layout.read(root)


def _recognise(folder: epath.Path) -> list[tuple[epath.Path, Layout]]:
    return [(folder, layout) for layout in LAYOUTS if all(any(folder.glob(x)) for x in layout.markers)][:1]
