"""The localiser: finds the box round the object in a whole photo."""

import dataclasses
from types import ModuleType

import numpy as np
from flax import struct
from jaxtyping import Array, Float

from pdisco_jax.data.crops import Size
from pdisco_jax.data.dataset import Example, Region
from pdisco_jax.masks.probe import Probe
from pdisco_jax.runtime.resampling import AnyArray


@dataclasses.dataclass(frozen=True)
class BoxSettings:
    """Stored models do not hold these, so a change alters what every one of them predicts."""

    longest_squashed: float = 2.0  # aspect ratio. A longer photo would be distorted too much, and is tiled
    tile_aspect: float = 1.4  # about that of an ordinary photo
    weakest_object: float = 0.3  # of the strongest one's score over 3 x 3 patches, so that specks drop out
    margin: float = 0.6  # in patches, since the box of whole patches can cut a beak or a tail


BOXES = BoxSettings()


class Localizer(struct.PyTreeNode):
    """A probe for the foreground of whole photos, which it sees as one or more tiles."""

    probe: Probe

    def regions(self, scores: Float[np.ndarray, "tiles grid grid"], size: Size) -> list[Region]:
        """The objects in a photo of this size, from the scores of its tiles. One region holds them all."""
        joined = np.concatenate(list(scores), axis=1 if size[0] > size[1] else 0)
        return [tuple(object_region(joined, *joined.shape).tolist())]


def tile_regions(example: Example) -> list[Region]:
    """What a localiser sees of a photo: regions that cover it, in a row along its longer side."""
    width, height = example.image.size()
    count = int(tile_count(max(width, height), min(width, height)))
    spans = [(n / count, (n + 1) / count) for n in range(count)]
    return [(start, 0, end, 1) if width > height else (0, start, 1, end) for start, end in spans]


def tiles_of(*examples: Example) -> list[Example]:
    """An example for each tile of each photo, whose `region` is that tile."""
    return [dataclasses.replace(x, region=region) for x in examples for region in tile_regions(x)]


def tile_count(longer: float | Array, shorter: float | Array, xp: ModuleType = np) -> np.ndarray | Array:
    """How many tiles a photo with these sides has. `xp` is NumPy, or `jax.numpy` in an export."""
    # Whole numbers are divided, so that float32 breaks a tie as float64 does.
    count = xp.round(10 * longer / (round(10 * BOXES.tile_aspect) * shorter))
    return xp.where(longer <= BOXES.longest_squashed * shorter, 1, xp.maximum(count, 2))


def object_region(scores: AnyArray, rows: int | Array, columns: int | Array) -> AnyArray:
    """The box round every clear object, or the whole grid if there is none.

    Args:
      scores: a grid of foreground scores, which are above 0 on an object.
      rows: how many of the grid's rows hold the photo. Any after them are 0.
      columns: likewise.

    Returns:
      The left, top, right and bottom, as shares of the photo.
    """
    xp = scores.__array_namespace__()
    # Objects grow from their strong patches, so that a tail belongs and a stray speck does not.
    strength = sum_of_3x3(xp.maximum(scores, 0))
    kept = (scores > 0) & (strength >= BOXES.weakest_object * strength.max())
    for _ in range(min(scores.shape) // 2):
        kept = (scores > 0) & sum_of_3x3(kept)

    # With no object, argmax gives 0 from both ends, and so the whole grid.
    in_columns, in_rows = kept.any(axis=0), kept.any(axis=1)
    left = (in_columns.argmax() - BOXES.margin) / columns
    top = (in_rows.argmax() - BOXES.margin) / rows
    right = (len(in_columns) - in_columns[::-1].argmax() + BOXES.margin) / columns
    bottom = (len(in_rows) - in_rows[::-1].argmax() + BOXES.margin) / rows
    return xp.stack([left, top, right, bottom]).clip(0, 1)


def sum_of_3x3(grid: AnyArray) -> AnyArray:
    """Each value plus its eight neighbours. For booleans that is a dilation, and it can be traced."""
    padded = grid.__array_namespace__().pad(grid, 1)
    by_column = padded[:-2] + padded[1:-1] + padded[2:]
    return by_column[:, :-2] + by_column[:, 1:-1] + by_column[:, 2:]
