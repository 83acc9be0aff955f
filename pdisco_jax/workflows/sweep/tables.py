"""Writes a sweep's means and deviations over seeds as Markdown, LaTeX and CSV."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from pdisco_jax.runtime.escaping import csv_bytes, latex_text, markdown_text, valid_unicode
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.workflows.sweep.grid import HEADINGS, Grid, Row
from pdisco_jax.workflows.sweep.plan import Run
from pdisco_jax.workflows.sweep.records import Record

ENDINGS = (".md", ".tex", ".csv", "_runs.csv")  # of the tables' names
Cells = list[list[str]]  # the headings come first


class Spread(NamedTuple):
    mean: float | None
    deviation: float | None  # the sample's, so it needs two seeds


@dataclasses.dataclass(frozen=True)
class Line:
    """One row at one K on one data set."""

    dataset: str
    row: Row
    parts: int
    planned: int
    finished: list[Record]

    def score(self, metric: str) -> Spread:
        values = [(record.scores or {}).get(metric) for record in self.finished]
        return _spread([value for value in values if value is not None and math.isfinite(value)])

    def published(self, metric: str) -> float | None:
        return self.row.published.get(str(self.parts), {}).get(metric)

    @property
    def minutes(self) -> float | None:
        return _spread([record.seconds / 60 for record in self.finished]).mean


def summarise(runs: Sequence[Run]) -> list[Line]:
    lines = []
    for key, group in itertools.groupby(runs, lambda run: (run.dataset, run.row, run.parts)):
        seeds = [(run, Record.of(run)) for run in group]
        lines.append(Line(*key, len(seeds), [record for run, record in seeds if record.finishes(run)]))
    return lines


def _spread(values: Sequence[float]) -> Spread:
    deviation = statistics.stdev(values) if values[1:] else None
    return Spread(statistics.fmean(values) if values else None, deviation)


def write_tables(grid: Grid, runs: Sequence[Run], overrides: Mapping[str, str], out: OutputFolder) -> str:
    """Returns the Markdown."""
    lines, notes = summarise(runs), _notes(grid, overrides)
    tables = [
        (table.label or name, _cells(table.metrics, [line for line in lines if line.dataset == name]))
        for name, table in grid.datasets.items()
    ]
    metrics = list(dict.fromkeys(metric for table in grid.datasets.values() for metric in table.metrics))
    texts = {
        ".md": _markdown(grid.title, tables, notes),
        ".tex": _latex(grid.title, tables, notes),
        ".csv": _csv([_line_fields(line, metrics, grid.paper) for line in lines]),
        "_runs.csv": _csv([_run_fields(run, metrics) for run in runs]),
    }
    for ending, text in texts.items():
        out.write(grid.path.stem + ending, valid_unicode(text).encode())
    return texts[".md"]


def _notes(grid: Grid, overrides: Mapping[str, str]) -> list[str]:
    notes = [
        "Scores are means over the finished seeds, ± the sample standard deviation, under the default "
        "protocol. Minutes are a run's mean wall time."
    ]
    if grid.paper:
        notes.append(
            f"Columns marked (paper) are copied from {grid.paper}. They were not measured here, and follow "
            "their authors' protocol."
        )
    if overrides:
        given = ", ".join(f"{key}={value}" for key, value in overrides.items())
        notes.append(f"Where they apply, runs had {given}.")
    return notes + grid.notes


def _cells(metrics: Sequence[str], lines: Sequence[Line]) -> Cells:
    columns = {"Method": [line.row.label for line in lines], "K": [str(line.parts) for line in lines]}
    for metric in metrics:
        columns[HEADINGS[metric]] = [_figure(*line.score(metric)) for line in lines]
        if any(published := [_figure(line.published(metric)) for line in lines]):
            columns[f"{HEADINGS[metric].rstrip(' ↑↓')} (paper)"] = published
    columns["Seeds"] = [f"{len(line.finished)} of {line.planned}" for line in lines]
    columns["Minutes"] = ["" if line.minutes is None else f"{line.minutes:.1f}" for line in lines]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _figure(*values: float | None) -> str:
    return " ± ".join(f"{value:.2f}" for value in values if value is not None)


def _markdown(title: str, tables: Sequence[tuple[str, Cells]], notes: Sequence[str]) -> str:
    blocks = [f"# {markdown_text(title)}"]
    for label, cells in tables:
        texts = [[markdown_text(cell) or "-" for cell in row] for row in cells]
        table = tabulate(
            texts, "firstrow", "pipe", stralign="right", disable_numparse=True, colalign=["left"]
        )
        blocks += [f"## {markdown_text(label)}", table]
    return "\n\n".join([*blocks, *map(markdown_text, notes)]) + "\n"


def _latex(title: str, tables: Sequence[tuple[str, Cells]], notes: Sequence[str]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for label, cells in tables:
        headings, *rows = (" & ".join(latex_text(cell) or "--" for cell in row) + r" \\" for row in cells)
        lines += [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{latex_text(f'{title} ({label})')}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}",
            *(r"\toprule", headings, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            rf"\par\smallskip{{\footnotesize {latex_text(' '.join(notes))}\par}}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def _line_fields(line: Line, metrics: Sequence[str], paper: str) -> dict[str, Any]:
    fields: dict[str, Any] = {"dataset": line.dataset, "row": line.row.name, "label": line.row.label}
    fields |= {"k": line.parts, "seeds": len(line.finished), "minutes": line.minutes}
    for metric in metrics:
        fields[f"{metric}_mean"], fields[f"{metric}_std"] = line.score(metric)
        fields[f"{metric}_paper"] = line.published(metric)
    return fields | {"paper": paper if str(line.parts) in line.row.published else None}


def _run_fields(run: Run, metrics: Sequence[str]) -> dict[str, Any]:
    record = Record.of(run)
    shown = record if not record.changes(run) else Record()
    fields = {"dataset": run.dataset, "row": run.row.name, "k": run.parts, "seed": run.settings["seed"]}
    fields |= {"state": record.state(run), "seconds": round(shown.seconds, 1) or None}
    return fields | {metric: (shown.scores or {}).get(metric) for metric in metrics}


def _csv(rows: Sequence[Mapping[str, Any]]) -> str:
    return csv_bytes([rows[0], *(row.values() for row in rows)]).decode()
