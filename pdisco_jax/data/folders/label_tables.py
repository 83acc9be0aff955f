"""A user's table of photos: each photo's row, and the columns that hold its class and its split."""

import collections
import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Self

from etils import epath

from pdisco_jax.data.folders.names import Name, a_few, match_names
from pdisco_jax.data.folders.photo_columns import Row, read_named_rows
from pdisco_jax.data.folders.split_names import split_named
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import as_path

log = logging.getLogger(__name__)

Column = list[str | None]  # each photo's value, if it has one

_CLASS_HEADING = re.compile(
    r"(label|class|category|species|breed|taxon|target|diagnosis|scientific)s?(.?(name|id))?", re.I
)
_SPLIT_HEADING = re.compile(r"split|set|subset|partition|data.?set", re.I)
_NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n", "#ref!", "#value!", "?", "-")
_DATE_OR_MEASUREMENT = re.compile(
    r"-?\d+([-/.,:]\d+)+([ T].*)?|\d{1,2}[ -]\w{3,9}[ -]\d{2,4}|\w{3,9} \d{1,2}, \d{4}"
)
_FLAGS = {"0": False, "false": False, "1": True, "true": True}


@dataclasses.dataclass(frozen=True)
class LabelTable:
    """One or more table files, matched to some photos.

    Attributes:
      origin: the files' paths.
      photos: the photos' paths.
      headings: all but those of the photos' names.
      names: each photo's name in the table, or None if it has no row.
      rows: each photo's other cells.
      unmatched: the names of no photo.
    """

    origin: str
    photos: Sequence[str]
    headings: list[str]
    names: list[str | None]
    rows: list[Row]
    unmatched: list[str]

    @classmethod
    def read(cls, paths: Sequence[epath.PathLike], photos: Sequence[str], photo_column: str = "") -> Self:
        origin, keys = ", ".join(map(str, paths)), {Name.of(photo).key for photo in photos}
        headings: dict[str, None] = {}
        by_name: dict[tuple[str, str], Row] = {}
        stems = collections.Counter(as_path(path).stem for path in paths)
        for path in map(as_path, paths):
            # Tables of one name, as Roboflow writes them, are told apart by their folders.
            source = path.stem if stems[path.stem] == 1 else str(path.parent)
            table = read_named_rows(path, keys, photo_column)
            headings |= dict.fromkeys(table.headings)
            for name, cells in table.rows:
                row = {heading: cell for heading, cell in zip(table.headings, cells, strict=False) if cell}
                if by_name.setdefault((name, source), row) != row:
                    raise UserError(f"{path} has two rows for {name} that differ. Keep one.")
        names, sources = [name for name, _ in by_name], [source for _, source in by_name]
        places, rows = match_names(photos, names, sources, f"row of {origin}"), list(by_name.values())
        matched = set(places)
        return cls(
            origin,
            photos,
            list(headings),
            names=[None if place is None else names[place] for place in places],
            rows=[{} if place is None else rows[place] for place in places],
            unmatched=[name for place, name in enumerate(names) if place not in matched],
        )

    def log_matches(self) -> None:
        """Shows a few photos with their rows, so that a wrong match is seen, and names what is left over."""
        matched = [index for index, name in enumerate(self.names) if name]
        log.info("%d of the %d photos have a row in %s.", len(matched), len(self.photos), self.origin)
        for index in a_few(matched):
            cells = ", ".join(f"{heading}: {cell}" for heading, cell in self.rows[index].items())
            log.info("  %s is its row %s (%.120s).", self.photos[index], self.names[index], cells)
        if missing := [photo for photo, name in zip(self.photos, self.names, strict=True) if not name]:
            log.warning("%d photos have no row: %s.", len(missing), some_of(missing, 3))
        if self.unmatched:
            log.warning("%d rows name no photo: %s.", len(self.unmatched), some_of(self.unmatched, 3))

    @property
    def class_headings(self) -> list[str]:
        return [heading for heading in self.headings if _CLASS_HEADING.fullmatch(_as_written(heading))]

    def column(self, heading: str) -> Column:
        cells = [row.get(heading, "") for row in self.rows]
        return [None if x.casefold() in _NO_VALUE else re.sub(r"^(\d+)[.,]0+$", r"\1", x) for x in cells]

    def splits(self) -> Column | None:
        """Each photo's split, if a column gives them."""
        found: dict[str, Column] = {}
        for heading in self.headings:
            if not _SPLIT_HEADING.fullmatch(_as_written(heading)):
                continue
            splits = {value: split_named(value) for value in self.column(heading) if value}
            if any(splits.values()) and (unknown := [value for value, x in splits.items() if not x]):
                raise UserError(
                    f"{self.origin} has the split {unknown[0]!r}. Write train, validation or test."
                )
            if any(splits.values()):
                found[heading] = [value and splits[value] for value in self.column(heading)]
        if len(set(map(tuple, found.values()))) > 1:
            raise UserError(
                f"The columns {' and '.join(found)} of {self.origin} give other splits. Keep one."
            )
        return next(iter(found.values()), None)

    def classes(self, label_column: str = "") -> Column:
        """Each photo's class, from the column that plainly holds the classes.

        Args:
          label_column: that column's heading, or those of a column of 0 and 1 for each class, with commas.
        """
        others = [x for x in self.headings if not _SPLIT_HEADING.fullmatch(x) and any(self.column(x))]
        if label_column:
            found = self._given_classes(label_column)
        elif self.class_headings:
            found = _one_labelling(list(map(self.column, self.class_headings)))
        else:
            columns = list(map(self.column, others))
            found = self._one_hot(others) or _one_labelling(columns)
            found = found if found and _may_be_classes(found) else None
        if found is None:
            listed = ", ".join(map(repr, others)) or "none beside the names"
            raise UserError(f"Which column of {self.origin} has the classes? Give --label-column: {listed}.")
        return found

    def _given_classes(self, label_column: str) -> Column | None:
        by_spelling = {heading.casefold(): heading for heading in self.headings}
        if heading := by_spelling.get(label_column.casefold()):
            return _one_labelling([self.column(heading)])
        wanted = [by_spelling.get(heading.strip().casefold(), "") for heading in label_column.split(",")]
        return self._one_hot(wanted) if all(wanted) else None

    def _one_hot(self, headings: Sequence[str]) -> Column | None:
        """The classes, if each of these columns is one, and each row has a 1 in just one of them."""
        if len(headings) < 2:
            return None
        classes: Column = []
        for cells in zip(*map(self.column, headings), strict=True):
            flags = [_FLAGS.get((cell or "0").casefold()) for cell in cells]
            if any(cells) and (None in flags or flags.count(True) != 1):
                return None
            classes.append(headings[flags.index(True)] if any(cells) else None)
        return classes


def divide_alike(first: Sequence[str | None], second: Sequence[str | None]) -> bool:
    """Whether two labellings differ only in what they call the classes."""
    pairs = {pair for pair in zip(first, second, strict=True) if None not in pair}
    return 0 < len(pairs) == len(dict(pairs)) == len({value for _, value in pairs})


def _one_labelling(columns: Sequence[Column]) -> Column | None:
    """The labelling that all these columns give, if they agree. Names are taken before ids."""
    columns = [column for column in columns if any(column)]
    if not columns or not all(divide_alike(columns[0], column) for column in columns):
        return None
    return max(columns, key=lambda column: sum(not (x or "0").isdecimal() for x in column))


def _may_be_classes(column: Column) -> bool:
    """Dates and measurements are none, and nor is what differs for every photo, as notes and ids do."""
    values = [value for value in column if value]
    is_all_different = len(set(values)) == len(values) > 2
    dated_or_measured = sum(bool(_DATE_OR_MEASUREMENT.fullmatch(value)) for value in values)
    return not is_all_different and 2 * dated_or_measured < len(values)


def _as_written(heading: str) -> str:
    """Without the column's number, which tells a repeated heading from its twin."""
    return re.sub(r" \(column \d+\)$", "", heading)
