"""Finds which photo a mask's or a table row's name means, as people and their tools write names."""

import collections
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from typing import NamedTuple, Self

from pdisco_jax.data.folders.listing import SUFFIXES
from pdisco_jax.runtime.errors import UserError, some_of

Folders = tuple[str, ...]  # from the innermost

_MATCHES_SHOWN = 3
# What tools add to a photo's stem.
_ADDITIONS = (
    re.compile(r"\?[^?]*$"),  # a URL's query
    re.compile(r"\.(dcm|dng|cr[23]|nef|arw|raf|orf|rw2|czi|nd2|lif|svs)$"),  # of a raw original
    re.compile(r"(?<=\d)\.0+$"),  # a spreadsheet's decimals
    re.compile(r"^[0-9a-f]{8}(-|__)"),  # Label Studio
    re.compile(r"[\W_](mask|seg|segmentation|label|gt|alpha)s?$"),
    re.compile(r"_[a-z]{3,4}\.rf\.[0-9a-z]+$"),  # Roboflow
    re.compile(r"^(mask|seg|segmentation|label|gt)s?[\W_]"),
)


class Name(NamedTuple):
    """A path in lower case, with its accents in one code point."""

    stem: str
    suffix: str  # empty unless it is an image format's
    folders: Folders

    @classmethod
    def of(cls, text: str) -> Self:
        *folders, last = unicodedata.normalize("NFC", text.strip()).replace("\\", "/").casefold().split("/")
        stem, dot, ending = last.rpartition(".")
        if not stem or dot + ending not in SUFFIXES:
            stem, dot, ending = last, "", ""
        return cls(stem, dot + ending, tuple([x for x in reversed(folders) if x not in ("", ".")]))

    @property
    def key(self) -> str:
        """The stem, less the zeros that a spreadsheet drops from a number."""
        return self.stem.lstrip("0") or "0" if self.stem.isdecimal() else self.stem


def match_names(
    photos: Sequence[str], names: Sequence[str], sources: Sequence[str], kind: str
) -> list[int | None]:
    """Pairs photos with names of the same stem, unless their folders conflict. It takes linear time.

    Paths are compared from the innermost folder outwards. Two that part ways conflict if either has a closer
    match on the other side. So `south/1.jpg` is not `north/1.jpg` if some name lies in `north`, while
    `masks/1.png` is `photos/1.jpg` if the two sides share no folder.

    Args:
      photos: their paths.
      names: of masks or of a table's rows, with any folders that they come with.
      sources: for each name, the folder or file that lists it, less any suffix. Where that is named like the
        photos' folders, as `train.csv` is, it counts as the name's outer folders.
      kind: what a name stands for, for the error.

    Returns:
      For each photo, its place among `names`, or None.
    """
    own = list(map(Name.of, photos))
    others = _as_the_photos_spell_them(_within_sources(names, sources, own), own, kind)
    photo_endings, name_endings = _endings(own), _endings(others)

    candidates = collections.defaultdict(list)  # the names, by key and by the ending that a photo shares
    whole_paths = set()  # where a name has no other folder, and so conflicts with no photo that ends so
    for index, name in enumerate(others):
        ending = _longest_ending(name.folders, photo_endings)
        candidates[name.key, ending].append(index)
        if ending == name.folders:
            whole_paths.add((name.key, ending))

    claimants = collections.defaultdict(list)  # the photos, likewise
    for index, photo in enumerate(own):
        key, ending = photo.key, _longest_ending(photo.folders, name_endings)
        if (key, ending) not in candidates:
            shorter = (ending[:depth] for depth in reversed(range(len(ending))))
            ending = next((x for x in shorter if (key, x) in whole_paths), ending)
        if (key, ending) in candidates:
            claimants[key, ending].append(index)

    found: list[int | None] = [None] * len(photos)
    for place, rivals in claimants.items():
        for some_photos, some_names in _by_spelling(rivals, own, candidates[place], others):
            if len(some_photos) > 1 or len(some_names) > 1:
                raise UserError(
                    f"Cannot tell which {kind} belongs to which photo: "
                    f"{some_of([names[x] for x in some_names], 3)} may mean "
                    f"{some_of([photos[x] for x in some_photos], 3)}. Give each its photo's folders and name."
                )
            found[some_photos[0]] = some_names[0]
    return found


def a_few[Match](matches: Sequence[Match]) -> Sequence[Match]:
    """Some from across the list, for a log in which a wrong match would be seen."""
    return matches[:: max(len(matches) // _MATCHES_SHOWN, 1)][:_MATCHES_SHOWN]


def _within_sources(names: Sequence[str], sources: Sequence[str], photos: Sequence[Name]) -> list[Name]:
    """The names, each inside as much of its source's path as the photos have folders for."""
    photo_folders = {folder for photo in photos for folder in photo.folders}
    outer: dict[str, Folders] = {}
    for source in set(sources):
        folders = Name.of(f"{source}/").folders
        outer[source] = folders[: next((n for n, x in enumerate(folders) if x not in photo_folders), None)]
    parsed = zip(map(Name.of, names), sources, strict=True)
    return [Name(name.stem, name.suffix, name.folders + outer[source]) for name, source in parsed]


def _as_the_photos_spell_them(names: Sequence[Name], photos: Sequence[Name], kind: str) -> list[Name]:
    """Undoes what annotation tools do to a name, where it is no photo's as it stands."""
    keys = {photo.key for photo in photos}
    if all(name.key in keys for name in names):
        return list(names)
    by_safe_stem = collections.defaultdict(set)
    for photo in photos:
        by_safe_stem[_safe(photo.stem)].add(photo.stem)

    def restored(name: Name) -> Name:
        for stem in _earlier_stems(name.stem):
            if name._replace(stem=stem).key in keys:
                return name._replace(stem=stem)
            if len(originals := by_safe_stem.get(stem, set())) > 1:
                raise UserError(f"The {kind} named {name.stem} may be of {some_of(originals)}. Rename it.")
            if originals:
                return name._replace(stem=min(originals))
        return name

    # Beside a name `7`, `7_label` is of another photo.
    taken = keys.intersection(name.key for name in names)
    pairs = ((name, name if name.key in keys else restored(name)) for name in names)
    return [name if changed.key in taken else changed for name, changed in pairs]


def photo_key(text: str, keys: Set[str]) -> str | None:
    """Which of these photos' keys some text means, as it stands or once tools' changes are undone."""
    name = Name.of(text)
    if name.key in keys:
        return name.key
    return next((key for stem in _earlier_stems(name.stem) if (key := Name(stem, "", ()).key) in keys), None)


def without_additions(stem: str) -> str:
    """The stem of a photo, if a tool has made this one from it, as in `a_mask`."""
    return _earlier_stems(stem)[-1]


def _earlier_stems(stem: str) -> list[str]:
    """What is left as each of the tools' changes is undone in turn."""
    stems = [Name.of(urllib.parse.unquote(stem)).stem if "%" in stem else stem]
    for addition in _ADDITIONS:
        if (shorter := addition.sub("", stems[-1])) not in ("", stems[-1]):
            stems.append(Name.of(shorter).stem)
    return stems


def _safe(stem: str) -> str:
    """As an upload to Label Studio spells it."""
    return re.sub(r"[^-\w.]", "", stem.replace(" ", "_"))


def _endings(names: Iterable[Name]) -> set[Folders]:
    """Every run of innermost folders that these names have, the empty one too."""
    return {folders[:depth] for folders in {x.folders for x in names} for depth in range(len(folders) + 1)}


def _longest_ending(folders: Folders, endings: set[Folders]) -> Folders:
    while folders and folders not in endings:
        folders = folders[:-1]
    return folders


_SPELLINGS: tuple[Callable[[Name], Hashable], ...] = (
    lambda name: name,
    lambda name: (name.stem, name.folders),
    lambda name: (name.stem, name.suffix),
    lambda name: name.stem,
    lambda name: name.suffix,
    lambda name: None,
)


def _by_spelling(
    rivals: list[int], photos: Sequence[Name], candidates: list[int], names: Sequence[Name]
) -> list[tuple[list[int], list[int]]]:
    """Groups some photos and the names that fit them, with those that are spelt most alike first."""
    if len(rivals) == len(candidates) == 1:
        return [(rivals, candidates)]
    groups = []
    for spelling in _SPELLINGS:
        alike: dict[Hashable, tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
        for index in rivals:
            alike[spelling(photos[index])][0].append(index)
        for index in candidates:
            alike[spelling(names[index])][1].append(index)
        groups += [group for group in alike.values() if all(group)]
        rivals = [index for own, others in alike.values() if not others for index in own]
        candidates = [index for own, others in alike.values() if not own for index in others]
    return groups
