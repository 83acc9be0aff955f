"""Turns a grid and the command's options into runs, each with a checked config."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pdisco_jax.config import Config
from pdisco_jax.config.files import each_num_parts, get_config, unchecked_config
from pdisco_jax.config.settings import flatten
from pdisco_jax.data.sources import NEED_NO_FOLDER, is_named
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import absolute, as_path
from pdisco_jax.workflows.sweep.grid import Grid, Row, require_known


@dataclasses.dataclass(frozen=True)
class Run:
    dataset: str
    row: Row
    config: Config
    out: Path

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return dict(flatten(self.config))

    @property
    def parts(self) -> int:
        return self.config.model.num_parts

    @property
    def name(self) -> str:
        return f"{self.dataset}/{self.row.name}_k{self.parts}_seed{self.config.seed}"

    @property
    def folder(self) -> Path:
        return self.out / self.name


def plan_runs(grid: Grid, out: Path, folders: Mapping[str, str], overrides: Mapping[str, str]) -> list[Run]:
    """Every run of the grid, in the tables' order."""
    for key, option in {"seed": "--seeds", "data.dir": "--data"}.items():
        if key in overrides:
            raise UserError(f"A sweep takes no --config.{key}. Use {option}.")
    runs = {}  # by name, so that a K or a seed that is listed twice runs once
    idle, used = dict[str, str](), set[str]()
    for dataset in grid.datasets:
        given = {**overrides, **(_data(grid, dataset, folders[dataset]) if dataset in folders else {})}
        for row in grid.rows_on(dataset):
            try:
                settings = row.common | row.settings | given
                common = (row.common.keys() - row.settings.keys()) | given.keys()
                skipped = _idle_among(settings, common, row.source)
                idle, used = idle | skipped, used | settings.keys() - skipped.keys()
                kept = {key: value for key, value in settings.items() if key not in skipped}
                each = [{"model.num_parts": k} | kept for k in row.parts] or [kept]
                for one, seed in itertools.product([x for y in each for x in each_num_parts(y)], grid.seeds):
                    run = Run(dataset, row, get_config(row.source, one, seed=seed), out)
                    runs[run.name] = run
            except UserError as error:
                raise UserError(f"Row {row.name} on {dataset}: {error}") from None
    if everywhere := idle.keys() - used:
        raise UserError(idle[min(everywhere)])
    return list(runs.values())


def _data(grid: Grid, dataset: str, root: str) -> dict[str, str]:
    table = grid.datasets[dataset]
    masks = {"data.masks": "\n".join(f"{root}/{path}" for path in table.masks)} if table.masks else {}
    return {"data.dir": f"{root}/{table.folder}" if table.folder else root, **masks}


def _idle_among(settings: Mapping[str, Any], common: set[str], source: str) -> dict[str, str]:
    """The settings meant for all rows that this row's run cannot use, each with its refusal."""
    config = unchecked_config(source, {key: x for key, x in settings.items() if key == "method"})
    foreign = {key: config.why_unknown(key) for key in common - config.declared().keys() - {"method"}}
    config.override(each_num_parts({key: x for key, x in settings.items() if key not in foreign})[0])
    unused = config.unused().items()
    return foreign | {key: f"{key} can change nothing: {why}." for key, why in unused if key in common}


def select(runs: Sequence[Run], datasets: Sequence[str], rows: Sequence[str]) -> list[Run]:
    """Naming no data sets, or no rows, selects them all."""
    require_known(datasets, {run.dataset: run for run in runs}, "the grid's data sets")
    require_known(rows, {run.row.name: run for run in runs}, "the grid's rows")
    in_datasets = [run for run in runs if not datasets or run.dataset in datasets]
    return [run for run in in_datasets if not rows or run.row.name in rows]


def parse_folders(grid: Grid, given: Sequence[str]) -> dict[str, str]:
    """Each data set's folder, from `NAME=DIR`, or from one `DIR` that serves all of the grid's."""
    names, folders = [*grid.datasets], dict[str, str]()
    for text in given:
        name, equals, folder = text.partition("=")
        chosen = [name]
        if not (equals and name in names):
            if len(names) > 1 and not all(table.folder for table in grid.datasets.values()):
                raise UserError(f"Write --data {text} as NAME=DIR, where NAME is one of {', '.join(names)}.")
            chosen, folder = names, text
        if not folder:
            raise UserError(f"--data has no folder for {name}. Write --data {name}=DIR.")
        folders |= dict.fromkeys(chosen, folder if is_named(folder) else str(absolute(as_path(folder))))
    return folders


def require_data(run: Run) -> None:
    folder, name = run.settings["data.dir"], run.dataset
    if not folder and run.settings["data.name"] not in NEED_NO_FOLDER:
        raise UserError(f"{name} cannot be downloaded. Give its folder with --data {name}=DIR.")
    if folder and not (is_named(folder) or as_path(folder).is_dir()):
        raise UserError(f"There is no data folder {folder}. Give another with --data {name}=DIR.")
