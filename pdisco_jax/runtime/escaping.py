"""Keeps a user's text as text in a CSV file, in Markdown and in LaTeX."""

import csv
import io
import re
from collections.abc import Iterable

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # which a preceding \\ would take as its own
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
    }
)


def valid_unicode(text: str) -> str:
    r"""A file's name may hold bytes that are not UTF-8. They are spelt out, as in \xe9."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def csv_text(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = valid_unicode(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    """A table in UTF-8. Give numbers as numbers, since text is escaped."""
    csv.writer(text := io.StringIO()).writerows(
        [csv_text(x) if isinstance(x, str) else x for x in row] for row in rows
    )
    return text.getvalue().encode()


def markdown_text(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]<>|~&$#]", r"\\\g<0>", _on_one_line(text))
    return re.sub(r"^(\d+(?=[.)]( |$))|(?=[-+]))", r"\1\\", escaped)  # or it would start a list


def latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _on_one_line(text).translate(_LATEX))  # two hyphens would make a dash


def _on_one_line(text: str) -> str:
    return " ".join(text.split())
