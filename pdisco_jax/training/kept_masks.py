"""A run keeps the masks that it was taught, so that a later round of teaching forgets no correction.

They lie in the run's folder and not in its model, each under the hash of its photo.
"""

import dataclasses
import functools
import io
import logging

import numpy as np
from etils import epath
from PIL import Image

from pdisco_jax.data.annotations.mask_pictures import read_mask
from pdisco_jax.data.annotations.mask_values import UNLABELLED
from pdisco_jax.data.dataset import SPLITS, Dataset
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.runtime.outputs import OutputFolder

log = logging.getLogger(__name__)

_OF_PARTS, _OF_OBJECTS = "taught_masks/parts", "taught_masks/objects"


def with_earlier_masks(dataset: Dataset, parent: PartModel, parent_run: epath.Path | None) -> Dataset:
    """Adds the masks that the parent was taught to the new ones. A new mask of the same photo wins."""
    if not dataset.taught or not _continues_parts(dataset, parent):
        return dataset
    files = _files(parent_run, _OF_PARTS)
    if not files and parent.refiner and parent.refiner.probe is None:
        log.warning(
            "The model to start from was taught, and those masks are missing: only a run's folder keeps "
            "them. Give them to --teach again, or what they corrected may be forgotten."
        )
    if not dataset.taught_parts:
        files |= _files(parent_run, _OF_OBJECTS)
    for example in dataset.taught:
        files.pop(example.image.digest, None)

    earlier = []
    for example in (example for split in SPLITS for example in getattr(dataset, split)):
        if file := files.pop(example.image.digest, None):
            read = functools.partial(_read, file, as_object=not dataset.taught_parts)
            earlier.append(dataclasses.replace(example, mask=None, taught_mask=read))
    if earlier:
        log.info("Keeping the masks of %d photos that %s was taught.", len(earlier), parent_run)
    if files:
        log.warning(
            "%d masks that %s was taught are left out: their photos are not in the data.",
            len(files),
            parent_run,
        )
    return dataclasses.replace(dataset, taught=[*dataset.taught, *earlier])


def keep_masks(
    out: OutputFolder, dataset: Dataset, parent: PartModel | None, parent_run: epath.Path | None
) -> None:
    """Writes the run's masks into its folder, with those of the parent's that still hold."""
    kinds = [_OF_OBJECTS, _OF_PARTS] if parent and _continues_parts(dataset, parent) else [_OF_OBJECTS]
    contents = {
        f"{kind}/{file.name}": file.read_bytes()
        for kind in kinds
        for file in _files(parent_run, kind).values()
    }
    kind = _OF_PARTS if dataset.taught_parts else _OF_OBJECTS
    for example in dataset.taught:
        assert example.taught_mask
        file = io.BytesIO()
        Image.fromarray(example.taught_mask()).save(file, "PNG")
        contents[f"{kind}/{example.image.digest}.png"] = file.getvalue()
    for kind in (_OF_OBJECTS, _OF_PARTS):
        for file in _files(out.path, kind).values():
            if f"{kind}/{file.name}" not in contents:  # from an attempt that reached no checkpoint
                out.remove(f"{kind}/{file.name}")
    for name, content in contents.items():
        out.write(name, content)


def _continues_parts(dataset: Dataset, parent: PartModel) -> bool:
    """Whether the parent's parts keep their numbers, as they do unless the masks define others."""
    return not dataset.taught_parts or dataset.taught_parts[: parent.num_parts] == parent.part_names


def _files(run: epath.Path | None, kind: str) -> dict[str, epath.Path]:
    """A run's masks of one kind, by the hash of their photo."""
    return {file.stem: file for file in sorted((run / kind).glob("*.png"))} if run else {}


def _read(file: epath.Path, as_object: bool) -> np.ndarray:
    mask = read_mask(file, str(file))
    return np.where(mask == UNLABELLED, mask, mask.clip(max=1)) if as_object else mask
