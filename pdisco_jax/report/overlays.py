"""Parts drawn over their images."""

import io
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image

from pdisco_jax import resampling
from pdisco_jax.data.dataset import Example
from pdisco_jax.data.transforms import View
from pdisco_jax.report.colours import part_colours

TILE = 224
PICTURED = 8  # images on a contact sheet
_OPACITY = 0.62
FINEST = 1024  # pixels on the longer side. Maps hold no finer detail.


def fitted(size: tuple[int, int], longest: int) -> tuple[int, int]:
    scale = min(longest / max(size), 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def part_mask(maps: Float[np.ndarray, "rows columns channels"], size: tuple[int, int]) -> Image.Image:
    """An indexed image of this width and height: 0 is the background, and the parts count from 1."""
    width, height = fitted(size, FINEST)
    rows, columns = resampling.bilinear(maps.shape[0], height), resampling.bilinear(maps.shape[1], width)
    numbers, highest = np.zeros((height, width), np.uint8), rows @ maps[..., -1] @ columns.T
    for part in np.setdiff1d(maps.argmax(-1), maps.shape[-1] - 1):
        strength = rows @ maps[..., part] @ columns.T
        np.putmask(numbers, strength > highest, part + 1)
        np.maximum(highest, strength, out=highest)
    mask = Image.fromarray(numbers).resize(size, Image.Resampling.NEAREST)
    mask.putpalette(bytes(3) + part_colours(maps.shape[-1] - 1).tobytes())
    return mask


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
        sheet.paste(overlay(tile, part_mask(tile_maps, tile.size)), (column * TILE, TILE))
    return sheet


def encoded(image: Image.Image, kind: str) -> bytes:
    options = {"JPEG": {"quality": 88, "subsampling": 0}, "PNG": {"compress_level": 2}}[kind]
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
