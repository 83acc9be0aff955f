"""Turns a grid and the command's options into runs, each with a checked config."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pdisco_jax.config import flatten
from pdisco_jax.config_files import load_config
from pdisco_jax.data.sources import NEED_NO_FOLDER
from pdisco_jax.errors import UserError
from pdisco_jax.files import absolute, as_path
from pdisco_jax.sweep.grid import Grid, Row, Section, require_known

_PARTS = "model.num_parts"


@dataclasses.dataclass(frozen=True)
class Run:
    section: Section
    row: Row
    settings: dict[str, Any]  # the whole config, by dotted key
    out: Path

    @property
    def parts(self) -> int:
        return self.settings[_PARTS]

    @property
    def name(self) -> str:
        return f"{self.section.name}/{self.row.name}_k{self.parts}_seed{self.settings['seed']}"

    @property
    def folder(self) -> Path:
        return self.out / self.name


def plan_runs(grid: Grid, out: Path, folders: Mapping[str, str], overrides: Mapping[str, str]) -> list[Run]:
    """Every run of the grid, in the tables' order."""
    for key, option in {"seed": "--seeds", "data.dir": "--data"}.items():
        if key in overrides:
            raise UserError(f"A sweep takes no --config.{key}. Use {option}.")
    runs = {}  # by name, so that a K or a seed that is listed twice runs once
    for section in grid.sections:
        folder = {"data.dir": folders[section.name]} if section.name in folders else {}
        for row in section.rows:
            for settings in _each_run(row, grid.seeds, {**folder, **overrides}):
                try:
                    run = Run(section, row, dict(flatten(load_config(row.source, settings))), out)
                except UserError as error:
                    raise UserError(f"Row {row.name} on {section.name}: {error}") from None
                runs[run.name] = run
    return list(runs.values())


def _each_run(row: Row, seeds: Sequence[int], overrides: dict[str, str]) -> Iterator[dict[str, Any]]:
    parts: Sequence[Any] = overrides[_PARTS].split(",") if _PARTS in overrides else row.parts
    for choice in [{_PARTS: k} for k in parts] or [{}]:
        for seed in seeds:
            yield row.settings | overrides | choice | {"seed": seed}


def select(runs: Sequence[Run], datasets: Sequence[str], rows: Sequence[str]) -> list[Run]:
    """Naming no data sets, or no rows, selects them all."""
    require_known(datasets, {run.section.name: run for run in runs}, "the grid's data sets")
    require_known(rows, {run.row.name: run for run in runs}, "the grid's rows")
    return [
        run
        for run in runs
        if (not datasets or run.section.name in datasets) and (not rows or run.row.name in rows)
    ]


def parse_folders(grid: Grid, given: Sequence[str]) -> dict[str, str]:
    """Each data set's folder, from `NAME=DIR`, or from `DIR` if the grid has one data set."""
    names, folders = [section.name for section in grid.sections], {}
    for text in given:
        name, equals, folder = text.partition("=")
        if not (equals and name in names):
            if len(names) > 1:
                raise UserError(f"Write --data {text} as NAME=DIR, where NAME is one of {', '.join(names)}.")
            name, folder = names[0], text
        if not folder:
            raise UserError(f"--data has no folder for {name}. Write --data {name}=DIR.")
        folders[name] = folder if _is_fetched(folder) else str(absolute(as_path(folder)))
    return folders


def require_data(run: Run) -> None:
    folder, name = run.settings["data.dir"], run.section.name
    if not folder and run.settings["data.name"] not in NEED_NO_FOLDER:
        raise UserError(
            f"The images of {name} cannot be downloaded. Give their folder with --data {name}=DIR."
        )
    if folder and not (_is_fetched(folder) or as_path(folder).is_dir()):
        raise UserError(f"There is no data folder {folder}. Give another with --data {name}=DIR.")


def _is_fetched(source: str) -> bool:
    return source in NEED_NO_FOLDER and not Path(source).exists()
