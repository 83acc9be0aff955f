"""Predicts for files and folders, and writes a table, overlays, masks and COCO annotations."""

import decimal
import functools
import itertools
import json
import logging
import math
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from PIL import Image

from pdisco_jax.data import workers
from pdisco_jax.data.annotations.taught_masks import COCO_FILE
from pdisco_jax.data.folders.label_tables import LabelTable
from pdisco_jax.data.folders.listing import files_under, photos_among
from pdisco_jax.data.images.files import THREADS
from pdisco_jax.inference.predictor import PhotoOutputs, Predictor
from pdisco_jax.masks.measures import Measures
from pdisco_jax.report import overlays
from pdisco_jax.report.photo_files import PhotoFiles, photo_files
from pdisco_jax.runtime.devices import one_blas_thread
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.escaping import csv_bytes, valid_unicode
from pdisco_jax.runtime.files import as_path, is_output, mark_as_output, refuse_existing
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.runtime.progress import in_threads, progress_bar

log = logging.getLogger(__name__)

TABLE_FILE = "predictions.csv"
_PART_COLUMNS = ("presence", "x", "y", "area", "logit", "share")
_MEASURE_COLUMNS = ("name", "pixels", "colour")


def find_photos(sources: Sequence[str]) -> dict[epath.Path, str]:
    """Each photo once, with a name for its outputs: its path below the folder that all of them share."""
    paths = []
    for source in map(as_path, sources):
        if not source.exists():
            raise UserError(f"There is no file or folder {source}.")
        paths += photos_among(list(files_under(source))) if source.is_dir() else [source]
    if not paths:
        raise UserError(f"There are no photos in {', '.join(sources)}.")
    places = {os.path.abspath(path): path for path in paths}
    shared = os.path.commonpath([os.path.dirname(place) for place in places])
    return {path: os.path.relpath(place, shared) for place, path in places.items()}


def refuse_unread(unread: Sequence[epath.Path], total: int) -> None:
    if unread:
        raise UserError(f"{len(unread)} of {total} photos could not be read: {some_of(map(str, unread), 3)}.")


@one_blas_thread
def predict_files(
    model: Predictor,
    photos: dict[epath.Path, str],
    out: epath.Path,
    pictures: bool = True,
    tables: Sequence[epath.PathLike] = (),
) -> list[epath.Path]:
    """Returns the photos that could not be read, after finishing the others. `tables` lend their columns."""
    kinds = ["overlay", "mask", *["explanation"] * model.stored.head.parts_per_class]
    folders = [out / f"{kind}s" for kind in kinds if pictures]
    refuse_existing(*(folder for folder in folders if not is_output(folder)))
    target, files = OutputFolder(out), [_file_of(x, y) for x in kinds for y in photos.values()]
    target.require_replaceable([TABLE_FILE, *[COCO_FILE, *files] * pictures])
    lent = (
        LabelTable.read(tables, list(map(os.path.abspath, photos)))
        if tables
        else LabelTable("", [None] * len(photos), [])
    )
    for folder in folders:
        mark_as_output(folder)
    unread, lent_headings = [], lent.headings

    def finish(
        path: epath.Path, photo: Any, drawn: PhotoFiles | None, own: Any
    ) -> tuple[list[Any], Any] | None:
        if drawn is None:
            log.error("%s", photo)
            unread.append(path)
            return None
        measures, contents, evidence = drawn.measures, drawn.pictures, model.explainer.evidence(photo.outputs)
        if pictures and evidence:
            picture = model.explainer.picture(Image.fromarray(photo.windows.squares[0]), evidence)
            contents["explanation"] = overlays.encoded(picture, "JPEG")
        files = {_file_of(kind, photos[path]): content for kind, content in contents.items()}
        for relative, content in files.items():
            target.write(relative, content)
        concepts = ["; ".join(evidence.concepts)] if evidence and model.concept_names else []
        row = [str(path), *_scores(model, photo, measures), *concepts, *(files or [""] * len(kinds))]
        row += [" ".join(model.flags_of(photo)), *_measures(model, measures)]
        row += [_as_given((own or {}).get(heading, "")) for heading in lent_headings]
        return row, (photos[path], photo.windows.size, drawn.shapes)

    outputs, again = itertools.tee(model.stream(photos, whole=True))
    readable = (None if isinstance(x, UserError) else (x.windows, x.maps) for x in again)
    draw = functools.partial(photo_files, model.part_names, pictures)
    drawn = workers.mapped(draw, readable, workers.count_for_drawing(len(photos)))
    finished = in_threads(
        lambda each: finish(*each), zip(photos, outputs, drawn, lent.rows, strict=True), THREADS
    )
    done = list(filter(None, progress_bar(finished, "Predicting", len(photos), "photo")))
    if pictures:
        target.write(COCO_FILE, _coco([shapes for _, shapes in done], model.part_names))
    headings = [
        "path",
        "label",
        "probability",
        *_by_part(_PART_COLUMNS, model),
        *["concepts"] * bool(model.concept_names),
    ]
    headings += [*kinds, "flags", *_by_part(_MEASURE_COLUMNS, model)]
    flagged = sum(bool(row[headings.index("flags")]) for row, _ in done)
    headings += [f"given_{x}" if x.casefold() in headings else x for x in lent_headings]
    target.write(TABLE_FILE, csv_bytes([headings, *(row for row, _ in done)]))
    if flagged:
        log.warning("%d of %d photos are flagged. See the table's `flags` column.", flagged, len(done))
    return unread


def _by_part(columns: Sequence[str], model: Predictor) -> list[str]:
    return [f"part{n}_{column}" for n in range(1, model.num_parts + 1) for column in columns]


def _scores(model: Predictor, photo: PhotoOutputs, measures: Measures) -> list[Any]:
    """The label, its probability, and each part's `_PART_COLUMNS`."""
    label, probability, scores = "", np.nan, [np.full(model.num_parts, np.nan)] * 2
    if photo.outputs.logits is not None:
        contributions = np.asarray(photo.outputs.contributions)
        best = (logits := contributions.sum(axis=0)).argmax()
        # A softmax ignores what all classes share, so a part's share is of the lead over the mean class.
        leads = contributions[:, best] - contributions.mean(axis=1)
        label, probability = model.class_names[best], model.stored.trust.probabilities(logits)[best]
        scores = [contributions[:, best], leads / (leads.sum() or 1)]
    presence, areas = (
        photo.windows.join(photo.maps)[..., :-1].max(axis=(0, 1)),
        measures.pixels / math.prod(photo.windows.size),
    )
    columns = np.column_stack([presence, measures.centroids, areas, *scores])
    return [label, *(None if np.isnan(x) else float(f"{x:.6g}") for x in (probability, *columns.ravel()))]


def _measures(model: Predictor, measures: Measures) -> list[Any]:
    colours = [
        "" if np.isnan(x).any() else "#" + bytes(x.round().astype(np.uint8)).hex() for x in measures.colours
    ]
    return [
        cell
        for part in zip(model.part_names, measures.pixels.tolist(), colours, strict=True)
        for cell in part
    ]


def _as_given(cell: str) -> Any:
    """A negative number stays a number, and is not escaped as a formula would be."""
    return decimal.Decimal(cell) if re.fullmatch(r"-\d+(\.\d+)?", cell) else cell


def _coco(photos: Sequence[Any], part_names: Sequence[str]) -> bytes:
    images, annotations = [], list[dict[str, Any]]()
    for number, (name, (width, height), parts) in enumerate(photos, start=1):
        images.append({"id": number, "file_name": valid_unicode(name), "width": width, "height": height})
        for part, shape in parts.items():
            annotations.append(
                {"id": len(annotations) + 1, "image_id": number, "category_id": part, "iscrowd": 0, **shape}
            )
    categories = [{"id": n, "name": name, "supercategory": ""} for n, name in enumerate(part_names, start=1)]
    about = {"info": {"description": "Parts found by pdisco_jax"}, "licenses": []}
    return json.dumps(
        about | {"categories": categories, "images": images, "annotations": annotations}
    ).encode()


def _file_of(kind: str, photo: str) -> str:
    """The photo's own suffix stays in the name, so that a.jpg and a.png do not collide."""
    return f"{kind}s/{photo}.{'png' if kind == 'mask' else 'jpg'}"
