"""Writes a sweep's results as Markdown, LaTeX and CSV."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pdisco_jax.cells import csv_text, latex_text, markdown_text
from pdisco_jax.files import as_path, atomically
from pdisco_jax.sweep.grid import HEADINGS, Grid, Section
from pdisco_jax.sweep.plan import Run
from pdisco_jax.sweep.records import Record
from pdisco_jax.sweep.summary import Line, summarise

Cells = list[list[str]]  # the headings come first


def write_tables(grid: Grid, runs: Sequence[Run], overrides: Mapping[str, str], out: Path) -> str:
    """Returns the Markdown."""
    lines, notes = summarise(runs), _notes(grid, overrides)
    tables = [(x.label, _cells(x, [line for line in lines if line.section is x])) for x in grid.sections]
    metrics = list(dict.fromkeys(metric for section in grid.sections for metric in section.metrics))
    texts = {
        ".md": _markdown(grid.title, tables, notes),
        ".tex": _latex(grid.title, tables, notes),
        ".csv": _csv([_line_fields(line, metrics, grid.paper) for line in lines]),
        "_runs.csv": _csv([_run_fields(run, metrics) for run in runs]),
    }
    for ending, text in texts.items():
        with atomically(as_path(out / f"{grid.name}{ending}")) as draft:
            draft.write_bytes(text.encode(errors="surrogateescape"))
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
        notes.append(f"Every run had {', '.join(f'{key}={value}' for key, value in overrides.items())}.")
    return notes + grid.notes


def _cells(section: Section, lines: Sequence[Line]) -> Cells:
    columns = {"Method": [line.row.label for line in lines], "K": [str(line.parts) for line in lines]}
    for metric in section.metrics:
        columns[HEADINGS[metric]] = [_figure(*line.score(metric)) for line in lines]
        if any(published := [_figure(line.published(metric)) for line in lines]):
            columns[f"{HEADINGS[metric].rstrip(' ↑↓')} (paper)"] = published
    columns["Seeds"] = [f"{len(line.finished)} of {line.planned}" for line in lines]
    columns["Minutes"] = ["" if line.minutes is None else f"{line.minutes:.1f}" for line in lines]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _figure(*values: float | None) -> str:
    return " ± ".join(f"{value:.2f}" for value in values if value is not None)


def _markdown(title: str, tables: Sequence[tuple[str, Cells]], notes: Sequence[str]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    blocks = [f"# {markdown_text(title)}"]
    for label, cells in tables:
        headings, *rows = (line(markdown_text(cell) or "-" for cell in row) for row in cells)
        rule = line(["---", *["---:"] * (len(cells[0]) - 1)])
        blocks += [f"## {markdown_text(label)}", "\n".join([headings, rule, *rows])]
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
    fields: dict[str, Any] = {"dataset": line.section.name, "row": line.row.name, "label": line.row.label}
    fields |= {"k": line.parts, "seeds": len(line.finished), "minutes": line.minutes}
    for metric in metrics:
        fields[f"{metric}_mean"], fields[f"{metric}_std"] = line.score(metric)
        fields[f"{metric}_paper"] = line.published(metric)
    return fields | {"paper": paper if line.parts in line.row.published else None}


def _run_fields(run: Run, metrics: Sequence[str]) -> dict[str, Any]:
    record = Record.of(run)
    shown = record if not record.changes(run) else Record()
    fields = {"dataset": run.section.name, "row": run.row.name, "k": run.parts, "seed": run.settings["seed"]}
    fields |= {"state": record.state(run), "seconds": round(shown.seconds, 1) or None}
    return fields | {metric: (shown.scores or {}).get(metric) for metric in metrics}


def _csv(rows: Sequence[Mapping[str, Any]]) -> str:
    table = csv.writer(text := io.StringIO())
    table.writerow(rows[0])
    table.writerows([csv_text(x) if isinstance(x, str) else x for x in row.values()] for row in rows)
    return text.getvalue()
