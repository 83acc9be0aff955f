"""Reads a table file into cells, as spreadsheets, R and databases save it."""

import csv
import io
from collections.abc import Callable

from etils import epath

from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import decoded, read_annotations, tidy_text

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
Cells = list[list[str]]  # by row, with no blank rows

_MAX_BYTES = 2 * 10**8
_SEPARATORS = ",;\t|"


def read_sheets(path: epath.Path, photos_named: Callable[[Cells], int]) -> dict[str, Cells]:
    """The cells of each sheet, by its title. A text file has one, with no title.

    Args:
      path: the table.
      photos_named: counts the photos that some cells name, which tells a text file's separator.
    """
    if not path.is_file():
        raise UserError(f"There is no table {path}.")
    content = read_annotations(path, _MAX_BYTES)
    if path.suffix.lower() == ".xlsx":
        return _read_workbook(content, path)
    text = decoded(content)
    try:
        readings = {x: _split(text, x) for x in _SEPARATORS if x in text or x == ","}
        named = {x: photos_named(cells) for x, cells in readings.items()}
        separator = max(readings, key=lambda x: (named[x], sum(map(len, readings[x]))))
        if not named[separator]:  # R's `write.table` puts spaces by default.
            separator, readings[" "] = " ", _split(text, " ")
        _refuse_stray_quotes(text, separator, readings[separator], path)
    except csv.Error as error:
        raise UserError(f"Cannot read {path} ({error}). Save it as CSV or as .xlsx.") from error
    return {"": _tidied(readings[separator])}


def _read_workbook(content: bytes, path: epath.Path) -> dict[str, Cells]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
        values = {sheet.title: list(sheet.values) for sheet in book.worksheets}
    except Exception as error:  # openpyxl passes on the errors of zip and XML.
        raise UserError(f"Cannot read {path} ({error}). Save it as CSV or as .xlsx.") from error
    return {
        title: _tidied([["" if cell is None else str(cell) for cell in row] for row in rows])
        for title, rows in values.items()
    }


def _split(text: str, separator: str) -> Cells:
    """Quotes enclose cells, unless the rows line up only without that, as in GBIF's downloads."""
    if '"' not in text:
        return _rows(text, separator)
    unquoted = _rows(text, separator, quoting=csv.QUOTE_NONE)
    try:
        quoted = _rows(text, separator)
    except csv.Error:  # A quote that never closes makes a cell that is too long.
        if _line_up(unquoted):
            return unquoted
        raise
    has_lost_cells = len(quoted) < len(unquoted) or not _line_up(quoted) or _spans_lines(quoted[-1:])
    return unquoted if has_lost_cells and _line_up(unquoted) else quoted


def _refuse_stray_quotes(text: str, separator: str, cells: Cells, path: epath.Path) -> None:
    """A cell may span lines only if its quotes are in order. Otherwise it has swallowed rows."""
    if not _spans_lines(cells):
        return
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, strict=True)
    last_good_line = 0
    try:
        for _ in reader:
            last_good_line = reader.line_num
    except csv.Error:
        raise UserError(
            f"Line {last_good_line + 1} of {path} has a quote that is not closed. Close it, or remove it."
        ) from None


def _rows(text: str, separator: str, quoting: int = csv.QUOTE_MINIMAL) -> Cells:
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True)  # type: ignore[arg-type]
    return [row for row in reader if any(row)]


def _line_up(rows: Cells) -> bool:
    """Whether the rows have several cells and equally many, below any narrower title."""
    widths = list(map(len, rows))
    widest = max(widths, default=0)
    return widest > 1 and widths.count(widest) > 1 and min(widths[widths.index(widest) :]) == widest


def _spans_lines(rows: Cells) -> bool:
    return any("\n" in cell for row in rows for cell in row)


def _tidied(rows: Cells) -> Cells:
    """With plain cells, and no blank rows."""
    tidied = [list(map(tidy_text, row)) for row in rows]
    return [row for row in tidied if any(row)]
