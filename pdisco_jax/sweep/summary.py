"""Means and deviations over seeds."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from pdisco_jax.sweep.grid import Row, Section
from pdisco_jax.sweep.plan import Run
from pdisco_jax.sweep.records import Record


class Spread(NamedTuple):
    mean: float | None
    deviation: float | None  # the sample's, so it needs two seeds


@dataclasses.dataclass(frozen=True)
class Line:
    """One row at one K on one data set."""

    section: Section
    row: Row
    parts: int
    planned: int
    finished: list[Record]

    def score(self, metric: str) -> Spread:
        values = [(record.scores or {}).get(metric) for record in self.finished]
        return _spread([value for value in values if value is not None and math.isfinite(value)])

    def published(self, metric: str) -> float | None:
        return self.row.published.get(self.parts, {}).get(metric)

    @property
    def minutes(self) -> float | None:
        return _spread([record.seconds / 60 for record in self.finished]).mean


def summarise(runs: Sequence[Run]) -> list[Line]:
    lines = []
    for key, group in itertools.groupby(runs, lambda run: (run.section, run.row, run.parts)):
        seeds = [(run, Record.of(run)) for run in group]
        lines.append(Line(*key, len(seeds), [record for run, record in seeds if record.finishes(run)]))
    return lines


def _spread(values: Sequence[float]) -> Spread:
    return Spread(
        statistics.fmean(values) if values else None, statistics.stdev(values) if values[1:] else None
    )
