"""Reads a grid's TOML file. docs/sweeps.md describes the format."""

import dataclasses
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pdisco_jax import config_files
from pdisco_jax.config import flatten
from pdisco_jax.errors import UserError
from pdisco_jax.metrics.names import TITLES

BUNDLED = config_files.BUNDLED / "grids"

_BETTER = {"keypoint_error": " ↓", "map_entropy": ""}
HEADINGS = {key: title + _BETTER.get(key, " ↑") for key, title in TITLES.items()}

# What each kind of TOML table may hold. A list is written as the type of its items.
_RECIPE: dict[str, Any] = {"config": str, "variants": [str], "parts": [int], "settings": dict}
_GRID = _RECIPE | {"title": str, "paper": str, "notes": [str], "seeds": [int], "datasets": dict, "rows": dict}
_DATASET = _RECIPE | {"label": str, "metrics": [str]}
_ROW = _RECIPE | {"label": str, "on": dict}
_ROW_ON_DATASET = _RECIPE | {"published": dict}
_KINDS = {str: "text", int: "whole numbers", float: "a number", dict: "a table"}


@dataclasses.dataclass(frozen=True)
class Row:
    """A row of the grid on one data set."""

    name: str
    label: str
    source: str  # a config and its variants, as `--config` takes them
    parts: list[int]  # empty for the config's own K
    settings: dict[str, Any]
    published: dict[int, dict[str, float]]  # by K, then by metric


@dataclasses.dataclass(frozen=True)
class Section:
    """A data set, which gets a table of its own."""

    name: str
    label: str
    metrics: list[str]
    rows: list[Row]


@dataclasses.dataclass(frozen=True)
class Grid:
    name: str
    title: str
    paper: str  # where the published figures come from
    notes: list[str]
    seeds: list[int]
    sections: list[Section]


def load_grid(source: str) -> Grid:
    """Reads a .toml file, or the bundled grid of that name."""
    path = Path(source).expanduser() if source.endswith(".toml") else BUNDLED / f"{source}.toml"
    if not path.is_file():
        bundled = ", ".join(sorted(file.stem for file in BUNDLED.glob("*.toml")))
        raise UserError(f"There is no grid {source}. Give a .toml file or one of {bundled}.")
    try:
        return _grid(tomllib.loads(path.read_text("utf-8-sig")), path)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def require_known(names: Collection[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            raise UserError(f"There is no {name!r} among {what}. Choose from {', '.join(known)}.")


def _grid(top: dict[str, Any], path: Path) -> Grid:
    _check(top, _GRID, "the grid")
    datasets, rows = _named(top, "datasets", _DATASET), _named(top, "rows", _ROW)
    for name, row in rows.items():
        _check(row.get("on", {}), dict.fromkeys(datasets, dict), f"rows.{name}.on")
    sections = []
    for name, dataset in datasets.items():
        if not (metrics := dataset.get("metrics")):
            raise UserError(f'datasets.{name} has no metrics. Add some, such as metrics = ["top1"].')
        require_known(metrics, HEADINGS, "the metrics")
        section_rows = [_row(top, name, row, path.parent) for row in rows]
        sections.append(Section(name, dataset.get("label", name), metrics, section_rows))
    if "paper" not in top and any(row.published for section in sections for row in section.rows):
        raise UserError('The published figures have no source. Add paper = "..." at the top.')
    title, seeds = top.get("title", path.stem), top.get("seeds") or [0]
    return Grid(path.stem, title, top.get("paper", ""), top.get("notes", []), seeds, sections)


def _row(top: dict[str, Any], dataset: str, name: str, folder: Path) -> Row:
    row, where = top["rows"][name], f"rows.{name}.on.{dataset}"
    _check(own := row.get("on", {}).get(dataset, {}), _ROW_ON_DATASET, where)
    levels = top, top["datasets"][dataset], row, own
    latest = {key: value for level in levels for key, value in level.items()}
    if "config" not in latest:
        raise UserError(f"rows.{name} has no config for {dataset}. Give one in the row or the data set.")
    config, _, listed = latest["config"].partition(":")
    if config.endswith(".py"):
        config = str(folder / Path(config).expanduser())
    variants = [*filter(None, [listed]), *(x for level in levels for x in level.get("variants", []))]
    settings = {key: value for level in levels for key, value in flatten(level.get("settings", {}))}
    for key, proper in {"seed": "seeds", "model.num_parts": "parts"}.items():
        if key in settings:
            raise UserError(f"{key} is among the settings of rows.{name}. Write {proper} = [...] instead.")

    parts, published = latest.get("parts", []), own.get("published", {})
    if published and not parts:
        raise UserError(f"{where} has published figures, so it needs its K. Add parts = [...].")
    _check(published, dict.fromkeys(map(str, parts), dict), f"{where}.published")
    for k, figures in published.items():
        _check(figures, dict.fromkeys(latest["metrics"], float), f"{where}.published.{k}")
    source = f"{config}:{','.join(variants)}".removesuffix(":")
    return Row(
        name, row.get("label", name), source, parts, settings, {int(k): published[k] for k in published}
    )


def _named(top: dict[str, Any], key: str, kinds: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    if not (tables := top.get(key)):
        raise UserError(f"The grid has no {key}. Add a [{key}.NAME] table.")
    _check(tables, dict.fromkeys(tables, dict), key)
    for name, table in tables.items():
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):  # it names a folder
            raise UserError(f"{name!r} cannot name one of the {key}. Use a-z, 0-9, _ and -, and add a label.")
        _check(table, kinds, f"{key}.{name}")
    return tables


def _check(table: Mapping[str, Any], kinds: Mapping[str, Any], where: str) -> None:
    require_known(table, kinds, f"the keys of {where}")
    for key, value in table.items():
        kind = kinds[key]
        if isinstance(kind, list):
            if not (isinstance(value, list) and all(type(item) is kind[0] for item in value)):
                raise UserError(f"{key} in {where} is {value!r}. It must be a list of {_KINDS[kind[0]]}.")
        elif type(value) is not kind and (type(value), kind) != (int, float):
            raise UserError(f"{key} in {where} is {value!r}. It must be {_KINDS[kind]}.")
