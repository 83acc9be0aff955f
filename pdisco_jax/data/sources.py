"""Opens a data set from a folder in any known layout, or by name."""

import dataclasses
from collections.abc import Callable

from etils import epath

from pdisco_jax.data import birds, creatures, downloads
from pdisco_jax.data.dataset import Dataset
from pdisco_jax.errors import UserError
from pdisco_jax.files import as_path


@dataclasses.dataclass(frozen=True)
class Layout:
    name: str
    marker: str  # a pattern that only this layout's top folder matches
    read: Callable[[epath.Path], Dataset]


LAYOUTS = (Layout("CUB or NABirds", "images.txt", birds.read),)


def open_dataset(folder: str, name: str = "") -> Dataset:
    """Reads `folder`. Without one, draws or downloads the data set called `name`."""
    if folder:
        return _read_folder(as_path(folder))
    if name == "creatures":
        return creatures.draw_dataset()
    if name == "cub":
        return _read_folder(as_path(downloads.fetch(name)))
    raise UserError(f"The {name or 'config'} data cannot be downloaded. Give its folder with --data DIR.")


def _read_folder(folder: epath.Path) -> Dataset:
    if not folder.is_dir():
        raise UserError(f"There is no data folder {folder}. Give the folder that the data set unpacks to.")
    found = _recognise(folder) or [match for child in sorted(folder.iterdir()) for match in _recognise(child)]
    if not found:
        known = "; ".join(f"{layout.name} has {layout.marker}" for layout in LAYOUTS)
        raise UserError(f"{folder} holds no data set in a known layout ({known}).")
    if len(found) > 1:
        choices = ", ".join(str(root) for root, _ in found)
        raise UserError(f"{folder} holds several data sets. Give one of {choices}.")
    root, layout = found[0]
    return layout.read(root)


def _recognise(folder: epath.Path) -> list[tuple[epath.Path, Layout]]:
    return [(folder, layout) for layout in LAYOUTS if any(folder.glob(layout.marker))][:1]
