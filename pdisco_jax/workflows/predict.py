"""Predicts for files and folders, and writes a table, overlays, masks and COCO annotations."""

import functools
import hashlib
import json
import logging
import math
import os
from collections.abc import Sequence

from etils import epath

from pdisco_jax.backbones.base import fingerprint, within
from pdisco_jax.data import workers
from pdisco_jax.data.annotations.taught_masks import COCO_FILE
from pdisco_jax.data.folders.label_tables import LabelTable
from pdisco_jax.data.folders.listing import files_under, photos_among
from pdisco_jax.data.images.files import DECODED_PIXELS, THREADS
from pdisco_jax.inference.predictor import Predictor
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.results import PhotoResult
from pdisco_jax.report import overlays
from pdisco_jax.report.explanations import Explainer
from pdisco_jax.report.photo_files import draw_and_measure
from pdisco_jax.report.prediction_table import (
    Cell,
    CocoImage,
    coco_file,
    picture_kinds,
    table_headings,
    table_row,
)
from pdisco_jax.runtime.devices import one_blas_thread
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.escaping import csv_bytes
from pdisco_jax.runtime.files import as_path, atomically, is_output, mark_as_output, refuse_existing
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.runtime.progress import with_progress
from pdisco_jax.runtime.threads import in_threads
from pdisco_jax.weights.model import all_weights, describe

log = logging.getLogger(__name__)

TABLE_FILE = "predictions.csv"
_MODEL_FILE = ".pdisco_model"  # says which model's outputs a folder holds
_PICTURE_FOLDERS = ("overlays", "masks", "explanations")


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
    predictor: Predictor,
    photos: dict[epath.Path, str],
    out: epath.Path,
    pictures: bool = True,
    tables: Sequence[epath.PathLike] = (),
    photo_column: str = "",
) -> list[epath.Path]:
    """Predicts, and writes the outputs.

    Args:
      predictor: the model.
      photos: from `find_photos`.
      out: the folder for the outputs.
      pictures: whether to write overlays, masks and the COCO file beside the table.
      tables: the user's own, whose columns are carried into ours.
      photo_column: the heading of the photos' names there, if it is in doubt.

    Returns:
      The photos that could not be read. The others are finished.
    """
    model, paths, names = predictor.model, list(photos), list(photos.values())
    kinds = picture_kinds(model) if pictures else []
    lent = LabelTable.read(tables, list(map(os.path.abspath, paths)), photo_column) if tables else None
    if lent:
        lent.log_matches()
    refuse_existing(*(out / f"{kind}s" for kind in kinds if not is_output(out / f"{kind}s")))
    target = OutputFolder(out)
    with target.locked():
        replaced = [TABLE_FILE, *(_file_of(kind, name) for kind in kinds for name in names)]
        target.require_replaceable([*replaced, COCO_FILE] if pictures else replaced)
        _remove_other_models_outputs(target, model, replaced)
        for kind in kinds:
            mark_as_output(out / f"{kind}s")

        results = predictor.runner.stream(paths, whole=True, skip_unreadable=True)
        lent_cells = [[row.get(x, "") for x in lent.headings] for row in lent.rows] if lent else None
        draw_mask = functools.partial(draw_and_measure, part_names=model.part_names, with_pictures=pictures)
        with workers.in_processes(draw_mask, workers.count_for_drawing(len(paths))) as draw_in_worker:

            def finish(result: PhotoResult) -> tuple[int, list[Cell], CocoImage] | None:
                """Draws and writes one photo's files, and gives its index, its row and its shapes."""
                index, size = result.example.index, result.example.image.size()
                with DECODED_PIXELS.reserve(math.prod(size)):
                    drawn = draw_in_worker(result)
                if drawn is None:
                    return None
                contents = drawn.pictures | (_explanation(model, result) if pictures else {})
                files = {kind: _file_of(kind, names[index]) for kind in contents}
                for kind, content in contents.items():
                    target.write(files[kind], content)
                cells = table_row(
                    model, result, drawn.measures, files, lent_cells[index] if lent_cells else []
                )
                return index, [str(paths[index]), *cells], CocoImage(names[index], size, drawn.shapes)

            finished = in_threads(finish, results, THREADS)
            done = [photo for photo in with_progress(finished, "Predicting", len(paths)) if photo]

        headings, rows = table_headings(model, lent.headings if lent else ()), [row for _, row, _ in done]
        if pictures:
            target.write(COCO_FILE, coco_file(model, [shapes for _, _, shapes in done]))
        target.write(TABLE_FILE, csv_bytes([headings, *rows]))

    if flagged := sum(bool(row[headings.index("flags")]) for row in rows):
        log.warning("%d of %d photos are flagged. See the table's `flags` column.", flagged, len(rows))
    read = {index for index, _, _ in done}
    return [path for index, path in enumerate(paths) if index not in read]


def _explanation(model: PartModel, result: PhotoResult) -> dict[str, bytes]:
    """The picture of the prototypes' evidence, for a model that has those."""
    explainer = Explainer.of(model)
    if evidence := explainer.evidence(result.main.outputs):
        return {"explanation": overlays.encoded(explainer.picture(result.square(), evidence), "JPEG")}
    return {}


def _remove_other_models_outputs(target: OutputFolder, model: PartModel, replaced: Sequence[str]) -> None:
    """Leaves no mask of one model beside the table of another, even if this call is killed half way."""
    # The backbone is slow to hash, and two models with the same head have the same one.
    weights = all_weights(model.replace(params=within("head", model.params)))
    identity = hashlib.sha256((json.dumps(describe(model)) + fingerprint(weights)).encode()).hexdigest()
    record = target.path / _MODEL_FILE
    if record.exists() and record.read_text() == identity:
        return
    folders = [target.path / name for name in _PICTURE_FOLDERS if is_output(target.path / name)]
    earlier = [str(file.relative_to(target.path)) for folder in folders for file in files_under(folder)]
    if not record.exists() and (others := set(earlier).difference(replaced)):
        raise UserError(
            f"{target.path} does not say which model made {some_of(others, 3)}. "
            "Move or delete those, or choose another --out."
        )
    if folders:  # Otherwise a file of that name is the user's own.
        earlier.insert(0, COCO_FILE)
    target.require_replaceable(earlier)  # A corrected mask is never deleted.
    if folders:
        log.info("Removing the outputs of another model from %s.", target.path)
    for name in (TABLE_FILE, *earlier):
        target.remove(name)
    with atomically(record) as draft:
        draft.write_text(identity)


def _file_of(kind: str, photo: str) -> str:
    """The photo's own suffix stays in the name, so that a.jpg and a.png do not collide."""
    return f"{kind}s/{photo}.{'png' if kind == 'mask' else 'jpg'}"
