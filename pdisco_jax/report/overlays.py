"""Parts drawn over their images."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from pdisco_jax.data.dataset import Example
from pdisco_jax.data.transforms import View
from pdisco_jax.masks.colours import part_colours
from pdisco_jax.masks.pixels import photo_mask

TILE = 224
PICTURED = 8  # images on a contact sheet
_OPACITY = 0.62


def overlay(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Tints each part, outlines it, and leaves the background as it is."""
    mask = mask.resize(image.size, Image.Resampling.NEAREST)
    grey = image.convert("L").convert("RGB")  # the object's own colours would disguise the parts'
    tinted = Image.blend(grey, mask.convert("RGB"), _OPACITY)
    return _outlined(Image.composite(tinted, image, Image.fromarray(np.asarray(mask) > 0)), np.asarray(mask))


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


def tile_of(example: Example, framing: str) -> Image.Image:
    return Image.fromarray(View(TILE, framing).plain(example))


def as_tile(square: Image.Image) -> Image.Image:
    return square.resize((TILE, TILE), Image.Resampling.BILINEAR)


def contact_sheet(images: Sequence[Image.Image], maps: np.ndarray) -> Image.Image:
    """The images' test views in one row, and their overlays beneath."""
    sheet = Image.new("RGB", (len(images) * TILE, 2 * TILE))
    for column, (tile, tile_maps) in enumerate(zip(map(as_tile, images), maps, strict=True)):
        sheet.paste(tile, (column * TILE, 0))
        sheet.paste(overlay(tile, photo_mask(tile_maps, tile.size)), (column * TILE, TILE))
    return sheet


def encoded(image: Image.Image, kind: str) -> bytes:
    options = {"JPEG": {"quality": 88, "subsampling": 0}, "PNG": {"compress_level": 2}}[kind]
    image = image.copy()
    image.info.clear()  # Pillow would copy a photo's comment.
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
