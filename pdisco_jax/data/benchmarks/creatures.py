"""A built-in data set of drawn birds, whose classes differ only by their head, wing and tail."""

import dataclasses
import functools
import io
import itertools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from pdisco_jax.data.dataset import Dataset, Example
from pdisco_jax.data.images.files import ImageFile

SIZE = 224
KEYPOINTS = {
    "head": (0.52, -0.40),
    "belly": (0.22, 0.22),
    "wing": (-0.14, -0.04),
    "tail": (-0.78, 0.02),
    "legs": (0.04, 0.62),
}
PARTS = ("tail", "legs", "belly", "wing", "head")
_PART_OF_SHAPE = (1, 1, 1, 2, 2, 3, 4, 4, 4, 5, 5, 5, 5)
_COLOURS = {
    "head": {"red": (215, 45, 40), "green": (30, 150, 70)},
    "wing": {"blue": (40, 80, 200), "yellow": (245, 200, 40)},
    "tail": {"black": (35, 35, 45), "violet": (160, 60, 190)},
}
_CLASSES = [dict(zip(_COLOURS, colours, strict=True)) for colours in itertools.product(*_COLOURS.values())]
_OUTLINE = (30, 25, 25)
_SUPERSAMPLING = 2


@dataclasses.dataclass(frozen=True)
class Creature:
    """Its own coordinates have the body at the origin, x towards the beak and y down."""

    label: int
    seed: Sequence[int]

    @functools.cached_property
    def _pose(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([*self.seed, 0])
        angle, facing = math.radians(rng.uniform(-25, 25)), rng.choice([-1, 1])
        turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        return turn * [facing, 1] * rng.uniform(0.34, 0.42) * SIZE, rng.uniform(0.46, 0.54, 2) * SIZE

    def _to_pixels(self, points: np.ndarray) -> np.ndarray:
        matrix, centre = self._pose
        return points @ matrix + centre

    def example(self, name: str) -> Example:
        outline = self._to_pixels(np.concatenate([points for points, _ in self._shapes()]))
        points = self._to_pixels(np.array(list(KEYPOINTS.values())))
        box, keypoints = [*outline.min(axis=0), *np.ptp(outline, axis=0)], np.insert(points, 2, 1, axis=1)
        return Example(name, self.label, ImageFile(name, self.encoded), box, keypoints, foreground=self.mask)

    def encoded(self) -> bytes:
        rng = np.random.default_rng([*self.seed, 1])
        haze = rng.uniform(150, 220, 3) + rng.normal(0, 12, (4, 4, 1))
        canvas = Image.fromarray(haze.clip(0, 255).astype(np.uint8))
        canvas = canvas.resize((SIZE * _SUPERSAMPLING,) * 2, Image.Resampling.BILINEAR)
        for points, colour in self._shapes():
            corners = (self._to_pixels(points) * _SUPERSAMPLING).ravel().tolist()
            ImageDraw.Draw(canvas).polygon(corners, colour, _OUTLINE)
        canvas.reduce(_SUPERSAMPLING).save(file := io.BytesIO(), "PPM")
        return file.getvalue()

    def mask(self) -> np.ndarray:
        return self.part_mask() > 0

    def part_mask(self) -> np.ndarray:
        """Each pixel's place in `PARTS`, from 1."""
        canvas = Image.new("L", (SIZE * _SUPERSAMPLING,) * 2)
        for (points, _), part in zip(self._shapes(), _PART_OF_SHAPE, strict=True):
            ImageDraw.Draw(canvas).polygon((self._to_pixels(points) * _SUPERSAMPLING).ravel().tolist(), part)
        return np.asarray(canvas.resize((SIZE, SIZE), Image.Resampling.NEAREST))

    def _shapes(self) -> list[tuple[np.ndarray, tuple[int, int, int]]]:
        """Outlines and their colours, from back to front."""
        head, wing, tail = (_COLOURS[part][colour] for part, colour in _CLASSES[self.label].items())
        orange, cream = (235, 140, 30), (240, 228, 205)
        leg = np.array([(0, 0.25), (0.08, 0.25), (0.08, 0.72), (0.24, 0.8), (-0.1, 0.8), (0, 0.72)])
        return [
            *((_ellipse(-0.72, 0.02 + 0.3 * fan, 0.38, 0.1, -fan), tail) for fan in (-0.45, 0.45, 0)),
            *((leg + np.array([x, 0]), orange) for x in (-0.14, 0.12)),
            (_ellipse(0, 0.02, 0.56, 0.4, -0.2), cream),
            *(
                (_ellipse(-0.16, y, length, 0.12, -0.25), wing)
                for y, length in ((0.1, 0.3), (0, 0.36), (-0.12, 0.4))
            ),
            (np.array([(0.72, -0.52), (1.06, -0.38), (0.72, -0.28)]), orange),
            (_ellipse(*KEYPOINTS["head"], 0.29, 0.28), head),
            (_ellipse(0.6, -0.46, 0.09, 0.09), (255, 255, 255)),
            (_ellipse(0.62, -0.46, 0.05, 0.05), _OUTLINE),
        ]


def _ellipse(x: float, y: float, along: float, across: float, tilt: float = 0) -> np.ndarray:
    around = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    points = complex(x, y) + (along * np.cos(around) + 1j * across * np.sin(around)) * np.exp(1j * tilt)
    return np.column_stack([points.real, points.imag])


def draw_dataset(train_per_class: int = 16, test_per_class: int = 8) -> Dataset:
    def split(number: int, per_class: int) -> list[Example]:
        indices = range(per_class * len(_CLASSES))
        return [Creature(n % len(_CLASSES), (number, n)).example(f"creature_{number}_{n}") for n in indices]

    names = tuple(", ".join(f"{colour} {part}" for part, colour in look.items()) for look in _CLASSES)
    return Dataset("creatures", names, train=split(0, train_per_class), test=split(1, test_per_class))
