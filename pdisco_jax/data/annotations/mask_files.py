"""Finds the masks in users' folders and files, for every command: pictures, COCO and LabelMe."""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etils import epath

from pdisco_jax.data.annotations import mask_pictures, polygons
from pdisco_jax.data.annotations.mask_values import Reader, as_meant, with_hard_edges
from pdisco_jax.data.folders.listing import SUFFIXES, files_under
from pdisco_jax.data.folders.names import Name, a_few, match_names, without_additions
from pdisco_jax.data.images.photos import Photo
from pdisco_jax.data.images.scans import scan
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import as_path, is_output, read_json

log = logging.getLogger(__name__)


class Listed(NamedTuple):
    """One mask.

    Attributes:
      source: the folder that it was found under, or its COCO file without the suffix.
      name: its path within that, which ends like its photo's.
      file: that holds it.
      read: gives the stored values.
      has_categories: whether its file says what those mean, as a plain picture does not.
    """

    source: str
    name: str
    file: epath.Path
    read: Reader
    has_categories: bool

    @property
    def path(self) -> str:
        return f"{self.source}/{self.name}"


class MaskSet:
    """The masks in some folders and files.

    Attributes:
      origin: those, for messages.
      numbers: the value of each category that the files name.
      masks: in the files' order.
    """

    def __init__(self, sources: Sequence[epath.PathLike], names: Sequence[str] = ()) -> None:
        """Categories are numbered from 1, with any `names` first."""
        self.origin = some_of(map(str, sources), 3)
        self.numbers = polygons.Numbers({name: n for n, name in enumerate(names, start=1)})
        self.masks: list[Listed] = []
        self._known_parts = len(names)
        self._are_ours = False  # whether pictures are in our own colours
        self._undrawn: list[Listed] = []  # photos that a file lists with no shape
        self._unread: list[str] = []  # what looks like a mask, and is not taken for one
        for source in map(as_path, sources):
            self._add(source)
        if not self.masks and not self._undrawn:
            raise UserError(f"{self.origin} holds no masks: PNG or TIFF files, a COCO file or LabelMe files.")

    def matched(self, photos: Sequence[str]) -> list[Reader | None]:
        """Each photo's true mask, with the values that it means. The log says what those are."""
        self._log_unread()
        if self._undrawn:
            undrawn = some_of((mask.name for mask in self._undrawn), 3)
            log.info("%d photos have no shapes, and count as not yet drawn: %s.", len(self._undrawn), undrawn)
        names, sources = [mask.name for mask in self.masks], [mask.source for mask in self.masks]
        places = match_names(photos, names, sources, f"mask in {self.origin}")
        pairs = [(photo, place) for photo, place in zip(photos, places, strict=True) if place is not None]
        if not pairs:
            raise UserError(f"No mask in {self.origin} is named after a photo, such as {photos[0]}.")
        for photo, place in a_few(pairs):
            log.info("The mask of %s is in %s.", photo, self.masks[place].file)
        if strays := set(range(len(names))).difference(places):
            log.warning("%d masks match no photo: %s.", len(strays), some_of((names[x] for x in strays), 3))

        readers = {place: self.masks[place].read for _, place in pairs}
        pictures = [place for place in readers if not self.masks[place].has_categories]
        meant = as_meant(
            [readers[place] for place in pictures], self.origin, self._known_parts, self._are_ours
        )
        readers.update(zip(pictures, meant, strict=True))
        if len(pictures) < len(readers):
            log.info("The categories in %s are %s.", self.origin, ", ".join(self.numbers))
        return [None if place is None else readers[place] for place in places]

    def as_found(self) -> list[tuple[str, Reader]]:
        """Each path and mask, as another tool's findings: a photo with no shapes has nothing in it."""
        self._log_unread()
        pictures = [mask for mask in self.masks if not mask.has_categories]
        readers = with_hard_edges([mask.read for mask in pictures])
        found = [(mask.path, read) for mask, read in zip(pictures, readers, strict=True)]
        return found + [(x.path, x.read) for x in (*self.masks, *self._undrawn) if x.has_categories]

    def _log_unread(self) -> None:
        if self._unread:
            log.warning(
                "Passing over %d pictures that look like masks: %s. "
                "Give them as PNG files, in a folder of their own.",
                len(self._unread),
                some_of(self._unread, 3),
            )

    def _add(self, source: epath.Path) -> None:
        if not source.exists():
            raise UserError(f"There is no file or folder of masks {source}.")
        root, files = (source, list(files_under(source))) if source.is_dir() else (source.parent, [source])
        drawn = [entry for file in files for entry in self._drawn_in(file, root)]
        self.masks += [mask for mask, has_shapes in drawn if has_shapes]
        self._undrawn += [mask for mask, has_shapes in drawn if not has_shapes]

        # Beside drawn annotations, the pictures are the photos.
        images = [file for file in files if file.suffix.lower() in SUFFIXES]
        pictures = [] if drawn else _mask_pictures(images)
        label_maps = {
            file.parent: mask_pictures.read_label_map(file, self.numbers)
            for file in files
            if file.name == mask_pictures.LABEL_MAP
        }
        ours = None
        if label_maps:  # CVAT also exports each object's own mask.
            pictures = [file for file in pictures if "SegmentationObject" not in file.parts]
        elif any(map(is_output, (root, *root.parents))) or mask_pictures.show_our_colours(pictures):
            ours, self._are_ours = mask_pictures.our_palette(), True
        else:
            mask_pictures.require_one_palette(pictures)
        for file in pictures:
            palette = next((label_maps[folder] for folder in file.parents if folder in label_maps), ours)
            read = functools.partial(mask_pictures.read_mask, file, str(file), palette)
            name = str(file.relative_to(root).with_suffix(""))
            self.masks.append(Listed(str(root), name, file, read, has_categories=palette is not ours))

        stems = {Name.of(name).stem for name in (*(x.stem for x in pictures), *(x.name for x, _ in drawn))}
        stems |= set(map(without_additions, stems))
        others = [file for file in images if Name.of(file.stem).stem not in stems]
        self._unread += map(str, _flat(others))

    def _drawn_in(self, file: epath.Path, root: epath.Path) -> Iterator[tuple[Listed, bool]]:
        """The masks of a COCO or LabelMe file, each with whether it has any shapes."""
        content = read_json(file) if file.suffix.lower() == ".json" else None
        if not isinstance(content, dict):
            return
        if "shapes" in content:  # It is named after its photo, since its `imagePath` is of another machine.
            read = polygons.from_labelme(content, file, self.numbers)
            name = str(file.relative_to(root).with_suffix(""))
            yield Listed(str(root), name, file, read, True), bool(content["shapes"])
        elif "annotations" in content:
            # Roboflow names every split's file alike, and tells them apart by its folder.
            source = file.parent if file.name == "_annotations.coco.json" else file.with_suffix("")
            for name, read, has_shapes in polygons.from_coco(content, file, self.numbers):
                yield Listed(str(source), name, file, read, True), has_shapes


def _mask_pictures(images: Sequence[epath.Path]) -> list[epath.Path]:
    """The PNG files, or else the TIFF files. Beside `a_mask.png`, `a.png` is the photo unless it is flat."""
    for suffixes in ((".png",), mask_pictures.TIFF_SUFFIXES):
        if files := [file for file in images if file.suffix.lower() in suffixes]:
            stems = [(file.parent, file.stem.casefold()) for file in files]
            photos = {(folder, plain) for folder, stem in stems if (plain := without_additions(stem)) != stem}
            doubted = [file for file, stem in zip(files, stems, strict=True) if stem in photos]
            left_out = set(doubted).difference(_flat(doubted))
            return [file for file in files if file not in left_out]
    return []


def _flat(files: Sequence[epath.Path]) -> list[epath.Path]:
    """Those that look like masks."""
    return list(itertools.compress(files, scan([Photo.at(file) for file in files])["is_flat"]))
