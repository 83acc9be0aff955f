"""The masks that `--teach` gives: which photos they are of, and which parts they define."""

import dataclasses
import functools
import hashlib
import logging
import re
from collections.abc import Sequence

import numpy as np
from etils import epath

from pdisco_jax.data.annotations.coloured_masks import UNLABELLED
from pdisco_jax.data.annotations.true_masks import MaskSet, Reader, require_fitting_masks
from pdisco_jax.data.dataset import SPLITS, Dataset, Example
from pdisco_jax.data.folders.listing import files_under
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import as_path, is_output, read_json
from pdisco_jax.runtime.outputs import OutputFolder

log = logging.getLogger(__name__)

COCO_FILE = "annotations.json"  # beside the masks that `predict` writes
MAX_LESSONS = 500
_MOST_UNNAMED = 64  # values in PNG masks. More are the grey edges of a soft brush


def default_name(number: int) -> str:
    return f"part {number}"


def with_lessons(dataset: Dataset, sources: Sequence[epath.PathLike], known: Sequence[str] = ()) -> Dataset:
    """The data with its taught masks. `known` are the parts of a model that the run starts from."""
    if not sources:
        return dataset
    paths, printed = _corrections_among(list(map(as_path, sources)))
    categories = list(MaskSet(paths).numbers)
    known = known or printed
    if categories and not set(categories) & set(known):  # other parts altogether
        known = ()
    masks = MaskSet(paths, names := _in_order(categories, known))
    examples = [example for split in SPLITS for example in getattr(dataset, split)]
    found = masks.matched([example.name for example in examples])
    used = set(found)
    if strays := [name for name, read in masks.masks if read not in used]:
        log.warning(
            "Passing over %d masks whose photos are not in the data: %s.", len(strays), some_of(strays, 3)
        )
    lessons = [dataclasses.replace(x, mask=read) for x, read in zip(examples, found, strict=True) if read]
    require_fitting_masks(lessons)
    values = {
        value for x in lessons if x.mask for value in np.flatnonzero(np.bincount(x.mask().ravel())).tolist()
    }
    numbering, parts = _parts_of(values, names, known, are_named=bool(printed or categories))
    taught = [
        dataclasses.replace(x, mask=None, taught=functools.partial(_renumbered, x.mask, numbering))
        for x in lessons
    ]
    return dataclasses.replace(dataset, lessons=taught, taught_parts=parts)


def without_lessons_in_scores(dataset: Dataset) -> Dataset:
    if (count := len(dataset.lessons)) > MAX_LESSONS:
        raise UserError(f"--teach takes masks for up to {MAX_LESSONS} photos, and these are {count:,}.")
    taught = {id(example.image) for example in dataset.lessons}

    def others(examples: Sequence[Example]) -> list[Example]:
        return [example for example in examples if id(example.image) not in taught]

    return dataclasses.replace(dataset, validation=others(dataset.validation), test=others(dataset.test))


def digest_of(sources: Sequence[str]) -> str:
    """Tells one set of mask files from another, to name a run."""
    paths = _corrections_among(list(map(as_path, sources)))[0]
    files = [
        file for path in paths if path.exists() for file in (files_under(path) if path.is_dir() else [path])
    ]
    return hashlib.sha256(
        b"".join(file.name.encode(errors="replace") + file.read_bytes() for file in files)
    ).hexdigest()


def _corrections_among(sources: list[epath.Path]) -> tuple[list[epath.Path], list[str]]:
    """The sources, with the output of `predict` cut down to what was edited, and that output's part names."""
    paths, names = [], []
    for source in sources:
        out = source.parent if source.name == "masks" else source
        if not is_output(out / "masks"):
            paths.append(source)
            continue
        ledger, files = OutputFolder(out), [*files_under(out / "masks"), *out.glob(COCO_FILE)]
        paths += [file for file in files if not ledger.is_ours(str(file.relative_to(out)))] or [out / "masks"]
        if (out / COCO_FILE).exists():
            names = [category["name"] for category in read_json(out / COCO_FILE)["categories"]]
    return paths, names


def _in_order(found: list[str], known: Sequence[str]) -> list[str]:
    """The known parts and then the new ones. With none known, a name like "part 3" keeps its number."""
    if known:
        return [*known, *(name for name in found if name not in known)]
    numbered = {int(x[1]): name for name in found if (x := re.fullmatch(r"part ([1-9]\d?)", name))}
    others = iter(name for name in found if name not in numbered.values())
    count = max(len(found), *numbered, 0)
    return [numbered.get(n) or next(others, default_name(n)) for n in range(1, count + 1)]


def _parts_of(
    values: set[int], names: list[str], known: Sequence[str], are_named: bool
) -> tuple[np.ndarray, tuple[str, ...]]:
    """What each stored value means, and the parts' names, of which object masks have none."""
    drawn, numbering = sorted(values - {0, UNLABELLED}), np.arange(256, dtype=np.uint8)
    if not values - {0}:
        raise UserError("The masks to teach are empty. Draw the object or its parts in some.")
    if len(drawn) == 1 and are_named and drawn[0] <= len(known) and len(known) > 1:
        raise UserError(
            f"The masks to teach show only {known[drawn[0] - 1]}. Draw every part that a photo shows."
        )
    if len(drawn) < 2:
        numbering[drawn or UNLABELLED] = 1
        return numbering, ()
    if not are_named and len(drawn) > _MOST_UNNAMED:
        raise UserError(f"The masks to teach have {len(drawn)} values. Save them with hard edges.")
    if not are_named and drawn[-1] > max(_MOST_UNNAMED, len(known)):  # grey levels, and not part numbers
        numbering[drawn], drawn = np.arange(1, len(drawn) + 1), list(range(1, len(drawn) + 1))
    parts = (*names, *map(default_name, range(len(names) + 1, drawn[-1] + 1)))
    if unseen := [name for n, name in enumerate(parts, start=1) if n not in drawn and n > len(known)]:
        log.warning("No mask to teach shows %s, which the model therefore cannot find.", some_of(unseen))
    return numbering, parts


def _renumbered(read: Reader | None, numbering: np.ndarray) -> np.ndarray:
    assert read
    return numbering[read()]
