"""Finds the masks that lie among a folder's photos, so that none is taken for a photo or for a class."""

import collections
import logging
import re

from pdisco_jax.data.folders.layouts import AS_CLASSES, Path
from pdisco_jax.data.folders.names import Name
from pdisco_jax.data.images.photos import Photo
from pdisco_jax.data.images.scans import scan
from pdisco_jax.runtime.errors import UserError, some_of

log = logging.getLogger(__name__)


def without_masks(files: dict[Path, Photo], is_sure: bool) -> dict[Path, Photo]:
    """A mask is flat, and named after a photo. Unless `is_sure`, other folders of flat files are refused."""
    scans = dict(zip(files, scan(list(files.values())), strict=True))
    flat = {path for path in files if scans[path]["is_flat"]}
    stems = {path: Name.of(path[-1]).stem for path in files}

    def twin_key(path: Path) -> tuple:
        return tuple(re.findall(r"\d+", stems[path])) or stems[path], *scans[path]["size"].tolist()

    photos = [path for path in files if path not in flat]
    photo_stems, twins = {stems[path] for path in photos}, set(map(twin_key, photos))
    masks = {x for x in flat if twin_key(x) in twins or photo_stems.intersection(_without_a_word(stems[x]))}

    by_folder, doubted = collections.defaultdict(set), []
    for path in files:
        by_folder[path[:-1]].add(path)
    for folder, paths in by_folder.items():
        if len(paths & masks) > 0.8 * len(paths):
            masks |= paths
        elif len(paths & flat) > 0.8 * len(paths) and 3 * len(photos) > len(files) and folder:
            doubted.append("/".join(folder))
        elif len(paths & masks) < 0.2 * len(paths):  # a few blank frames, numbered like other photos
            masks -= {x for x in paths if not photo_stems.intersection(_without_a_word(stems[x]))}
    if doubted and not is_sure:
        raise UserError(
            f"The pictures in {some_of(doubted, 3)} look like masks. If they are, give the photos' own "
            f"folder as --data. {AS_CLASSES}"
        )
    if masks:
        log.info(
            "Passing over %d masks: %s. --masks scores them.", len(masks), some_of(map("/".join, masks), 3)
        )
    return {path: photo for path, photo in files.items() if path not in masks}


def _without_a_word(stem: str) -> list[str]:
    """What a photo may be called if this is its mask, as in `a_mask`, `seg-a` and `a.jpg`."""
    return [
        re.sub(pattern, "", stem)
        for pattern in (r"[\W_][a-z]+\d?$", r"^[a-z]+[\W_]")
        if re.search(pattern, stem)
    ]
