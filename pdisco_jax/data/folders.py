"""A folder for each class, or photos with no classes, with or without `train`, `val` and `test` above."""

import collections
import logging
import re
import unicodedata

from etils import epath

from pdisco_jax.data.dataset import SPLITS, Dataset, Example
from pdisco_jax.data.images import digests
from pdisco_jax.data.photos import Photo, files_under, photos_among, visible
from pdisco_jax.runtime.errors import UserError, some_of

log = logging.getLogger(__name__)

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read(root: epath.Path) -> Dataset | None:
    """None if `root` holds no photo."""
    photos = photos_among(list(files_under(root)))
    tops = {photo.parts[len(root.parts)] for photo in photos if photo.parent != root}
    if not photos:
        return None
    splits = _splits_among(root, tops)
    if len(tops) == 1 and not splits and _has_folders(root / min(tops)):
        return read(root / min(tops))  # the folder's parent was given

    depth = 1 if splits else 0  # of a class's folder
    is_labelled = any(len(photo.parts) - len(root.parts) > depth + 1 for photo in photos)
    found, unlabelled = collections.defaultdict(list), []
    for photo in photos:
        # macOS spells accents in two code points, and others in one.
        parts = [unicodedata.normalize("NFC", part) for part in photo.parts[len(root.parts) :]]
        if len(parts) < depth + 1 + is_labelled:
            unlabelled.append("/".join(parts))
        else:
            split = splits[photo.parts[len(root.parts)]] if splits else "train"
            found[split].append(("/".join(parts), parts[depth] * is_labelled, photo))
    if unlabelled:
        log.info("Passing over photos that are in no class's folder: %s.", some_of(unlabelled, 3))

    names = _class_names(root, {name for listed in found.values() for _, name, _ in listed if name})
    labels = {name: label for label, name in enumerate(names)}
    train, validation, test = (
        [Example(path, labels.get(name), Photo.at(file)) for path, name, file in sorted(found[split])]
        for split in SPLITS
    )
    if splits:
        _refuse_leaks(train, [*validation, *test])
    return Dataset("folder", names, train, validation, test, is_split=bool(validation or test))


def _refuse_leaks(train: list[Example], held_out: list[Example]) -> None:
    trained = dict(zip(digests([example.image for example in train]), train, strict=True))
    for content, example in zip(digests([example.image for example in held_out]), held_out, strict=True):
        if content in trained:
            raise UserError(f"{example.image.origin} is a copy of {trained[content].name}. Keep only one.")


def _splits_among(root: epath.Path, tops: set[str]) -> dict[str, str]:
    """The split that each top folder holds, or nothing if they are classes. A class may be called "train"."""
    if all(top.lower() in _SPLIT_NAMES and not _has_folders(root / top) for top in tops):
        return {top: _SPLIT_NAMES[top.lower()] for top in tops}  # with no classes
    splits = {top: split for top in tops if (split := _split_of(top)) and _has_folders(root / top)}
    if splits.keys() == tops:
        return splits
    if len(splits) > 1:
        strays = some_of(tops - splits.keys(), 3)
        raise UserError(f"{root} has {strays} beside its splits. Move it into one, or away.")
    if any(top.lower() in _SPLIT_NAMES for top in splits):
        raise UserError(f"{root / min(splits)} may be a class or a split. Rename it, or give it as the data.")
    return {}


def _split_of(name: str) -> str | None:
    """The split that a folder's name means, as in `val`, `Training set` or `seg_test`."""
    return next(filter(None, map(_SPLIT_NAMES.get, re.split(r"[\W_]", name.lower()))), None)


def _has_folders(folder: epath.Path) -> bool:
    return any(entry.is_dir() for entry in visible(folder))


def _class_names(root: epath.Path, names: set[str]) -> tuple[str, ...]:
    spellings = collections.Counter(name.casefold().strip() for name in names)
    if twins := {repr(name) for name in names if spellings[name.casefold().strip()] > 1}:
        raise UserError(f"{root} has the classes {some_of(twins)}. If they are one, spell them alike.")
    return tuple(sorted(names))
