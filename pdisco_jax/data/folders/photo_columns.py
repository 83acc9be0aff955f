"""Finds a table's headings, and the column that names the photos."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Set
from typing import Self

from etils import epath

from pdisco_jax.data.folders.names import Name, photo_key
from pdisco_jax.data.folders.table_files import Cells, read_sheets
from pdisco_jax.runtime.errors import UserError, repeated, some_of

Row = dict[str, str]  # cells by their headings

_PHOTO_HEADING = re.compile(r"(file|image|img|photo|picture)(.?(name|id|path|number|no))?|path", re.I)
_SUFFIX = re.compile(r"\.[a-z]\w{1,3}($|\?)", re.I)
_CELLS_TRIED = 200  # of a column, to see whether a tool has changed its names
# As pandas, R and GIS programs head the row numbers that they add.
_INDEX_HEADING = re.compile(
    r"column \d+|index|level_0|unnamed: 0|row(.?number)?|#|x|\.\.\.1|fid|objectid", re.I
)


class AmbiguousTable(UserError):
    """A table names the photos, and in more ways than one."""


@dataclasses.dataclass(frozen=True)
class NamedRows:
    """One reading of a table: by one sheet, and by one column as the photos' names.

    Attributes:
      sheet: its title, if the table is a workbook.
      heading: of the photos' column.
      headings: of the others.
      rows: each row's cell in the photos' column, and its other cells.
      named: the keys of the photos that the rows name, in the rows' order.
    """

    sheet: str
    heading: str
    headings: list[str]
    rows: list[tuple[str, list[str]]]
    named: list[str]

    @classmethod
    def of(cls, sheet: str, cells: Cells, column: int, keys: Set[str]) -> Self:
        first = next(n for n, row in enumerate(cells) if row[column:] and photo_key(row[column], keys))
        headings, body = _split_off_headings(cells, first, column)
        rows = [
            (row[column], row[:column] + row[column + 1 :]) for row in body if row[column:] and row[column]
        ]
        named = [key for name, _ in rows if (key := photo_key(name, keys))]
        heading = headings.pop(column)
        return cls(sheet, heading, headings, rows, named)

    def __str__(self) -> str:
        return repr(self.heading) + (f" of the sheet {self.sheet!r}" if self.sheet else "")

    @functools.cached_property
    def count(self) -> int:
        return len(set(self.named))

    @property
    def has_suffixes(self) -> bool:
        return 2 * sum(bool(_SUFFIX.search(name)) for name, _ in self.rows) > len(self.rows)

    @property
    def counts_the_rows(self) -> bool:
        """Whether the names are 0, 1, 2 or 1, 2, 3, and so on."""
        names = [name for name, _ in self.rows]
        return any(names == list(map(str, range(start, start + len(names)))) for start in (0, 1))

    @property
    def has_repeats(self) -> bool:
        """Whether a name has rows that differ, as a class or a measurement would."""
        return bool(repeated(name for name, _ in {(name, tuple(cells)) for name, cells in self.rows}))


def read_named_rows(path: epath.Path, keys: Set[str], photo_column: str = "") -> NamedRows:
    """The one reading in which a table names the photos.

    Args:
      path: the table.
      keys: the `Name.key` of each photo.
      photo_column: the heading of the photos' column, if the user has given it.
    """
    sheets = read_sheets(path, lambda cells: max(_photos_by_column(cells, keys).values(), default=0))
    readings = [
        NamedRows.of(title, cells, column, keys)
        for title, cells in sheets.items()
        for column in _photos_by_column(cells, keys)
    ]
    if not readings:
        raise UserError(f"No cell of {path} names a photo, such as {min(keys)}.")
    if photo_column:
        chosen = [x for x in readings if x.heading.casefold() == photo_column.casefold()]
        if not chosen:
            listed = some_of(map(str, readings))
            raise UserError(f"{path} has no column {photo_column!r} that names photos. It has {listed}.")
    else:
        chosen = _likeliest(readings)

    if len({x.sheet for x in chosen}) > 1:
        listed = " and ".join(sorted({repr(x.sheet) for x in chosen}))
        raise AmbiguousTable(f"The sheets {listed} of {path} name photos. Save each as a table of its own.")
    if any(x.named != chosen[0].named for x in chosen):
        listed = " or ".join(map(str, chosen))
        raise AmbiguousTable(f"Which column of {path} names the photos: {listed}? Give --photo-column.")
    reading = chosen[0]  # They agree on every row.
    if not photo_column and _is_index(reading):
        raise AmbiguousTable(
            f"Only the row numbers of {path} name photos. If they are the photos' names, give "
            f"--photo-column {reading.heading!r}. Otherwise add a column of file names."
        )
    headings = sorted(filter(None, map(str.casefold, [reading.heading, *reading.headings])))
    for name, cells in reading.rows:
        is_heading_row = sorted(filter(None, map(str.casefold, [name, *cells]))) == headings
        if is_heading_row and list(map(str.casefold, filter(None, cells))) != list(
            map(str.casefold, reading.headings)
        ):
            raise UserError(f"{path} repeats its headings in another order. Save each table as its own file.")
        if any(cells[len(reading.headings) :]):
            raise UserError(f"{path} has more cells than headings for {name}. Put quotes round its text.")
    return reading


def _photos_by_column(cells: Cells, keys: Set[str]) -> dict[int, int]:
    """How many photos each column names, for those that name any."""
    counts = {}
    for number, column in enumerate(itertools.zip_longest(*cells, fillvalue="")):
        distinct = list(dict.fromkeys(filter(None, column)))
        if any(photo_key(cell, keys) for cell in distinct[:_CELLS_TRIED]):
            counts[number] = len({photo_key(cell, keys) for cell in distinct} - {None})
        elif named := {Name.of(cell).key for cell in distinct} & keys:
            counts[number] = len(named)
    return counts


def _likeliest(readings: list[NamedRows]) -> list[NamedRows]:
    """The readings that fit. Numbered photos may be named by row numbers, ids, classes or measurements."""
    most = max(x.count for x in readings)
    readings = [x for x in readings if x.has_suffixes and 2 * x.count > most] or readings
    most = max(x.count for x in readings)
    readings = [x for x in readings if not x.has_repeats or x.count == most]
    readings = [x for x in readings if not _is_index(x)] or readings
    readings = [x for x in readings if _PHOTO_HEADING.fullmatch(x.heading)] or readings
    # Consecutive numbers name numbered photos by chance, so they outvote no other column.
    most = max((x.count for x in readings if not x.counts_the_rows), default=0)
    return [x for x in readings if 2 * x.count > most]


def _is_index(reading: NamedRows) -> bool:
    """Whether a program seems to have added the column. One that is sorted later keeps its heading."""
    is_unheaded = all(x.startswith("column ") for x in reading.headings)
    names_are_numbers = all(name.isdecimal() for name, _ in reading.rows)
    if is_unheaded:
        return reading.counts_the_rows and len(reading.headings) > 1
    return names_are_numbers and bool(_INDEX_HEADING.fullmatch(reading.heading))


def _split_off_headings(cells: Cells, first: int, column: int) -> tuple[list[str], Cells]:
    """A distinct heading for each column, and the rows below them. `first` is the first to name a photo."""
    width = max(map(len, cells[first:]))
    # R writes no heading over its row numbers.
    has_row_numbers = width > 2 and all(len(row) == width and row[0].isdecimal() for row in cells[first:])
    has_row_numbers &= any(row[-1] for row in cells[first:])  # Otherwise the rows end with a separator.
    above = [["", *row] if has_row_numbers and len(row) == width - 1 else row for row in cells[:first]]

    def may_be_headings(row: list[str]) -> bool:
        is_wide = row[column:] and (sum(map(bool, row)) > 1 or len(row) == width)
        return (
            bool(is_wide)
            and not Name.of(row[column]).suffix
            and not any(x.isdecimal() for x in row[: column + 1])
        )

    def fit(number: int) -> tuple[bool, int, bool]:
        row = above[number]
        return bool(_PHOTO_HEADING.fullmatch(row[column])), len(row) == width and all(row[1:]), any(row[1:])

    candidates = [number for number, row in enumerate(above) if may_be_headings(row)]
    if not candidates:
        start = next((n for n, row in enumerate(cells) if len(row) == width and all(row)), first)
        return [f"column {n + 1}" for n in range(width)], cells[min(start, first) :]
    best = max(candidates, key=fit)
    counts = collections.Counter(heading.casefold() for heading in above[best])
    headings = [
        f"{heading} (column {n})" if heading and counts[heading.casefold()] > 1 else heading or f"column {n}"
        for n, heading in enumerate(above[best], start=1)
    ]
    return headings, cells[best + 1 :]
