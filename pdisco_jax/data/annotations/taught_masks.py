"""The masks that `--teach` gives: which photos they are of, and which parts they define."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Sequence

import numpy as np
from etils import epath

from pdisco_jax.data.annotations.mask_files import MaskSet
from pdisco_jax.data.annotations.mask_values import UNLABELLED, renumbered
from pdisco_jax.data.annotations.part_names import (
    KnownParts,
    default_name,
    default_number,
    renumbering,
    with_added_parts,
)
from pdisco_jax.data.annotations.true_masks import require_fitting_masks
from pdisco_jax.data.dataset import SPLITS, Dataset, Example
from pdisco_jax.data.folders.listing import files_under
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import as_path, is_output, read_json
from pdisco_jax.runtime.outputs import OutputFolder

log = logging.getLogger(__name__)

COCO_FILE = "annotations.json"  # beside the masks that `predict` writes
MAX_TAUGHT = 500


def with_taught_masks(
    dataset: Dataset, sources: Sequence[epath.PathLike], parent: KnownParts | None = None
) -> Dataset:
    """The data with its `taught` examples and `taught_parts`.

    Args:
      dataset: the photos.
      sources: files and folders of masks. Of the output of `predict`, only what was changed is taken.
      parent: the parts of the model that the run starts from, whose numbers the masks then get.
    """
    if not sources:
        return dataset
    paths, drawn_for = _changed_files(sources)
    categories = list(MaskSet(paths).numbers)
    if parent and not drawn_for and _name_parts_before_an_edit(categories, parent):
        drawn_for = KnownParts(tuple(_in_order(categories, ())))
    known = (drawn_for or parent or KnownParts()).names
    if categories and not set(categories) & set(known):  # other parts altogether
        known = ()
    names = _in_order(categories, known)
    examples = _with_masks(dataset, MaskSet(paths, names))

    counts = sum(np.bincount(x.mask().ravel(), minlength=256) for x in examples if x.mask)
    values = set(np.flatnonzero(counts).tolist())
    numbering, parts = _parts_of(values, names, known, are_named=bool(drawn_for or categories))
    if parts and known and drawn_for and parent:
        numbers = renumbering(drawn_for, parent, ", ".join(map(str, sources)))
        numbers, parts = with_added_parts(numbers, parts[len(known) :], parent.names)
        numbering[1 : len(numbers) + 1] = numbers

    taught = [
        dataclasses.replace(x, mask=None, taught_mask=functools.partial(renumbered, x.mask, numbering))
        for x in examples
        if x.mask
    ]
    return dataclasses.replace(dataset, taught=taught, taught_parts=parts)


def without_taught_in_scores(dataset: Dataset) -> Dataset:
    """The data with its taught photos taken out of the splits that are scored."""
    if len(dataset.taught) > MAX_TAUGHT:
        raise UserError(
            f"--teach takes masks for up to {MAX_TAUGHT} photos, and these are {len(dataset.taught):,}."
        )
    taught = {id(example.image) for example in dataset.taught}
    validation = [example for example in dataset.validation if id(example.image) not in taught]
    test = [example for example in dataset.test if id(example.image) not in taught]
    return dataclasses.replace(dataset, validation=validation, test=test)


def digest_of(sources: Sequence[str]) -> str:
    """Tells one set of mask files from another, to name a run."""
    digest = hashlib.sha256()
    for path in _changed_files(sources)[0]:
        if not path.exists():  # The run names it in its error.
            continue
        for file in files_under(path) if path.is_dir() else [path]:
            digest.update(file.name.encode(errors="replace") + file.read_bytes())
    return digest.hexdigest()


def _changed_files(sources: Sequence[epath.PathLike]) -> tuple[list[epath.Path], KnownParts | None]:
    """The sources, with any output of `predict` cut down to what was changed, and that output's parts."""
    paths: list[epath.Path] = []
    outputs: dict[KnownParts, epath.Path] = {}
    for source in map(as_path, sources):
        out = source.parent if source.name == "masks" else source
        if not is_output(out / "masks"):
            paths.append(source)
            continue
        ledger, files = OutputFolder(out), [*files_under(out / "masks"), *out.glob(COCO_FILE)]
        changed = [file for file in files if not ledger.is_ours(str(file.relative_to(out)))]
        if not changed:
            raise UserError(
                f"No mask in {out} was changed since `predict` wrote it, so there is nothing to learn. "
                "Correct some and save them in place, or copy those to teach as they are into another folder."
            )
        paths += changed
        if parts := _predicted_parts(ledger):
            outputs[parts] = out
    if len({parts.names for parts in outputs}) > 1:
        listed = " and ".join(map(str, outputs.values()))
        raise UserError(f"{listed} were predicted with different parts. Teach one of them at a time.")
    return paths, next(iter(outputs), None)


def _predicted_parts(output: OutputFolder) -> KnownParts | None:
    """The parts of the model that wrote this output of `predict`, if its COCO file still tells."""
    if not (output.path / COCO_FILE).exists():
        return None
    coco = read_json(output.path / COCO_FILE)
    info = coco.get("info", {})
    if "part_names" in info:
        return KnownParts(tuple(info["part_names"]), tuple(info["head_parts"]))
    if output.is_ours(COCO_FILE):  # Otherwise the categories may be the user's own.
        return KnownParts(tuple(category["name"] for category in coco["categories"]))
    return None


def _name_parts_before_an_edit(categories: Sequence[str], parent: KnownParts) -> bool:
    """Whether categories such as "part 8" are of the parent's head, and are no longer the parent's names."""
    return any(
        0 < (default_number(x) or 0) <= len(parent.merged) and x not in parent.names for x in categories
    )


def _with_masks(dataset: Dataset, masks: MaskSet) -> list[Example]:
    """The examples that have one of these masks, each with it as its `mask`."""
    examples = [example for split in SPLITS for example in getattr(dataset, split)]
    readers = masks.matched([example.name for example in examples])
    masked = [dataclasses.replace(x, mask=read) for x, read in zip(examples, readers, strict=True) if read]
    require_fitting_masks(masked)
    return masked


def _in_order(found: list[str], known: Sequence[str]) -> list[str]:
    """The known parts and then the new ones. With none known, a name like "part 3" keeps its number."""
    if known:
        return [*known, *(name for name in found if name not in known)]
    by_number = {number: name for name in found if (number := default_number(name)) and number < UNLABELLED}
    others = iter(name for name in found if name not in by_number.values())
    count = max(len(found), *by_number, 0)
    return [by_number.get(n) or next(others, default_name(n)) for n in range(1, count + 1)]


def _parts_of(
    values: set[int], names: list[str], known: Sequence[str], are_named: bool
) -> tuple[np.ndarray, tuple[str, ...]]:
    """What each of the 256 stored values means, and the parts' names, of which object masks have none."""
    drawn, numbering = sorted(values - {0, UNLABELLED}), np.arange(256, dtype=np.uint8)
    if not drawn:
        raise UserError("The masks to teach are empty. Draw the object or its parts in some.")
    if len(drawn) == 1 and are_named and drawn[0] <= len(known) and len(known) > 1:
        raise UserError(
            f"The masks to teach show only {known[drawn[0] - 1]}. Draw every part that a photo shows."
        )
    if len(drawn) < 2:
        numbering[drawn] = 1
        return numbering, ()
    parts = (*names, *map(default_name, range(len(names) + 1, drawn[-1] + 1)))
    if unseen := [name for n, name in enumerate(parts, start=1) if n not in drawn and n > len(known)]:
        log.warning("No mask to teach shows %s, which the model therefore cannot find.", some_of(unseen))
    return numbering, parts
