"""Opens a data set from a folder in any known layout, or by name."""

import dataclasses
import logging
from collections.abc import Callable

from etils import epath
from ml_collections import ConfigDict

from pdisco_jax.data.annotations.true_masks import with_masks
from pdisco_jax.data.benchmarks import birds, cars, creatures, dogs, downloads, flowers, part_imagenet, tfds
from pdisco_jax.data.dataset import Dataset, Fingerprints
from pdisco_jax.data.folders import reader as folders
from pdisco_jax.data.folders.listing import child, find, wrappers_in
from pdisco_jax.data.folders.reader import Reading
from pdisco_jax.data.folders.split_names import mention_in
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Layout:
    name: str
    markers: tuple[str, ...]  # patterns that only this layout's top folder matches, all of them
    read: Callable[[epath.Path], Dataset]
    lists: tuple[str, ...] = ()  # files that come apart from the images, so they may lie anywhere near

    def fits(self, folder: epath.Path) -> bool:
        def matches(name: str, _: str, pattern: str) -> bool:
            patterns = (pattern, f"*/{pattern}") if "/" in pattern else (pattern,)  # a split may be doubled
            return (
                any(any(child(folder, name).glob(x)) for x in patterns)
                if pattern
                else (folder / name).exists()
            )

        return all(matches(*marker.partition("/")) for marker in self.markers)


LAYOUTS = (
    Layout("CUB or NABirds", ("images.txt", "images"), birds.read),
    Layout("Flowers-102", ("jpg/image_?????.jpg",), flowers.read, ("setid.mat", "imagelabels.mat")),
    Layout("PartImageNet OOD", ("train.json", "train/n????????"), part_imagenet.read_ood),
    Layout("PartImageNet Seg", ("annotations/*/*.json", "images/*/n????????_*"), part_imagenet.read_seg),
    Layout("Stanford Cars", ("cars_train/?????.jpg",), cars.read, ("cars_meta.mat", "cars_train_annos.mat")),
    Layout("Stanford Dogs", ("Images/n????????-*",), dogs.read, ("train_list.mat", "test_list.mat")),
    Layout("TFDS", ("dataset_info.json", "features.json"), tfds.read),
)
NEED_NO_FOLDER = ("creatures", "cub", "flowers")


def open_dataset(source: str, reading: Reading | None = None) -> Dataset:
    """Reads a folder. Where there is none, draws or downloads the data set of that name."""
    reading = reading or Reading()
    if (reading.label_column or reading.photo_column) and not reading.labels:
        flag = "--label-column" if reading.label_column else "--photo-column"
        raise UserError(f"{flag} names a column of the table that --labels gives. Give both.")
    dataset = _open_by_name(source, reading) if is_named(source) else _read_folder(as_path(source), reading)
    return dataclasses.replace(dataset, near_copies=reading.near_copies)


def is_named(source: str) -> bool:
    return source in NEED_NO_FOLDER and not as_path(source).exists()


def open_configured(
    data: ConfigDict, given: Dataset | None = None, trained_on: Fingerprints = frozenset()
) -> Dataset:
    """The given data set, or else the config's, with its splits as the config wants them.

    `trained_on` is the training set of a run that is resumed, which then keeps its split.
    """
    reading = Reading(
        data.labels.splitlines(), data.label_column, data.layout, data.near_copies, data.photo_column
    )
    if not (given or data.dir or data.name in NEED_NO_FOLDER):
        raise UserError("This config's images cannot be downloaded. Give their folder with --data DIR.")
    dataset = given or (open_dataset(data.dir, reading) if data.dir else _open_by_name(data.name, reading))
    dataset = dataclasses.replace(dataset, near_copies=dataset.near_copies and data.near_copies)
    if not given or not any(example.mask for example in (*given.train, *given.test)):
        dataset = with_masks(dataset, data.masks.splitlines())
    if data.train_on_validation:
        dataset = dataset.with_validation_in_training()
    if not data.validation_fraction or dataset.validation:
        return dataset
    return dataset.as_split_for(trained_on) if trained_on else dataset.with_held_out(data.validation_fraction)


def _open_by_name(name: str, reading: Reading) -> Dataset:
    if reading.labels or reading.layout:
        raise UserError(f"--labels and --layout describe a folder, and {name} has its own. Give --data DIR.")
    if name == "creatures":
        return creatures.draw_dataset()
    return _read_folder(as_path(downloads.fetch(name)), reading)


def _read_folder(folder: epath.Path, reading: Reading) -> Dataset:
    if folder.is_file():
        cure = "Unpack an archive first, and give a table of classes as --labels"
        raise UserError(f"{folder} is a file, and --data takes the photos' folder. {cure}.")
    if not folder.is_dir():
        raise UserError(f"There is no data folder {folder}. Give the folder that the data set unpacks to.")
    found = {} if reading.labels or reading.layout else _recognise(folder)
    if len(found) > 1:
        raise UserError(f"{folder} holds several data sets. Give one of {', '.join(map(str, found))}.")
    for root, layout in found.items():
        if not layout.lists or any(find(folder, name).exists() for name in layout.lists):
            return layout.read(folder if layout.lists else root)
        log.warning("%s lacks %s's %s, so it is read as plain folders.", folder, layout.name, layout.lists[0])
        images = layout.markers[0].partition("/")[0]
        if not mention_in(images):  # else its fellow splits are beside it
            folder = child(root, images)
    if dataset := folders.read(folder, reading):
        return dataset
    known = "; ".join(f"{layout.name} has {layout.markers[0]}" for layout in LAYOUTS)
    raise UserError(f"{folder} holds no photos, and no data set in a known layout ({known}).")


def _recognise(folder: epath.Path) -> dict[epath.Path, Layout]:
    """The outermost folders in which a known layout starts."""
    found: dict[epath.Path, Layout] = {}
    for root in wrappers_in(folder):
        fitting = (layout for layout in LAYOUTS if layout.fits(root))
        if not any(map(root.is_relative_to, found)) and (layout := next(fitting, None)):
            found[root] = layout
        if folder in found:
            break
    return found
