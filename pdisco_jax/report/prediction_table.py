"""The table and the COCO file that `predict` writes. docs/predicting.md explains each column."""

import decimal
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pdisco_jax.data.annotations.polygons import Json
from pdisco_jax.data.crops import Size
from pdisco_jax.masks.measures import Measures
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.results import PhotoResult
from pdisco_jax.report.explanations import Explainer
from pdisco_jax.runtime.escaping import valid_unicode

Cell = str | int | float | decimal.Decimal | None

_SCORE_COLUMNS = ("presence", "x", "y", "area", "logit", "share")  # of each part
_MEASURE_COLUMNS = ("name", "pixels", "colour")  # likewise


class CocoImage(NamedTuple):
    name: str
    size: Size
    shapes: dict[int, Json]  # by part


def picture_kinds(model: PartModel) -> list[str]:
    """The pictures that each photo gets. Each kind has a folder and a column."""
    return ["overlay", "mask", "explanation"] if model.network.head.parts_per_class else ["overlay", "mask"]


def table_headings(model: PartModel, lent: Sequence[str]) -> list[str]:
    """Our own headings, and then those `lent` by the user's table."""
    parts = range(1, model.num_parts + 1)
    headings = ["path", "label", "probability"]
    headings += [f"part{part}_{column}" for part in parts for column in _SCORE_COLUMNS]
    if model.network.head.concepts:
        headings.append("concepts")
    headings += [*picture_kinds(model), "flags"]
    headings += [f"part{part}_{column}" for part in parts for column in _MEASURE_COLUMNS]
    ours, taken = set(headings), {name.casefold() for name in (*headings, *lent)}
    for name in lent:
        if name.casefold() in ours:
            while name.casefold() in taken:
                name = f"given_{name}"
            taken.add(name.casefold())
        headings.append(name)
    return headings


def table_row(
    model: PartModel, result: PhotoResult, measures: Measures, files: Mapping[str, str], lent: Sequence[str]
) -> list[Cell]:
    """One photo's cells, but for its path.

    Args:
      model: which gave the result.
      result: the photo's.
      measures: of its mask.
      files: its pictures' names, by kind, if any were written.
      lent: its cells in the user's table.
    """
    found, explainer = result.main, Explainer.of(model)
    label, probability = "", np.nan
    logits = shares = np.full(model.num_parts, np.nan)
    if found.outputs.logits is not None:
        contributions = np.asarray(found.outputs.contributions)
        best = contributions.sum(axis=0).argmax()
        label = explainer.class_names[best]
        probability = model.calibration.probabilities(contributions.sum(axis=0))[best]
        logits = contributions[:, best]
        # A softmax ignores what all classes share, so a part's share is of the lead over the mean class.
        leads = logits - contributions.mean(axis=1)
        shares = leads / (leads.sum() or 1)
    maps, _ = found.crop.join(found.maps)
    presence = maps[..., :-1].max(axis=(0, 1))
    areas = measures.pixels / math.prod(result.example.image.size())
    scores = np.column_stack([presence, measures.centroids, areas, logits, shares]).ravel()

    row: list[Cell] = [label, *(None if np.isnan(x) else float(f"{x:.6g}") for x in (probability, *scores))]
    if model.network.head.concepts:
        evidence = explainer.evidence(found.outputs)
        row.append("; ".join(evidence.concepts) if evidence else "")
    row += [files.get(kind, "") for kind in picture_kinds(model)]
    row.append(" ".join(found.flags(model.calibration)))
    for name, pixels, colour in zip(
        model.part_names, measures.pixels.tolist(), measures.colours, strict=True
    ):
        row += [
            name,
            pixels,
            "" if np.isnan(colour).any() else f"#{bytes(colour.round().astype(np.uint8)).hex()}",
        ]
    # A negative number stays a number, and is not escaped as a formula would be.
    return row + [decimal.Decimal(cell) if re.fullmatch(r"-\d+(\.\d+)?", cell) else cell for cell in lent]


def coco_file(model: PartModel, photos: Sequence[CocoImage]) -> bytes:
    """The photos' masks as run lengths, with the parts as categories."""
    images: list[Json] = []
    annotations: list[Json] = []
    for number, (name, (width, height), shapes) in enumerate(photos, start=1):
        images.append({"id": number, "file_name": valid_unicode(name), "width": width, "height": height})
        for part, shape in shapes.items():
            annotations.append(
                {"id": len(annotations) + 1, "image_id": number, "category_id": part, "iscrowd": 0, **shape}
            )
    names = enumerate(model.part_names, start=1)
    # With these in `info`, `--teach` can follow changes to the categories, and later edits of the model.
    head_parts = model.parts.merged or tuple(range(1, model.num_parts + 1))
    coco = {
        "info": {
            "description": "Parts found by pdisco_jax",
            "head_parts": head_parts,
            "part_names": model.part_names,
        },
        "licenses": [],
        "categories": [{"id": number, "name": name, "supercategory": ""} for number, name in names],
        "images": images,
        "annotations": annotations,
    }
    return json.dumps(coco).encode()
