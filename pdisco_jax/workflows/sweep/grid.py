"""Reads a grid's TOML file. docs/sweeps.md describes the format."""

import dataclasses
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import pydantic

from pdisco_jax.config import files
from pdisco_jax.config.registry import search_in
from pdisco_jax.config.settings import flatten
from pdisco_jax.metrics.names import SCORES
from pdisco_jax.runtime.errors import UserError

BUNDLED = files.BUNDLED / "grids"

_ARROWS = {"higher": " ↑", "lower": " ↓", "": ""}
HEADINGS = {key: score.title + _ARROWS[score.better] for key, score in SCORES.items()}
_Name = Annotated[str, pydantic.Field(pattern=r"^[a-z0-9][a-z0-9_-]*$")]  # it names a folder


class _Level(pydantic.BaseModel, extra="forbid", strict=True):
    """What may stand at the top, in a data set, in a row, and in a row on a data set."""

    config: str = ""
    variants: list[str] = []
    parts: list[int] | None = None
    settings: dict[str, Any] = {}


class _RowOnDataset(_Level):
    published: dict[str, dict[str, float]] = {}  # by K, then by metric


class _RowTable(_Level):
    label: str = ""
    on: dict[str, _RowOnDataset] = {}


class _DatasetTable(_Level):
    label: str = ""
    folder: str = ""  # of its images, and its true masks, below the folder that --data gives
    masks: list[str] = []
    metrics: list[str] = pydantic.Field(min_length=1)


@dataclasses.dataclass(frozen=True)
class Row:
    """A row of the grid on one data set."""

    name: str
    label: str
    source: str  # a config and its variants, as `--config` takes them
    parts: list[int]  # empty for the config's own K
    common: dict[str, Any]  # settings that the grid or the data set gives all its rows
    settings: dict[str, Any]
    published: dict[str, dict[str, float]]


class Grid(_Level):
    title: str
    paper: str = ""  # where the published figures come from
    notes: list[str] = []
    seeds: list[int] = pydantic.Field([0], min_length=1)
    datasets: dict[_Name, _DatasetTable] = pydantic.Field(min_length=1)
    rows: dict[_Name, _RowTable] = pydantic.Field(min_length=1)
    path: Path

    def rows_on(self, dataset: str) -> list[Row]:
        require_known(self.datasets[dataset].metrics, HEADINGS, "the metrics")
        return [self._row(name, dataset) for name in self.rows]

    def _row(self, name: str, dataset: str) -> Row:
        row, where = self.rows[name], f"rows.{name}.on.{dataset}.published"
        require_known(row.on, self.datasets, f"the keys of rows.{name}.on")
        levels = self, self.datasets[dataset], row, (own := row.on.get(dataset, _RowOnDataset()))
        config, _, listed = next((x.config for x in reversed(levels) if x.config), "").partition(":")
        if not config:
            raise UserError(f"rows.{name} has no config for {dataset}. Give one in the row or the data set.")
        if config.endswith(".py"):
            config = str(self.path.parent / Path(config).expanduser())
        variants = ",".join([*filter(None, [listed]), *(x for level in levels for x in level.variants)])
        common = dict([*flatten(self.settings), *flatten(levels[1].settings)])
        settings = dict([*flatten(row.settings), *flatten(own.settings)])
        for key, proper in {"seed": "seeds", "model.num_parts": "parts"}.items():
            if key in common | settings:
                raise UserError(f"{key} is in the settings of rows.{name}. Write {proper} = [...] instead.")

        parts = next((x.parts for x in reversed(levels) if x.parts is not None), [])
        if own.published and not (self.paper and parts):
            raise UserError(f'{where} needs a source and a K. Add paper = "..." and parts = [...].')
        require_known(own.published, list(map(str, parts)), f"the keys of {where}")
        for figures in own.published.values():
            require_known(figures, self.datasets[dataset].metrics, f"the metrics of {where}")
        source = f"{config}:{variants}".removesuffix(":")
        return Row(name, row.label or name, source, parts, common, settings, own.published)


def load_grid(source: str) -> Grid:
    """Reads a .toml file, or the bundled grid of that name."""
    path = Path(source).expanduser() if source.endswith(".toml") else BUNDLED / f"{source}.toml"
    if not path.is_file():
        bundled = ", ".join(sorted(file.stem for file in BUNDLED.glob("*.toml")))
        raise UserError(f"There is no grid {source}. Give a .toml file or one of {bundled}.")
    search_in(str(path.parent.resolve()))
    try:
        written = tomllib.loads(path.read_text("utf-8-sig"))
        return Grid.model_validate({"title": path.stem, **written, "path": path})
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    except pydantic.ValidationError as error:
        faults = (f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.errors())
        raise UserError(f"{path}: {'; '.join(faults)}. See docs/sweeps.md.") from None


def require_known(names: Collection[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name not in known:
            raise UserError(f"There is no {name!r} among {what}. Choose from {', '.join(known)}.")
