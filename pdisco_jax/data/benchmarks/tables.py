"""Annotation tables: text with whitespace-separated fields, and MATLAB's files."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath

from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import read_annotations

_MAX_BYTES = 2 * 10**8

Column = Callable[[str], Any]


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def flag(text: str) -> bool:
    return bool(("0", "1").index(text))


class Table(dict[Any, Any]):
    """Rows by their leading id, or ids. A row of one value is that value; the last may hold spaces."""

    def __init__(self, path: epath.Path, *columns: Column, ids: int = 1) -> None:
        self.path = path
        for line_number, line in enumerate(read_text(path).splitlines(), start=1):
            if not (fields := line.strip().split(maxsplit=ids + len(columns) - 1)):
                continue
            try:
                values = [parse(field) for parse, field in zip(columns, fields[ids:], strict=True)]
            except ValueError:
                raise UserError(
                    f"{path}, line {line_number}: cannot read {line[:80]!r}. Restore the official file."
                ) from None
            key = fields[0] if ids == 1 else tuple(fields[:ids])
            if key in self:
                raise UserError(f"{path}, line {line_number}: id {key} is there twice. Keep one row.")
            self[key] = values[0] if len(values) == 1 else values

    def __missing__(self, key: Any) -> Any:
        raise UserError(f"{self.path} has no row for id {key}. Restore the official file.")


def in_id_order(identifier: str) -> tuple[int, str]:
    """A sort key that puts numbers in numeric order, so that the order of rows never matters."""
    return len(identifier), identifier


def read_text(path: epath.Path) -> str:
    try:
        return read_annotations(path, _MAX_BYTES).decode("utf-8-sig")
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Unpack the data again.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


@contextlib.contextmanager
def variables_of(path: epath.Path) -> Iterator[dict[str, Any]]:
    """A MATLAB file's variables. Read them inside the block, so that a fault is blamed on the file."""
    import scipy.io

    try:
        yield scipy.io.loadmat(io.BytesIO(path.read_bytes()))
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Restore the official file.") from None
    except Exception as error:  # SciPy reports a damaged file through many types.
        raise UserError(f"Cannot read {path} ({error}). Restore the official file.") from error
