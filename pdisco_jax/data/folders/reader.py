"""A user's own folder of photos, with classes from its folders, from a table, or none."""

import collections
import dataclasses
import difflib
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from etils import epath

from pdisco_jax.data.dataset import SPLITS, Dataset, Example
from pdisco_jax.data.folders.label_tables import LabelTable, divide_alike
from pdisco_jax.data.folders.layouts import AS_CLASSES, Path, classes_in, divide
from pdisco_jax.data.folders.listing import files_under, photos_among
from pdisco_jax.data.folders.photo_columns import AmbiguousTable
from pdisco_jax.data.folders.stray_masks import without_masks
from pdisco_jax.data.folders.table_files import TABLE_SUFFIXES
from pdisco_jax.data.images.copies import copy_groups
from pdisco_jax.data.images.photos import Photo
from pdisco_jax.data.images.scans import scan
from pdisco_jax.runtime.errors import UserError, some_of

log = logging.getLogger(__name__)

_MOST_TABLES = 8  # that are searched for classes


@dataclasses.dataclass(frozen=True)
class Reading:
    """What the user has said of a folder, as in the settings of the same names."""

    labels: Sequence[epath.PathLike] = ()
    label_column: str = ""
    layout: str = ""
    near_copies: bool = True
    photo_column: str = ""


def read(root: epath.Path, reading: Reading) -> Dataset | None:
    """None if `root` holds no photo."""
    files = list(files_under(root))
    # macOS spells accents in two code points, and others in one.
    photos = {
        tuple(unicodedata.normalize("NFC", part) for part in file.parts[len(root.parts) :]): Photo.at(file)
        for file in photos_among([x for x in files if x.suffix.lower() not in TABLE_SUFFIXES])
    }
    if not photos:
        return None
    photos = without_masks(photos, is_sure=bool(reading.layout or reading.labels))
    names = ["/".join(path) for path in photos]
    table = LabelTable.read(reading.labels, names, reading.photo_column) if reading.labels else None
    if table and (listed := table.splits()):
        splits = {x: {path: path for path, y in zip(photos, listed, strict=True) if y == x} for x in SPLITS}
    else:
        splits = divide(photos, reading.layout)
    if table:
        classes = dict(zip(photos, table.classes(reading.label_column), strict=True))
        table.log_matches()
    else:
        classes = classes_in(splits, reading.layout)
    if not (table or reading.layout):
        _refuse_unread_tables(files, names, list(map(classes.get, photos)))
        _refuse_copied_classes({x: photos[x] for x in splits.get("train", ())}, classes, reading.near_copies)
    _pass_over("photos that are in no split", set(names) - {"/".join(x) for y in splits.values() for x in y})

    used = _labelled({split: sorted(splits.get(split, ()), key="/".join) for split in SPLITS}, classes)
    class_names = _class_names(root, {name for paths in used.values() for x in paths if (name := classes[x])})
    labels: dict[str | None, int] = {name: label for label, name in enumerate(class_names)}
    train, validation, test = (
        [Example("/".join(path), labels.get(classes[path]), photos[path]) for path in used[split]]
        for split in SPLITS
    )
    return Dataset("folder", class_names, train, validation, test, is_split=bool(validation or test))


def _pass_over(what: str, names: Iterable[str]) -> None:
    if names := list(names):
        log.warning("Passing over %d %s: %s.", len(names), what, some_of(names, 3))


def _labelled(splits: dict[str, list[Path]], classes: dict[Path, str | None]) -> dict[str, list[Path]]:
    """Where there are classes, the photos that have one that is trained."""
    if not any(classes.values()):
        return splits
    found = {split: {name for x in paths if (name := classes[x])} for split, paths in splits.items()}
    if splits["train"] and not found["train"]:
        raise UserError(
            "The training photos have no classes, unlike others. Give --labels or --layout unlabelled."
        )
    known, kept = found["train"] or found["validation"] | found["test"], {}
    for split, paths in splits.items():
        unknown = found[split] - known
        _refuse_misspelt(split, unknown, known - found[split], is_all=unknown == found[split])
        if len(found[split]) < 2 and not found[split] & known:  # a lone folder, such as "unknown"
            _pass_over(f"{split} photos, which have no labels", map("/".join, paths))
        else:
            _pass_over(f"{split} photos that have no class", ("/".join(x) for x in paths if not classes[x]))
            _pass_over(f"{split} classes that have no training photos", unknown)
        kept[split] = [path for path in paths if classes[path] in known]
    return kept


def _refuse_misspelt(split: str, unknown: set[str], absent: set[str], is_all: bool) -> None:
    spellings = {name.casefold(): name for name in absent}
    close = {
        x: spellings[y[0]]
        for x in unknown
        if (y := difflib.get_close_matches(x.casefold(), spellings, 1, 0.8))
    }
    if close or (is_all and len(unknown) > 1):
        names = some_of(f"{x!r} ({close[x]!r}?)" if x in close else repr(x) for x in unknown)
        raise UserError(
            f"The {split} photos have classes that the training photos lack: {names}. Spell them alike, move "
            "them away, or give --layout unlabelled."
        )


def _refuse_unread_tables(files: list[epath.Path], photos: list[str], classes: list[str | None]) -> None:
    """Refuses to go by the folders where a table beside them seems to hold the classes."""
    are_numbered = len({re.sub(r"\d+", "", name) for name in classes if name}) < 2  # as in part_1 and part_2
    tables = [
        file for file in files if file.suffix.lower() in TABLE_SUFFIXES and file.name != "predictions.csv"
    ]
    for file in sorted(tables, key=lambda file: len(file.parts))[:_MOST_TABLES]:
        try:
            table = LabelTable.read([file], photos)
        except AmbiguousTable:
            is_unread = are_numbered
        except UserError:
            continue
        else:
            columns = [x for x in map(table.column, table.headings) if len(set(x) - {None}) > 1]
            is_used = any(divide_alike(column, classes) for column in columns)
            is_unread = bool(columns) and not is_used and (are_numbered or bool(table.class_headings))
        if is_unread:
            layout = "unlabelled" if len(set(classes) - {None}) < 2 else "classes, or --layout train=FOLDER"
            raise UserError(
                f"{file} lists these photos. For its classes give --labels {file}; else --layout {layout}."
            )


def _refuse_copied_classes(photos: dict[Path, Photo], classes: dict[Path, str | None], near: bool) -> None:
    """Refuses a folder such as `all` or `thumbnails`, which holds the classes' photos again."""
    whole = [
        x
        for x, digest in zip(photos, scan(list(photos.values()))["digest"], strict=True)
        if digest and classes[x]
    ]
    groups, names = copy_groups([photos[x] for x in whole], near).tolist(), [str(classes[x]) for x in whole]
    spread = collections.Counter(group for group, _ in set(zip(groups, names, strict=True)))
    copied = collections.Counter(np.compress([spread[group] > 1 for group in groups], names).tolist())
    if doubted := [name for name, size in collections.Counter(names).items() if 2 * copied[name] > size]:
        raise UserError(
            f"Most photos in {some_of(doubted)} have copies in other folders. Move the copies away. "
            f"{AS_CLASSES} To count only identical files, give --exact-copies."
        )


def _class_names(root: epath.Path, names: set[str]) -> tuple[str, ...]:
    spellings = collections.Counter(name.casefold().strip() for name in names)
    if twins := {repr(name) for name in names if spellings[name.casefold().strip()] > 1}:
        raise UserError(f"{root} has the classes {some_of(twins)}. If they are one, spell them alike.")
    return tuple(sorted(names))
