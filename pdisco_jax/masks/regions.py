"""The second look: where in a photo the object is, and how its crop's maps go back into the photo."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from PIL import Image

from pdisco_jax.data.dataset import Region
from pdisco_jax.data.images.files import ImageFile
from pdisco_jax.data.images.photos import Decoded
from pdisco_jax.data.views import region_pixels
from pdisco_jax.masks.outline import at_full_size
from pdisco_jax.masks.pixels import coloured, for_overlays, numbered

_LONGEST_SQUASHED = 2.0  # aspect ratio. A longer photo is seen in tiles
_WEAKEST_OBJECT = 0.3  # of the strongest one's score, over 3 x 3 patches
_MARGIN = 0.6  # patches


def tiles_of(size: tuple[int, int]) -> list[Region]:
    """The regions of the first look, which cover a photo of this width and height."""
    aspect = max(size) / min(size)
    count = 1 if aspect <= _LONGEST_SQUASHED else max(round(aspect / 1.4), 2)
    spans = [(n / count, (n + 1) / count) for n in range(count)]
    return [(start, 0, end, 1) if size[0] > size[1] else (0, start, 1, end) for start, end in spans]


def region_among(tiles: Sequence[Region], scores: Sequence[np.ndarray]) -> Region:
    """The object's region in a photo, from the foreground scores of its tiles."""
    joined = np.concatenate(scores, axis=int(tiles[0][2] < 1))
    return tuple(object_region(joined).tolist())


def object_region(scores: Any) -> Any:
    """The box round every clear object in a NumPy or JAX grid of scores, or else the whole grid."""
    arrays, (rows, columns) = scores.__array_namespace__(), scores.shape

    def summed(x: Any) -> Any:
        padded = arrays.pad(x, 1)
        x = padded[:-2] + padded[1:-1] + padded[2:]
        return x[:, :-2] + x[:, 1:-1] + x[:, 2:]

    # Objects grow from their strong patches, so that a tail belongs and a stray speck does not.
    strength = summed(arrays.maximum(scores, 0))
    kept = (scores > 0) & (strength >= _WEAKEST_OBJECT * strength.max())
    for _ in range(min(rows, columns) // 2):
        kept = (scores > 0) & summed(kept)
    covered = kept.any(axis=0), kept.any(axis=1)  # With no object, argmax gives 0 from both ends.
    starts = [(x.argmax() - _MARGIN) / len(x) for x in covered]
    ends = [1 - (x[::-1].argmax() - _MARGIN) / len(x) for x in covered]
    return arrays.stack([*starts, *ends]).clip(0, 1)


def pasted(values: Float[Array, "batch side side k"], boxes: Float[Array, "batch 4"], size: int) -> Array:
    """A crop's values in a square frame in which it has these left, top, right and bottom edges, or 0."""

    def weights(start: Array, end: Array) -> Array:
        shares = (jnp.arange(size) + 0.5 - start[:, None]) / jnp.maximum(end - start, 1e-3)[:, None]
        source = (shares * side - 0.5).clip(0, side - 1)[..., None]
        return (
            jnp.maximum(1 - jnp.abs(source - jnp.arange(side)), 0) * (jnp.abs(shares - 0.5) <= 0.5)[..., None]
        )

    side, (left, top, right, bottom) = values.shape[1], boxes.T
    return jnp.einsum(
        "byh,bhwk,bxw->byxk", weights(top, bottom), values, weights(left, right), precision="highest"
    )


@dataclasses.dataclass(frozen=True)
class Crop:
    """A photo and the region that the model sees. It has the methods of `Windows`."""

    photo: ImageFile
    image: Image.Image  # for overlays
    size: tuple[int, int]
    regions: list[Region]  # the tiles of the first look, and then the object's alone
    squares: list[np.ndarray]

    @classmethod
    def of(cls, photo: ImageFile, side: int, region: Region | None = None) -> Self:
        image, size = for_overlays(photo.decode(side)), photo.size()
        photo = Decoded(image) if image.size == size else photo  # a large one is decoded again, and not held
        return cls(photo, image, size, [], []).at([region] if region else tiles_of(size), side)

    def at(self, regions: list[Region], side: int) -> Self:
        squares = [region_pixels(self.photo, region, side) for region in regions]
        return dataclasses.replace(self, regions=regions, squares=squares)

    @property
    def box(self) -> np.ndarray:
        return np.multiply(self.regions[0], self.size * 2)

    def join(self, maps: np.ndarray) -> np.ndarray:
        return maps[0]

    def mask(
        self, maps: Float[np.ndarray, "1 side side channels"], whole: Image.Image | None = None
    ) -> Image.Image:
        """`whole` is the photo, if it has been decoded already."""
        left, top, right, bottom = np.round(self.box).astype(int).tolist()
        image = (whole or self.photo.decode()).crop((left, top, max(right, left + 1), max(bottom, top + 1)))
        parts = maps[0] * (np.arange(maps.shape[-1]) < maps.shape[-1] - 1)
        inside = Image.fromarray(at_full_size(1 - maps[0, ..., -1], image))
        mask = Image.new("L", self.size)
        mask.paste(numbered(parts, image.size), (left, top), inside)
        return coloured(mask, maps.shape[-1] - 1)
