"""The values that one mask picture stores: as numbers, as greys, as its alpha channel or as known colours."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Sequence

import numpy as np
from etils import epath
from PIL import Image, ImageOps

from pdisco_jax.config.settings import MAX_PARTS
from pdisco_jax.data.annotations.mask_values import UNLABELLED, Mask
from pdisco_jax.data.annotations.polygons import Numbers
from pdisco_jax.data.images.colours import part_colours
from pdisco_jax.data.images.files import THREADS, ImageFile
from pdisco_jax.data.images.scientific import is_deep_png, read_deep_png
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path, decoded
from pdisco_jax.runtime.threads import in_threads

LABEL_MAP = "labelmap.txt"
TIFF_SUFFIXES = (".tif", ".tiff")
Palette = dict[tuple[int, ...], int]  # each colour's value
MaskSource = str | os.PathLike | Image.Image | np.ndarray

_MOST_FLAT_COLOURS = 64  # More are a photo's.
_STRAY = 0.02  # of the pixels, which a soft brush may leave in no part's colour


@functools.cache
def our_palette() -> Palette:
    return {(0, 0, 0): 0} | {tuple(x): n for n, x in enumerate(part_colours(MAX_PARTS).tolist(), start=1)}


def read_label_map(path: epath.Path, numbers: Numbers) -> Palette:
    """From CVAT's lines, such as `wing:250,50,83::`."""
    rows = re.findall(r"(?m)^([^#:\n][^:\n]*):(\d+),(\d+),(\d+):", decoded(path.read_bytes()))
    return {tuple(map(int, colour)): numbers[name] for name, *colour in rows}


def read_mask(source: MaskSource, name: str, palette: Palette | None = None) -> Mask:
    """A mask's stored values, upright, or an error that names its photo.

    Args:
      source: a file, a PIL image or an array.
      name: of the photo.
      palette: if the picture is in these colours, they count, and not its indices, which an editor may have
        renumbered. Without one, a picture that has no indices may still be in our own colours.
    """
    mask = as_array(source, palette)
    if mask.dtype == np.uint16 and mask.max(initial=0) == 2**16 - 1:  # white, in 16 bits
        mask = _in_8_bits(mask)
    if mask.ndim != 2 or not mask.size or not np.array_equal(mask, numbers := mask.astype(np.uint8)):
        raise UserError(
            f"The mask of {name} is a {mask.dtype} array of shape {mask.shape}. "
            "It must be [height, width], with whole numbers from 0 to 255 and no colours."
        )
    return numbers


def as_array(source: MaskSource, palette: Palette | None = None) -> np.ndarray:
    """As `read_mask`, but unchecked."""
    if isinstance(source, str | os.PathLike):
        path = as_path(source)
        if path.suffix.lower() in TIFF_SUFFIXES and (values := _read_label_tiff(path)) is not None:
            return values
        file = ImageFile(str(path), functools.cache(path.read_bytes))
        with file.open() as image:
            if image.mode in ("RGB", "RGBA") and is_deep_png(file.read(), image):
                image = _with_low_bits(read_deep_png(file.read(), image).values) or image
            return as_array(ImageOps.exif_transpose(image), palette)
    if not isinstance(source, Image.Image):
        return np.asarray(source)
    is_coloured = source.mode in ("RGB", "RGBA") or (source.mode == "P" and palette)
    if is_coloured and (mask := _by_colour(source, palette or our_palette())) is not None:
        return mask
    if source.mode in ("RGB", "RGBA", "LA") or (source.mode == "P" and _has_only_greys(source)):
        return _without_channels(source)
    return np.asarray(source)


def show_our_colours(files: Sequence[epath.Path]) -> bool:
    """Whether these pictures are in two or more of our parts' colours. One may be ours by chance."""
    ours = our_palette()

    def parts_in(file: epath.Path) -> set[int]:
        try:
            with ImageFile.at(file).open() as image:
                mask = _by_colour(image, ours) if image.mode in ("P", "RGB", "RGBA") else None
        except UserError:  # It is named when it is read as a mask.
            return set()
        return set() if mask is None else set(np.unique(mask).tolist()) - {0, UNLABELLED}

    seen: set[int] = set()
    for parts in in_threads(parts_in, files, THREADS):
        seen |= parts
        if len(seen) > 1:
            return True
    return False


def require_one_palette(files: Sequence[epath.Path]) -> None:
    """Refuses indexed pictures that give a colour different indices, since either may be what was meant."""

    def indices_in(file: epath.Path) -> dict[tuple[int, ...], int]:
        with contextlib.suppress(UserError), ImageFile.at(file).open() as image:
            if image.mode == "P" and not _has_only_greys(image):
                colours = np.reshape(image.getpalette() or [], (-1, 3)).tolist()
                used = [index for index in np.unique(np.asarray(image)).tolist() if index < len(colours)]
                by_colour = {tuple(colours[index]): index for index in used}
                return by_colour if len(by_colour) == len(used) else {}  # A short palette may repeat.
        return {}

    seen: dict[tuple[int, ...], tuple[int, epath.Path]] = {}
    for file, indices in zip(files, in_threads(indices_in, files, THREADS), strict=True):
        for colour, index in indices.items():
            earlier, other = seen.setdefault(colour, (index, file))
            if earlier != index:
                raise UserError(
                    f"The colour {colour} has the index {earlier} in {other} and {index} in {file}. "
                    "Save all masks with one palette."
                )


def _in_8_bits(mask: np.ndarray) -> np.ndarray:
    """Greys keep their top 8 bits. Parts' numbers stay, and white beside them is unlabelled."""
    are_numbers = not np.any((mask >= UNLABELLED) & (mask < 2**16 - 1))
    return mask.clip(max=UNLABELLED) if are_numbers else mask >> 8


def _with_low_bits(values: np.ndarray) -> Image.Image | None:
    """Small numbers in 16-bit channels, of which Pillow would keep the top 8 bits and so nothing."""
    colours = values[..., :3] if values.shape[2] > 2 else values[..., 0]
    return Image.fromarray(colours.astype(np.uint8)) if 0 < colours.max() < 2**8 else None


def _read_label_tiff(path: epath.Path) -> np.ndarray | None:
    """A TIFF of plain numbers, of which Pillow knows only some types. None leaves a picture to Pillow."""
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(path.read_bytes())) as file:
            page = file.series[0].keyframe
            # Booleans are saved with white as zero, which says how to show them and not what they mean.
            is_grey = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.MINISWHITE)
            is_plain = is_grey and page.samplesperpixel == 1 and page.tags.valueof("Orientation", 1) == 1
            return np.squeeze(file.asarray()) if is_plain else None
    except Exception as error:  # Its decoders have errors of their own.
        raise UserError(f"Cannot read {path} ({error}). Save it again, or as PNG.") from error


def _has_only_greys(indexed: Image.Image) -> bool:
    """Programs that shrink a PNG give its greys indices in any order, which then mean nothing."""
    colours = [colour for _, colour in indexed.convert("RGBA").getcolors() or ()]
    are_distinct = len(colours) == len(indexed.getcolors() or ())
    return are_distinct and all(len(set(np.ravel(colour)[:3])) == 1 for colour in colours)


def _without_channels(image: Image.Image) -> np.ndarray:
    """Greys, or the alpha of a silhouette or a cut-out photo. Other colours stay, and are refused later."""
    pixels = np.array(image.convert("RGBA"))
    colours, alpha = pixels[..., :3], pixels[..., 3]
    if alpha.min() < alpha.max():
        opaque = np.unique(pixels.view("<u4")[..., 0][alpha == alpha.max()])
        red, green, blue = colours[alpha == alpha.max()][0].tolist()
        is_a_part = len(opaque) == 1 and 0 < red == green == blue < 255  # Other files show other greys.
        if not is_a_part and not 1 < len(opaque) <= _MOST_FLAT_COLOURS:
            return alpha
        colours[2 * alpha.astype(int) <= alpha.max()] = 0
    return colours[..., 0] if (colours == colours[..., :1]).all() else colours


def _by_colour(image: Image.Image, palette: Palette) -> Mask | None:
    """The mask, if the image is in the palette's colours."""
    pixels = np.array(image.convert("RGBA"))
    is_silhouette = not pixels[..., :3].any() and pixels[..., 3].min() < pixels[..., 3].max()
    pixels[pixels[..., 3] == 0] = 0  # erased
    codes, known = pixels.view("<u4")[..., 0] & 0xFFFFFF, np.array(list(palette)) @ [1, 2**8, 2**16]
    order = np.argsort(known)
    places = order[np.searchsorted(known[order], codes).clip(max=len(known) - 1)]
    mask = np.where(known[places] == codes, np.array(list(palette.values()), np.uint8)[places], UNLABELLED)
    strays = np.count_nonzero(mask == UNLABELLED)
    is_ours = strays <= _STRAY * mask.size and strays < np.count_nonzero(mask) - strays
    is_empty = not mask.any() and image.mode != "P" and not is_silhouette
    return mask.astype(np.uint8) if is_ours or is_empty else None
