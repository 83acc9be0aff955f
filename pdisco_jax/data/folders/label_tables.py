"""A table of file names and classes, as spreadsheets save it."""

import collections
import csv
import dataclasses
import io
import logging
import re
import unicodedata
from collections.abc import Sequence
from typing import Self

from etils import epath

from pdisco_jax.data.folders.names import Name, match_names
from pdisco_jax.data.folders.split_names import split_named
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import as_path, decoded, read_annotations

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
Row = dict[str, str]  # cells by their headings

_MAX_BYTES = 2 * 10**8
_CLASS_HEADING = re.compile(
    r"(label|class|category|species|breed|taxon|target|diagnosis)s?(.?(name|id))?", re.I
)
_SPLIT_HEADING = re.compile(r"split|set|subset|partition|data.?set", re.I)
_NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "?", "-")


@dataclasses.dataclass(frozen=True)
class LabelTable:
    origin: str
    rows: list[Row | None]  # for each photo, less the cell that names it
    unmatched: list[str]  # the names of no photo

    @classmethod
    def read(cls, paths: Sequence[epath.PathLike], photos: Sequence[str]) -> Self:
        origin, keys = ", ".join(map(str, paths)), {Name.of(photo).key for photo in photos}
        named: dict[str, Row] = {}
        for path in map(as_path, paths):
            for name, row in _named_rows(path, keys):
                # The file's own name tells splits apart, as in train.csv.
                if named.setdefault(f"{path.stem}/{name}", row) != row:
                    raise UserError(f"{path} has two rows for {name} that differ. Keep one.")
        places, rows = match_names(photos, list(named), f"row of {origin}"), list(named.values())
        matched = set(places)
        unmatched = [name.partition("/")[2] for n, name in enumerate(named) if n not in matched]
        return cls(origin, [None if place is None else rows[place] for place in places], unmatched)

    @property
    def headings(self) -> list[str]:
        return list({heading: None for row in self.rows for heading in row or ()})

    @property
    def class_headings(self) -> list[str]:
        return list(filter(_CLASS_HEADING.fullmatch, self.headings))

    def column(self, heading: str) -> list[str | None]:
        """Each photo's value, if it has one."""
        cells = [(row or {}).get(heading, "") for row in self.rows]
        return [None if x.casefold() in _NO_VALUE else re.sub(r"^(\d+)[.,]0+$", r"\1", x) for x in cells]

    def splits(self) -> list[str | None] | None:
        """Each photo's split, if a column gives them."""
        for heading in filter(_SPLIT_HEADING.fullmatch, self.headings):
            splits = {value: split_named(value) for value in self.column(heading) if value}
            if any(splits.values()) and (unknown := [value for value, x in splits.items() if not x]):
                raise UserError(
                    f"{self.origin} has the split {unknown[0]!r}. Write train, validation or test."
                )
            if any(splits.values()):
                return [value and splits[value] for value in self.column(heading)]
        return None

    def classes(self, heading: str = "") -> list[str | None]:
        """Each photo's class: from this column, or from the one that plainly holds the classes."""
        others = [x for x in self.headings if not _SPLIT_HEADING.fullmatch(x) and any(self.column(x))]
        choices = [x for x in self.headings if x.casefold() == heading.casefold()] if heading else others
        columns = [self.column(x) for x in (choices if heading else self.class_headings or choices)]
        if not columns or not all(divide_alike(columns[0], column) for column in columns):
            listed = ", ".join(map(repr, others)) or "none beside the names"
            raise UserError(f"Which column of {self.origin} has the classes? Give --label-column: {listed}.")
        # Names are taken before ids.
        return max(columns, key=lambda column: sum(not (x or "0").isdecimal() for x in column))


def divide_alike(first: Sequence[str | None], second: Sequence[str | None]) -> bool:
    """Whether two labellings differ only in what they call the classes."""
    pairs = {pair for pair in zip(first, second, strict=True) if None not in pair}
    return 0 < len(pairs) == len(dict(pairs)) == len({value for _, value in pairs})


def _named_rows(path: epath.Path, keys: set[str]) -> list[tuple[str, Row]]:
    """The rows under the headings, each with its cell in the column that names the most photos."""

    def naming(cells: list[list[str]]) -> collections.Counter[int]:
        named = {
            (n, cell) for row in cells for n, cell in enumerate(row) if cell and Name.of(cell).key in keys
        }
        # A column of row numbers or of classes may pass for stems, so a suffix counts for more.
        return collections.Counter(
            n for n, cell in sorted(named) for _ in range(2 + bool(Name.of(cell).suffix))
        )

    readings = [(counts.most_common(1)[0], cells) for cells in _readings(path) if (counts := naming(cells))]
    if not readings:
        raise UserError(f"No cell of {path} names a photo, such as {some_of(keys, 1).split(' and ')[0]}.")
    (column, _), cells = max(readings, key=lambda x: (x[0][1], sum(map(len, x[1]))))
    rows = [row for row in cells if row[column:] and row[column]]
    first = next(n for n, row in enumerate(rows) if Name.of(row[column]).key in keys)
    above = [
        n
        for n in range(first)
        if not re.search(r"\d|\.\w{3,4}$", rows[n][column]) and sum(map(bool, rows[n])) > 1
    ]
    headings = dict(enumerate(rows[above[-1]])) if above else {}

    def cells_of(row: list[str]) -> Row:
        if headings and any(row[len(headings) :]):
            raise UserError(
                f"{path} has more cells than headings for {row[column]}. Put quotes round its text."
            )
        return {
            headings.get(n) or f"column {n + 1}": cell for n, cell in enumerate(row) if n != column and cell
        }

    return [(row[column], cells_of(row)) for row in rows[above[-1] + 1 if above else first :]]


def _readings(path: epath.Path) -> list[list[list[str]]]:
    """The cells of each sheet of a workbook, or of a text file under each separator."""
    if not path.is_file():
        raise UserError(f"There is no table {path}.")
    content = read_annotations(path, _MAX_BYTES)
    try:
        if path.suffix.lower() == ".xlsx":
            import openpyxl

            book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
            sheets = [list(sheet.values) for sheet in book.worksheets]
        else:
            text = decoded(content)
            sheets = [
                list(csv.reader(io.StringIO(text, newline=None), delimiter=x, skipinitialspace=True))
                for x in ",;\t|"
            ]
    except Exception as error:  # openpyxl passes on the errors of zip and XML.
        raise UserError(f"Cannot read {path} ({error}). Save it as CSV or as .xlsx.") from error
    return [[[_text(cell) for cell in row] for row in sheet] for sheet in sheets]


def _text(cell: object) -> str:
    return (
        "" if cell is None else " ".join(unicodedata.normalize("NFC", str(cell)).replace("\0", " ").split())
    )
