"""What the runner gives for each photo: its objects, and from them its mask."""

import dataclasses
import functools
import itertools
from typing import Self

import numpy as np
from jaxtyping import Float
from PIL import Image

from pdisco_jax.data.crops import Crop, SquareMaps
from pdisco_jax.data.dataset import Example
from pdisco_jax.discovery import settings
from pdisco_jax.masks.pixels import assign_parts, coloured, draw_parts, whole_pixels
from pdisco_jax.methods.head import Outputs, Summary
from pdisco_jax.pipeline.calibration import Calibration
from pdisco_jax.pipeline.model import PartModel


@dataclasses.dataclass(frozen=True)
class FoundObject:
    """One object of a photo. Its arrays are NumPy's, with no axis for the batch.

    Attributes:
      crop: what the model saw of it.
      maps: the `outputs.maps` of each of the crop's squares, so refined and with parts merged. Only a
        sliding crop has several squares.
      is_refined: whether a refiner made the maps.
      outputs: of the first square, for the predicted class.
    """

    crop: Crop
    maps: SquareMaps
    is_refined: bool
    outputs: Outputs

    @property
    def summary(self) -> Summary:
        assert self.outputs.summary is not None
        return self.outputs.summary

    @functools.cached_property
    def areas(self) -> Float[np.ndarray, " channels"]:
        """Each part's share of the first square, and then the background's."""
        labels = assign_parts(np.moveaxis(self.maps[0], -1, 0).copy(), self.is_refined)
        return np.roll(np.bincount(labels.ravel(), minlength=self.maps.shape[-1]), -1) / labels.size

    @property
    def embeddings(self) -> Float[np.ndarray, "parts width"]:
        """Each part's unit mean token, or NaN for a part that does not show."""
        shows = self.areas[:-1] > settings.CALIBRATION.smallest_part
        return np.where(shows[:, None], self.summary.parts, np.nan)

    def flags(self, calibration: Calibration) -> tuple[str, ...]:
        return calibration.flags(1 - self.areas[-1], self.summary)

    def square_mask(self, square: Image.Image) -> Image.Image:
        """The mask of the first square, for a picture of that square at any size."""
        mask = Image.new("L", square.size)
        draw_parts(mask, self.maps[0], self.is_refined, square, (0, 0, *square.size))
        return coloured(mask, self.maps.shape[-1] - 1)


@dataclasses.dataclass(frozen=True)
class PhotoResult:
    """A photo and its objects. There is always one, which may be flagged as empty."""

    example: Example
    objects: list[FoundObject]

    @classmethod
    def of(cls, model: PartModel, example: Example, crops: list[Crop], squares: list[Outputs]) -> Self:
        """From the model's outputs for the squares of the first crop, then of the second, and so on."""
        by_crop = itertools.batched(squares, len(squares) // len(crops))
        objects = []
        for crop, outputs in zip(crops, by_crop, strict=True):
            maps = np.stack([square.maps for square in outputs])
            objects.append(FoundObject(crop, maps, model.refiner is not None, outputs[0]))
        return cls(example, objects)

    @property
    def main(self) -> FoundObject:
        """The object that stands for the photo where there is room for only one."""
        return self.objects[0]

    def square(self) -> Image.Image:
        """What the model saw of the main object, for its label."""
        return Image.fromarray(self.main.crop.pixels(self.example.image)[0])

    def mask(self, photo: Image.Image) -> Image.Image:
        """Every object's parts as an indexed image, for the decoded photo or for a smaller copy of it."""
        mask = Image.new("L", photo.size)
        for found in self.objects:
            maps, region = found.crop.join(found.maps)
            left, top, right, bottom = whole_pixels(np.multiply(region, photo.size * 2)).astype(int).tolist()
            left, top = min(left, photo.width - 1), min(top, photo.height - 1)
            box = left, top, max(right, left + 1), max(bottom, top + 1)
            draw_parts(mask, maps, found.is_refined, photo, box)
        return coloured(mask, self.main.maps.shape[-1] - 1)
