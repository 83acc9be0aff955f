"""Parts drawn over their images."""

import contextlib
import functools
import io
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pdisco_jax.data.annotations.part_names import default_name
from pdisco_jax.data.images.colours import part_colours
from pdisco_jax.masks.pixels import fitted
from pdisco_jax.pipeline.results import PhotoResult
from pdisco_jax.runtime.escaping import valid_unicode

TILE = 224
PICTURED = 8  # images on a contact sheet
INK = (28, 33, 40)
_OPACITY = 0.62
_LONGEST_OVERLAY = 1280  # pixels
_COLUMNS, _CAPTION = 4, 22
_FORMATS = {"JPEG": {"quality": 88, "subsampling": 0}, "PNG": {"compress_level": 2}, "WEBP": {"method": 2}}


class Tile(NamedTuple):
    """What a model saw of an object, and its parts there. Both are `TILE` pixels square."""

    image: Image.Image
    mask: Image.Image


def tile_of(result: PhotoResult) -> Tile:
    image = result.square().resize((TILE, TILE), Image.Resampling.BILINEAR)
    return Tile(image, result.main.square_mask(image))


def label_places(mask: Image.Image) -> dict[int, tuple[float, float]]:
    """Where to write each part's number: at its point furthest from any edge, as shares of the size."""
    from scipy.ndimage import distance_transform_cdt

    small = np.pad(np.asarray(mask.resize(fitted(mask.size, 80), Image.Resampling.NEAREST)), 1)
    height, width = np.subtract(small.shape, 2).tolist()
    places = {}
    for part in np.unique(small[small > 0]).tolist():
        depths = distance_transform_cdt(small == part, "taxicab")
        row, column = divmod(int(depths.argmax()), small.shape[1])
        places[part] = (column - 0.5) / width, (row - 0.5) / height
    return places


def overlay(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Tints, outlines and numbers each part, and leaves the background as it is."""
    mask = mask.resize(image.size, Image.Resampling.NEAREST)
    grey = image.convert("L").convert("RGB")  # the object's own colours would disguise the parts'
    tinted = Image.blend(grey, mask.convert("RGB"), _OPACITY)
    drawn = _outlined(Image.composite(tinted, image, Image.fromarray(np.asarray(mask) > 0)), np.asarray(mask))
    draw, face = ImageDraw.Draw(drawn), font(_text_size(image))
    for part, (x, y) in label_places(mask).items():  # so that colour is not the only cue
        draw.text(
            (x * image.width, y * image.height),
            str(part),
            "white",
            face,
            "mm",
            stroke_width=1,
            stroke_fill=INK,
        )
    return drawn


def with_legend(picture: Image.Image, names: Mapping[int, str]) -> Image.Image:
    """The picture above a key to these parts."""
    key = legend(names, picture.width, _text_size(picture))
    sheet = Image.new("RGB", (picture.width, picture.height + key.height))
    sheet.paste(picture)
    sheet.paste(key, (0, picture.height))
    return sheet


def legend(names: Mapping[int, str], width: int, size: int) -> Image.Image:
    """Each part's colour, number and name, in as many lines as the width needs."""
    labels = [_label(number, name) for number, name in names.items()]
    places: list[tuple[int, int]] = []
    x, y = size // 2, size // 3
    for label in labels:
        length = round(font(size).getlength(label)) + 2 * size
        if places and x + length > width + size // 2:
            x, y = size // 2, y + size * 3 // 2
        places.append((x, y))
        x += length
    key = Image.new("RGB", (width, y + size * 3 // 2 if names else 0), "white")
    draw = ImageDraw.Draw(key)
    for part, label, (x, y) in zip(names, labels, places, strict=True):
        draw.rectangle((x, y + 1, x + size - 2, y + size - 1), tuple(part_colours(part)[-1].tolist()))
        draw.text((x + size * 5 // 4, y + size // 2), label, INK, font(size), "lm")
    return key


def keyed_overlay(image: Image.Image, mask: Image.Image, part_names: Sequence[str]) -> Image.Image:
    """A photo's overlay, shrunk if it is large, above the legend of the parts that it shows."""
    image = image.resize(fitted(image.size, _LONGEST_OVERLAY), Image.Resampling.BILINEAR, reducing_gap=2)
    present = np.unique(np.asarray(mask.resize(fitted(mask.size, 256), Image.Resampling.NEAREST))).tolist()
    return with_legend(overlay(image, mask), {n: part_names[n - 1] for n in present if n})


@functools.cache
def font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Linux's or macOS's usual font, since Pillow's own has no accents."""
    for name in ("DejaVuSans.ttf", "Arial.ttf"):
        with contextlib.suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def _label(number: int, name: str) -> str:
    return name if name == default_name(number) else f"{number} {valid_unicode(name)}"


def _text_size(image: Image.Image) -> int:
    return min(max(min(image.size) // 30, 11), 18)


def spotlight(image: Image.Image, mask: Image.Image, part: int) -> Image.Image:
    """One part in its true colours, with the rest faded."""
    inside, faded = np.asarray(mask) == part, image.convert("L").point(lambda x: 170 + x // 3).convert("RGB")
    colour = tuple(part_colours(part)[-1].tolist())
    return _outlined(Image.composite(image, faded, Image.fromarray(inside)), inside, colour, thickness=2)


def _outlined(
    image: Image.Image, regions: np.ndarray, colour: tuple[int, ...] = (255, 255, 255), thickness: int = 1
) -> Image.Image:
    edges = np.zeros(regions.shape, bool)
    edges[thickness:] |= regions[thickness:] != regions[:-thickness]
    edges[:, thickness:] |= regions[:, thickness:] != regions[:, :-thickness]
    image.paste(colour, mask=Image.fromarray(edges * np.uint8(150 if thickness == 1 else 255)))
    return image


def contact_sheet(tiles: Sequence[Tile], part_names: Sequence[str]) -> Image.Image:
    """The tiles in one row, and their overlays beneath."""
    sheet = Image.new("RGB", (len(tiles) * TILE, 2 * TILE))
    for column, tile in enumerate(tiles):
        sheet.paste(tile.image, (column * TILE, 0))
        sheet.paste(overlay(*tile), (column * TILE, TILE))
    return with_legend(sheet, dict(enumerate(part_names, start=1)))


def gallery(tiles: Sequence[Image.Image], captions: Sequence[str]) -> Image.Image:
    rows = -(-len(tiles) // _COLUMNS)
    sheet = Image.new("RGB", (_COLUMNS * TILE, rows * (TILE + _CAPTION)), "white")
    for index, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        card = Image.new("RGB", (TILE - 4, TILE + _CAPTION), "white")
        card.paste(tile)
        ImageDraw.Draw(card).text((2, TILE + 2), valid_unicode(caption), INK, font(13))
        sheet.paste(card, (index % _COLUMNS * TILE, index // _COLUMNS * card.height))
    return sheet


def encoded(image: Image.Image, kind: str, **changes: int) -> bytes:
    options = _FORMATS[kind] | changes
    image = image.copy()
    image.info.clear()  # Pillow would copy a photo's comment.
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
