"""Predicts for files and folders, and writes a table, overlays and masks."""

import csv
import io
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from etils import epath
from PIL import Image
from scipy.special import softmax
from threadpoolctl import threadpool_limits

from pdisco_jax.data.listing import files_under, photos_among
from pdisco_jax.inference.predictor import PhotoOutputs, Predictor
from pdisco_jax.masks.pixels import FINEST, fitted
from pdisco_jax.report import overlays
from pdisco_jax.report.explanations import Evidence
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.escaping import csv_text
from pdisco_jax.runtime.files import as_path, is_output, mark_as_output, refuse_existing
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.runtime.progress import prefetch, progress_bar

log = logging.getLogger(__name__)

TABLE_FILE = "predictions.csv"
_PART_COLUMNS = ("presence", "x", "y", "area", "logit", "share")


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


# NumPy's idle BLAS threads spin, which takes cores from the model.
@threadpool_limits.wrap(1, "blas")
def predict_files(
    model: Predictor, photos: dict[epath.Path, str], out: epath.Path, pictures: bool = True
) -> list[epath.Path]:
    """Returns the photos that could not be read, after finishing the others."""
    kinds = ["overlay", "mask", *["explanation"] * model.explainer.head.parts_per_class]
    folders = [out / f"{kind}s" for kind in kinds if pictures]
    refuse_existing(*(folder for folder in folders if not is_output(folder)))
    target = OutputFolder(out)
    target.require_replaceable(
        [TABLE_FILE, *(_file_of(x, y) for x in kinds * pictures for y in photos.values())]
    )
    for folder in folders:
        mark_as_output(folder)
    unread = []

    def row(path: epath.Path, photo: PhotoOutputs | UserError) -> list[Any] | None:
        if isinstance(photo, UserError):
            log.error("%s", photo)
            unread.append(path)
            return None
        maps, evidence = photo.windows.join(photo.maps), model.explainer.evidence(photo.outputs)
        mask = photo.mask()
        files = _pictures(model, photo, mask, evidence, photos[path]) if pictures else {}
        for relative, content in files.items():
            target.write(relative, content)
        concepts = [csv_text("; ".join(evidence.concepts))] if evidence and model.concept_names else []
        described = _describe(model, photo, maps, mask)
        return [csv_text(str(path)), *described, *concepts, *map(csv_text, files or [""] * len(kinds))]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        table = csv.writer(text := io.StringIO())
        parts = [f"part{n}_{column}" for n in range(1, model.num_parts + 1) for column in _PART_COLUMNS]
        concepts = ["concepts"] * bool(model.concept_names)
        table.writerow(["path", "label", "probability", *parts, *concepts, *kinds])
        outputs = zip(photos, model.stream(photos, whole=True), strict=True)
        rows = prefetch((pool.submit(row, *pair) for pair in outputs), os.cpu_count() or 1)
        for future in progress_bar(rows, "Predicting", len(photos), "photo"):
            if cells := future.result():
                table.writerow(cells)
    target.write(TABLE_FILE, text.getvalue().encode())
    return unread


def _describe(model: Predictor, photo: PhotoOutputs, maps: np.ndarray, mask: Image.Image) -> list[str]:
    """The label, its probability, and each part's columns."""
    label, probability, scores = "", np.nan, [np.full(model.num_parts, np.nan)] * 2
    if photo.outputs.logits is not None:
        contributions = np.asarray(photo.outputs.contributions)
        best = (logits := contributions.sum(axis=0)).argmax()
        # A softmax ignores what all classes share, so a part's share is of the lead over the mean class.
        leads = contributions[:, best] - contributions.mean(axis=1)
        label, probability = model.class_names[best], softmax(logits)[best]
        scores = [contributions[:, best], leads / (leads.sum() or 1)]

    width, height = photo.windows.size
    small = mask.resize(fitted(mask.size, FINEST), Image.Resampling.NEAREST)
    x, y, areas = _centroids_and_areas(np.asarray(small), model.num_parts)
    columns = np.column_stack([maps[..., :-1].max(axis=(0, 1)), x * width, y * height, areas, *scores])
    return [csv_text(label), *("" if np.isnan(x) else f"{x:.6g}" for x in (probability, *columns.ravel()))]


def _file_of(kind: str, photo: str) -> str:
    """The photo's own suffix stays in the name, so that a.jpg and a.png do not collide."""
    return f"{kind}s/{photo}.{'png' if kind == 'mask' else 'jpg'}"


def _pictures(
    model: Predictor, photo: PhotoOutputs, mask: Image.Image, evidence: Evidence | None, name: str
) -> dict[str, bytes]:
    overlay = overlays.encoded(overlays.overlay(photo.windows.image, mask), "JPEG")
    whole = overlays.encoded(mask, "PNG")
    files = {_file_of("overlay", name): overlay, _file_of("mask", name): whole}
    if evidence:
        picture = model.explainer.picture(Image.fromarray(photo.windows.squares[0]), evidence)
        files[_file_of("explanation", name)] = overlays.encoded(picture, "JPEG")
    return files


def _centroids_and_areas(numbers: np.ndarray, parts: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As shares of the width, the height and the area. An absent part's centroid is NaN."""
    rows, columns = np.nonzero(numbers)
    part = numbers[rows, columns] - 1
    pixels = np.bincount(part, minlength=parts)
    x, y = (
        np.bincount(part, (index + 0.5) / side, parts) / np.where(pixels, pixels, np.nan)
        for index, side in zip((columns, rows), numbers.shape[::-1], strict=True)
    )
    return x, y, pixels / numbers.size
