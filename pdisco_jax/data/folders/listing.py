"""Which files under a folder are the user's, and where an archive has put them."""

import logging
import os
from collections.abc import Iterator

from etils import epath

from pdisco_jax.runtime.errors import some_of
from pdisco_jax.runtime.files import is_output
from pdisco_jax.runtime.outputs import OutputFolder

log = logging.getLogger(__name__)

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".heic", ".heif", ".hif", ".avif", ".jp2", ".ppm", ".pgm"),
}
_SYSTEM_NAMES = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    "system volume information",
    "lost+found",
    "recycler",
}
_SYSTEM_STARTS = (".", "~$", "$recycle", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@eadir")
_OUR_PICTURES = ("similar.jpg", "parts.png")  # that may be written beside photos
_WRAPPER_ENTRIES, _WRAPPER_DEPTH = 20, 3


def visible(folder: epath.Path) -> list[epath.Path]:
    """A folder's entries, less hidden ones and those that systems add."""
    names = {entry: entry.name.casefold() for entry in folder.iterdir()}
    return sorted(
        x for x, name in names.items() if not (name.startswith(_SYSTEM_STARTS) or name in _SYSTEM_NAMES)
    )


def files_under(folder: epath.Path, parents: frozenset[str] = frozenset()) -> Iterator[epath.Path]:
    """In order, through links, but not round a loop of them or into our own output."""
    if (here := os.path.realpath(folder)) not in parents:
        for entry in visible(folder):
            if not entry.is_dir():
                yield entry
            elif is_output(entry):
                log.info("Passing over %s, whose .pdisco_output marks it as this tool's output.", entry)
            else:
                yield from files_under(entry, parents | {here})


def photos_among(files: list[epath.Path]) -> list[epath.Path]:
    """The photos. It logs the other files, since they may be a camera's raw files."""
    if others := [file.name for file in files if file.suffix.lower() not in SUFFIXES]:
        log.info("Passing over what is not a photo in a known format: %s.", some_of(others, 3))
    ours = {x for x in files if x.name in _OUR_PICTURES and OutputFolder(x.parent).is_ours(x.name)}
    if ours:
        log.info("Passing over %s, which this tool drew.", some_of(map(str, ours), 3))
    return [file for file in files if file.suffix.lower() in SUFFIXES and file not in ours]


def wrappers_in(root: epath.Path) -> Iterator[epath.Path]:
    """`root`, and then level by level the folders that an archive may have unpacked into."""
    level = [root]
    for _ in range(_WRAPPER_DEPTH):
        yield from level
        listings = [x for folder in level if len(x := visible(folder)) <= _WRAPPER_ENTRIES or folder == root]
        level = [entry for entries in listings for entry in entries if entry.is_dir()]
    yield from level


def child(folder: epath.Path, name: str) -> epath.Path:
    """`folder / name` in any letter case, and inside any folders of the same name, as in images/Images."""
    for spelling in (name, name.lower(), name.capitalize()):
        if (path := folder / spelling).exists():
            return inner if path.is_dir() and (inner := child(path, name)).is_dir() else path
    return folder / name


def find(root: epath.Path, name: str) -> epath.Path:
    """The nearest file or folder of this name under `root`, or else where it should be."""
    return next((path for folder in wrappers_in(root) if (path := child(folder, name)).exists()), root / name)
