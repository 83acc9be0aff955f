"""How an example becomes the square of pixels that a model sees, and the normalisation that follows."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Float, Real
from PIL import Image, ImageEnhance

from pdisco_jax.data import augmentation
from pdisco_jax.data.crops import BoxCrop, CentreCrop, Crop, ObjectCrop, SlidingCrop, Square
from pdisco_jax.data.dataset import Example

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class Normalisation:
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD

    def __call__(self, pixels: Real[Array, "*batch 3"]) -> Float[Array, "*batch 3"]:
        """Runs on the device, so that only bytes travel to it."""
        return (pixels / np.float32(255) - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)


UNNORMALISED = Normalisation((0.0,) * 3, (1.0,) * 3)


@dataclasses.dataclass(frozen=True)
class View:
    """The settings that choose an example's crop, and its random changes in training."""

    size: int
    framing: str = "centre"  # or "box"
    augmentation: str | None = None  # "turn", "crop" or "distort"
    brightness: float = 0.0  # how far augmentation may change it
    flipped: bool = False

    def frame(self, example: Example) -> CentreCrop | BoxCrop:
        """The crop that the papers score in, whatever a localiser has found."""
        if self.framing == "box":
            return BoxCrop(example.image.size(), self.size, example.box)
        return CentreCrop(example.image.size(), self.size)

    def crop(self, example: Example, whole: bool = False) -> Crop:
        """The example's `region` if it has one, as a tile or a located object does, or else the frame.

        With `whole`, windows join a centre square, so that the maps cover the whole photo.
        """
        if example.region:
            return ObjectCrop(example.region, self.size)
        if whole and self.framing == "centre":
            return SlidingCrop(example.image.size(), self.size)
        return self.frame(example)

    def plain(self, example: Example) -> Square:
        """The test view."""
        (pixels,) = self.crop(example).pixels(example.image)
        return pixels[:, ::-1] if self.flipped else pixels

    def drawn(self, example: Example, rng: np.random.Generator) -> Square:
        """A view with random augmentation, if there is any, and otherwise the plain crop."""
        if not self.augmentation:
            return self.plain(example)
        crop = self.crop(example)
        if isinstance(crop, CentreCrop) and self.augmentation != "distort":
            image = crop.resize(example.image)  # The random crop may then reach the photo's ends.
        else:
            image = Image.fromarray(self.plain(example))
        if self.brightness:
            image = ImageEnhance.Brightness(image).enhance(1 + rng.uniform(-1, 1) * self.brightness)
        if self.augmentation != "distort":
            return augmentation.turn_and_crop(image, self.size, rng, turns=self.augmentation == "turn")
        if isinstance(crop, CentreCrop):
            return augmentation.distort(image, np.array(image.size), rng)
        squashed_from = np.subtract(crop.region[2:], crop.region[:2]) * example.image.size()
        return augmentation.distort(image, squashed_from, rng)
