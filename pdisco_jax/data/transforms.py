"""The paper's image geometry for training and for testing, and the normalisation that follows it."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np
from PIL import Image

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


def augment(image: Image.Image, size: int, rng: np.random.Generator) -> np.ndarray:
    """Resizes, then flips, turns, shifts, scales and crops in one nearest-neighbour pass."""
    image = image.resize(_resized(*image.size, size), Image.Resampling.BILINEAR)
    extent = np.array(image.size)
    flip = rng.choice([-1, 1])
    angle = math.radians(rng.uniform(-90, 90))
    shift = np.round(rng.uniform(-0.2, 0.2, 2) * extent)
    scale = rng.uniform(0.8, 1.2)
    corner = rng.integers(extent - size, endpoint=True)

    cos, sin = math.cos(angle), math.sin(angle)
    turn = np.array([[flip * cos, flip * sin], [-sin, cos]]) / scale
    source_of_origin = extent / 2 + turn @ (corner - extent / 2 - shift)
    matrix = np.column_stack([turn, source_of_origin])
    return np.asarray(image.transform((size, size), Image.Transform.AFFINE, matrix.ravel().tolist()))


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
        columns, rows = (
            (np.arange(self.size) + start) * stored // resized
            for start, stored, resized in zip(self.corner, mask.shape[::-1], self.resized, strict=True)
        )
        return mask[rows][:, columns]


def centre_square(image: Image.Image, size: int) -> np.ndarray:
    return CentreCrop(*image.size, size).image(image)
