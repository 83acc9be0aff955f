"""The squares that a model sees of an image, with its annotations, and the normalisation that follows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image, ImageEnhance

from pdisco_jax.data import augmentation
from pdisco_jax.data.dataset import Example, Region
from pdisco_jax.data.images.files import ImageFile

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class Normalisation:
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD

    def __call__(self, pixels: jax.Array) -> jax.Array:
        """Runs on the device, so that only bytes travel to it."""
        return (pixels / np.float32(255) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)


UNNORMALISED = Normalisation((0.0,) * 3, (1.0,) * 3)


def _resized(width: int, height: int, size: int) -> tuple[int, int]:
    short = min(width, height)
    return size * width // short, size * height // short


class CentreCrop:
    """The test view of an image of this width and height, and its annotations in that view."""

    def __init__(self, width: int, height: int, size: int) -> None:
        self.size = size
        self.scale = size / min(width, height)
        self.resized = _resized(width, height, size)
        self.corner = tuple(round((side - size) / 2) for side in self.resized)

    def resize(self, image: Image.Image) -> Image.Image:
        return image.resize(self.resized, Image.Resampling.BILINEAR)

    def image(self, image: Image.Image) -> np.ndarray:
        left, top = self.corner
        return np.asarray(self.resize(image).crop((left, top, left + self.size, top + self.size)))

    def keypoints(self, keypoints: np.ndarray) -> np.ndarray:
        points = (keypoints[:, :2] * self.scale - self.corner).astype(np.float32)
        visible = (keypoints[:, 2] > 0) & np.all((points >= 0) & (points < self.size), axis=1)
        return np.column_stack([points, visible])

    def box(self, box: Sequence[float]) -> np.ndarray:
        """The authors clip the corner to the crop, and leave the box's size uncut."""
        corner, extent = np.reshape(box, (2, 2)) * self.scale
        return np.concatenate([np.clip(corner - self.corner, 0, self.size), extent], dtype=np.float32)

    def mask(self, mask: np.ndarray) -> np.ndarray:
        """Reads source index floor(i x in / out), as PyTorch's `nearest` does."""
        axes = zip(self.corner, mask.shape[::-1], self.resized, strict=True)
        columns, rows = ((np.arange(self.size) + start) * old // new for start, old, new in axes)
        return mask[rows][:, columns]


class BoxCrop:
    """The object's box, or else the whole image, squashed to a square. It has `CentreCrop`'s methods."""

    def __init__(self, width: int, height: int, size: int, box: Sequence[float] | None = None) -> None:
        self.size = size
        self._corner, extent = np.reshape((0, 0, width, height) if box is None else box, (2, 2)).astype(int)
        self._extent = np.maximum(extent, 1)
        start = np.clip(self._corner, 0, (width - 1, height - 1))
        self.edges = (*start.tolist(), *np.clip(self._corner + extent, start + 1, (width, height)).tolist())

    def image(self, image: Image.Image) -> np.ndarray:
        return np.asarray(image.crop(self.edges).resize((self.size,) * 2, Image.Resampling.BILINEAR))

    def keypoints(self, keypoints: np.ndarray) -> np.ndarray:
        """As the authors do, by the box as annotated, even where it overshoots the image."""
        points = np.trunc(self.size * ((keypoints[:, :2] - self._corner) / self._extent))
        return np.column_stack([points, keypoints[:, 2] > 0]).astype(np.float32)

    def box(self, _: Sequence[float]) -> np.ndarray:
        return np.array([0, 0, self.size, self.size], np.float32)

    def mask(self, mask: np.ndarray) -> np.ndarray:
        """Reads the source pixel under each pixel's centre."""
        left, top, right, bottom = self.edges
        centres = 2 * np.arange(self.size) + 1
        columns, rows = (a + centres * (b - a) // (2 * self.size) for a, b in ((left, right), (top, bottom)))
        return mask[rows][:, columns]


def region_pixels(photo: ImageFile, region: Region, size: int) -> np.ndarray:
    """A region of a photo, squashed to a square."""
    left, top, right, bottom = region
    image = photo.decode(max(size, math.ceil(size / 2 / min(right - left, bottom - top))))
    edges = left * image.width, top * image.height, right * image.width, bottom * image.height
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR, edges))


@dataclasses.dataclass(frozen=True)
class View:
    """How an example becomes a square of pixels."""

    size: int
    framing: str = "centre"  # or "box"
    augmentation: str | None = None  # "turn", "crop" or "distort"
    brightness: float = 0.0  # how far augmentation may change it
    flipped: bool = False

    def crop(self, width: int, height: int, box: Sequence[float] | None = None) -> CentreCrop | BoxCrop:
        if self.framing == "box":
            return BoxCrop(width, height, self.size, box)
        return CentreCrop(width, height, self.size)

    def region(self, example: Example) -> Region:
        """What the test view shows of the image."""
        if example.region:
            return example.region
        crop = self.crop(*(size := example.image.size()), example.box)
        if isinstance(crop, BoxCrop):
            return tuple(np.divide(crop.edges, size * 2).tolist())
        return tuple(np.divide([*crop.corner, *np.add(crop.corner, self.size)], crop.resized * 2).tolist())

    def plain(self, example: Example) -> np.ndarray:
        """The test view."""
        if example.region:
            pixels = region_pixels(example.image, example.region, self.size)
        else:
            image = example.image.decode(self.size)
            pixels = self.crop(*image.size, example.box).image(image)
        return pixels[:, ::-1] if self.flipped else pixels

    def drawn(self, example: Example, rng: np.random.Generator) -> np.ndarray:
        """A training view."""
        if not self.augmentation:
            return self.plain(example)
        image, extent = self._to_augment(example)
        if self.brightness:
            image = ImageEnhance.Brightness(image).enhance(1 + rng.uniform(-1, 1) * self.brightness)
        if self.augmentation != "distort":
            return augmentation.turn_and_crop(image, self.size, rng, turns=self.augmentation == "turn")
        return augmentation.distort(image, np.asarray(extent), rng)

    def _to_augment(self, example: Example) -> tuple[Image.Image, Any]:
        """The image at the view's scale, and the width and height that it was squashed from."""
        if example.region:
            extent = np.subtract(example.region[2:], example.region[:2]) * example.image.size()
            return Image.fromarray(self.plain(example)), extent
        image = example.image.decode(self.size)
        if self.framing == "centre" and self.augmentation != "distort":
            return image.resize(_resized(*image.size, self.size), Image.Resampling.BILINEAR), None
        crop = self.crop(*image.size, example.box)
        extent = (
            np.subtract(crop.edges[2:], crop.edges[:2]) if isinstance(crop, BoxCrop) else (self.size,) * 2
        )
        return Image.fromarray(crop.image(image)), extent
