"""Ranks photos by the cosine between one part's mean token and the same part's in a query photo."""

import functools
import logging
import os
from collections.abc import Sequence

import numpy as np
from etils import epath

from pdisco_jax.inference.predictor import Predictor
from pdisco_jax.pipeline.results import PhotoResult
from pdisco_jax.report import overlays
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.escaping import csv_bytes
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.runtime.progress import with_progress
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
    """Ranks photos, and writes the ranking and a picture of the best.

    Args:
      model: finds the parts.
      query: the photo to compare with.
      photos: those to rank.
      part: its name or number, or None for the whole object.
      top: how many to picture.
      out: the folder for the two files.

    Returns:
      The photos that show the part with their similarities, the best first, and those that could not be read.
    """
    number = part_number(model.part_names, part) if part else 0
    name = model.part_names[number - 1] if number else "object"
    target = OutputFolder(out)
    target.require_replaceable([_TABLE_FILE, _PICTURE_FILE])

    stream = functools.partial(model.runner.stream, intensity=model.runner.intensity_for([query, *photos]))
    (result,) = stream([query])
    wanted = _embedding(result, number)
    if wanted is None:
        raise UserError(f"The model finds no {name} in {query}. Choose another photo or part.")
    others = [path for path in photos if os.path.realpath(path) != os.path.realpath(query)]
    ranked, read = [], set()
    for result in with_progress(stream(others, skip_unreadable=True), "Comparing", len(others)):
        read.add(result.example.index)
        embedding = _embedding(result, number)
        if embedding is not None:
            ranked.append((float(embedding @ wanted), others[result.example.index]))
    ranked.sort(key=lambda entry: -entry[0])
    if len(ranked) < len(read):
        log.info("Skipping %d of %d photos, which show no %s.", len(read) - len(ranked), len(others), name)

    rows = [[rank, str(path), name, round(x, 4)] for rank, (x, path) in enumerate(ranked, start=1)]
    target.write(_TABLE_FILE, csv_bytes([["rank", "path", "part", "similarity"], *rows]))
    best = ranked[: min(top, _MOST_PICTURED)]
    tiles = map(overlays.tile_of, stream([query, *(path for _, path in best)]))
    pictures = [overlays.spotlight(*tile, number) if number else overlays.overlay(*tile) for tile in tiles]
    captions = [f"Query: {query.name}", *(f"{similarity:.2f}  {path.name}" for similarity, path in best)]
    legend = {number: name} if number else dict(enumerate(model.part_names, start=1))
    sheet = overlays.with_legend(overlays.gallery(pictures, captions), legend)
    target.write(_PICTURE_FILE, overlays.encoded(sheet, "JPEG"))
    log.info("The whole ranking is in %s, and a picture in %s.", out / _TABLE_FILE, out / _PICTURE_FILE)
    return ranked, [path for index, path in enumerate(others) if index not in read]


def _embedding(result: PhotoResult, part: int) -> np.ndarray | None:
    """The unit mean token of a part, or of the whole object for 0, if the photo shows it."""
    embeddings = result.main.embeddings
    shows = ~np.isnan(embeddings).any(axis=1)
    if part:
        return embeddings[part - 1] if shows[part - 1] else None
    return np.asarray(result.main.summary.object) if shows.any() else None
