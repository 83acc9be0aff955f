"""A folder for each class, with or without `train`, `val` and `test` above them."""

import collections
import logging
import unicodedata

from etils import epath

from pdisco_jax.data.dataset import SPLITS, Dataset, Example
from pdisco_jax.data.photos import Photo, files_under, photos_among, visible
from pdisco_jax.errors import UserError, some_of

log = logging.getLogger(__name__)

LAYOUT = "class folder"
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read(root: epath.Path) -> Dataset | None:
    """None if no folder in `root` holds a photo."""
    photos = photos_among(list(files_under(root)))
    tops = {photo.parts[len(root.parts)] for photo in photos if photo.parent != root}
    if not tops:
        return None
    if len(tops) == 1 and not tops & _SPLIT_NAMES.keys() and _has_folders(root / min(tops)):
        return read(root / min(tops))  # the folder's parent was given
    has_splits = any(_SPLIT_NAMES.get(top.lower()) == "train" for top in tops) and any(
        _has_folders(root / top) for top in tops if top.lower() in _SPLIT_NAMES
    )  # a class may be called "train"
    if has_splits and (strays := {top for top in tops if top.lower() not in _SPLIT_NAMES}):
        raise UserError(f"{root} has {some_of(strays, 3)} beside its splits. Move it into one, or away.")

    found, unlabelled = collections.defaultdict(list), []
    for photo in photos:
        # macOS spells accents in two code points, and others in one.
        parts = [unicodedata.normalize("NFC", part) for part in photo.parts[len(root.parts) :]]
        if len(parts) < 2 + has_splits:
            unlabelled.append("/".join(parts))
        else:
            split = _SPLIT_NAMES[parts[0].lower()] if has_splits else "train"
            found[split].append(("/".join(parts), parts[has_splits], photo))
    if unlabelled:
        log.info("Passing over photos that are in no class's folder: %s.", some_of(unlabelled, 3))

    names = _class_names(root, {name for listed in found.values() for _, name, _ in listed})
    labels = {name: label for label, name in enumerate(names)}
    train, validation, test = (
        [Example(path, labels[name], Photo.at(file)) for path, name, file in sorted(found[split])]
        for split in SPLITS
    )
    return Dataset(LAYOUT, names, train, validation, test)


def _has_folders(folder: epath.Path) -> bool:
    return any(entry.is_dir() for entry in visible(folder))


def _class_names(root: epath.Path, names: set[str]) -> tuple[str, ...]:
    spellings = collections.Counter(name.casefold().strip() for name in names)
    if twins := {repr(name) for name in names if spellings[name.casefold().strip()] > 1}:
        raise UserError(f"{root} has the classes {some_of(twins)}. If they are one, spell them alike.")
    return tuple(sorted(names))
