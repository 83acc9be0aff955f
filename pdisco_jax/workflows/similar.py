"""Ranks photos by the cosine between one part's mean token and the same part's in a query photo."""

import logging
import os
from collections.abc import Sequence

import numpy as np
from etils import epath
from PIL import Image

from pdisco_jax.inference.predictor import PhotoOutputs, Predictor
from pdisco_jax.masks.pixels import photo_mask
from pdisco_jax.report import overlays
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.escaping import csv_bytes
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.runtime.progress import progress_bar
from pdisco_jax.weights.editing import part_number

log = logging.getLogger(__name__)

_TABLE_FILE, _PICTURE_FILE = "similar.csv", "similar.jpg"
_MOST_PICTURED = 99


def write_similar(
    model: Predictor,
    query: epath.Path,
    photos: Sequence[epath.Path],
    part: str | None,
    top: int,
    out: epath.Path,
) -> tuple[list[tuple[float, epath.Path]], list[epath.Path]]:
    """Returns the photos that show the part, the most similar first, and those that could not be read."""
    number = part_number(model.part_names, part) if part else 0
    name, target = model.part_names[number - 1] if number else "object", OutputFolder(out)
    target.require_replaceable([_TABLE_FILE, _PICTURE_FILE])

    def embedding(photo: PhotoOutputs) -> np.ndarray:
        if number:
            return photo.embeddings[number - 1]
        return photo.outputs.summary.object * (np.nan if np.isnan(photo.embeddings).all() else 1)

    if np.isnan(wanted := embedding(*model.outputs([query], whole=False))).any():
        raise UserError(f"The model finds no {name} in {query}. Choose another photo or part.")
    others = [path for path in photos if os.path.realpath(path) != os.path.realpath(query)]
    ranked, unread = [], []
    results = progress_bar(model.stream(others, whole=False), "Comparing", len(others), "photo")
    for path, photo in zip(others, results, strict=True):
        if isinstance(photo, UserError):
            log.error("%s", photo)
            unread.append(path)
        elif not np.isnan(similarity := float(embedding(photo) @ wanted)):
            ranked.append((similarity, path))
    ranked.sort(key=lambda entry: -entry[0])
    if lacking := len(others) - len(ranked) - len(unread):
        log.info("Skipping %d of %d photos, which show no %s.", lacking, len(others), name)

    rows = [[n, str(path), name, round(x, 4)] for n, (x, path) in enumerate(ranked, start=1)]
    target.write(_TABLE_FILE, csv_bytes([["rank", "path", "part", "similarity"], *rows]))
    best = ranked[: min(top, _MOST_PICTURED)]
    tiles = [
        _tile(photo, number) for photo in model.outputs([query, *(path for _, path in best)], whole=False)
    ]
    captions = [f"Query: {query.name}", *(f"{x:.2f}  {path.name}" for x, path in best)]
    legend = {n: x for n, x in enumerate(model.part_names, start=1) if number in (0, n)}
    target.write(
        _PICTURE_FILE,
        overlays.encoded(overlays.with_legend(overlays.gallery(tiles, captions), legend), "JPEG"),
    )
    log.info("The whole ranking is in %s, and a picture in %s.", out / _TABLE_FILE, out / _PICTURE_FILE)
    return ranked, unread


def _tile(photo: PhotoOutputs, part: int) -> Image.Image:
    tile = overlays.as_tile(Image.fromarray(photo.windows.squares[0]))
    mask = photo_mask(photo.maps[0], tile.size)
    return overlays.spotlight(tile, mask, part) if part else overlays.overlay(tile, mask)
