"""Finds which photo a mask's or a table row's name means, as people and their tools write names."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple, Self

from pdisco_jax.data.folders.listing import SUFFIXES
from pdisco_jax.runtime.errors import UserError, some_of

_UPLOAD_ID = re.compile(r"^[0-9a-f]{8}(-|__)")  # that Label Studio puts before a name


class Name(NamedTuple):
    stem: str
    suffix: str
    folders: tuple[str, ...]  # from the innermost

    @classmethod
    def of(cls, text: str) -> Self:
        path = PurePosixPath(unicodedata.normalize("NFC", text.strip()).replace("\\", "/").casefold())
        stem, suffix = (path.stem, path.suffix) if path.suffix in SUFFIXES else (path.name, "")
        return cls(stem, suffix, path.parts[-2::-1])

    @property
    def key(self) -> str:
        """The stem, less the zeros that a spreadsheet drops from a number."""
        return self.stem.lstrip("0") or "0" if self.stem.isdecimal() else self.stem

    def closeness(self, other: Self) -> tuple[int, bool, bool]:
        """How many trailing folders two paths share, and then whether they spell stem and suffix alike."""
        shared = sum(itertools.takewhile(bool, map(str.__eq__, self.folders, other.folders)))
        return shared, self.stem == other.stem, self.suffix == other.suffix


def match_names(photos: Sequence[str], names: Sequence[str], kind: str) -> list[int | None]:
    """Each photo's place among `names`: of those with its stem, the one whose path ends most like its own."""
    own, others = list(map(Name.of, photos)), list(map(Name.of, names))
    keys = {name.key for name in own}
    others = [x if x.key in keys else x._replace(stem=_UPLOAD_ID.sub("", x.stem)) for x in others]
    folders, by_key = {name.folders[:1] for name in own} - {()}, collections.defaultdict(list)
    for index, name in enumerate(others):  # A name in one of the photos' folders means no other folder.
        by_key[name.key, name.folders[:1] if name.folders[:1] in folders else ()].append(index)
    claims = collections.defaultdict(list)
    for photo, name in enumerate(own):
        candidates = by_key.get((name.key, name.folders[:1])) or by_key.get((name.key, ()), [])
        fits = {index: name.closeness(others[index]) for index in candidates}
        for index in [index for index, fit in fits.items() if fit == max(fits.values())]:
            claims[index].append((fits[index], photo))
    found: list[int | None] = [None] * len(photos)
    for index, claimants in claims.items():
        photo, *rivals = (photo for fit, photo in claimants if fit == max(claimants)[0])
        if rivals or found[photo] is not None:
            doubted = some_of([photos[x] for x in (photo, *rivals)], 3)
            raise UserError(
                f"Cannot tell which {kind} belongs to which of {doubted}. Give each its photo's folders and "
                "name."
            )
        found[photo] = index
    return found
