"""A run's history as lines in a unit square, for the report's charts."""

import contextlib
import json
from typing import NamedTuple

import numpy as np
from etils import epath

HISTORY_FILE = "history.jsonl"

_TITLES = {
    "loss/total": "Total loss",
    "loss/classification": "Classification loss",
    "loss/equivariance": "Equivariance loss",
    "train/top1": "Training top-1, %",
    "validation/top1": "Validation top-1, %",
    "validation/nmi": "Validation NMI, %",
}
_MAX_POINTS = 300


class Curve(NamedTuple):
    title: str
    points: str  # for an SVG polyline, 100 wide and 100 high
    low: float
    high: float
    last: float
    epochs: float


def read_history(run: epath.Path) -> list[dict[str, float]]:
    path = run / HISTORY_FILE
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # a kill can leave half a line, and a power cut zeros
            rows.append(json.loads(line.rpartition(b"\0")[2]))
    return [row for row in rows if isinstance(row, dict) and {"step", "epoch"} <= row.keys()]


def read_curves(run: epath.Path) -> list[Curve]:
    rows = read_history(run)
    series = {title: [(x["epoch"], x[key]) for x in rows if key in x] for key, title in _TITLES.items()}
    return [_curve(title, np.array(points)) for title, points in series.items() if len(points) > 1]


def _curve(title: str, points: np.ndarray) -> Curve:
    means = [chunk.mean(axis=0) for chunk in np.array_split(points, min(len(points), _MAX_POINTS))]
    epochs, values = np.transpose(means)
    low, high = min(values.min(), 0), 100 if title.endswith("%") else max(values.max(), 1e-9)
    x, y = 100 * epochs / points[-1, 0], 100 * (high - values) / (high - low)
    line = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x, y, strict=True))
    return Curve(title, line, low, high, values[-1], points[-1, 0])
