"""Joint bilateral upsampling: takes a coarse foreground to a photo's own pixels, guided by their colours."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float
from PIL import Image

from pdisco_jax.masks import crf
from pdisco_jax.masks.localizer import sum_of_3x3
from pdisco_jax.runtime.resampling import AnyArray

Box = tuple[int, int, int, int]  # left, top, right and bottom, in pixels

_TAPS = (-1, 0, 1, 2)  # the coarse pixels that vote, along each axis, from the one just before a place
_PIXELS_IN_A_STRIP = 2**18  # so that a large photo is never copied whole
_UNDECIDED = 128


def upsample_foreground(
    foreground: Float[np.ndarray, "side side"], photo: Image.Image, box: Box
) -> Image.Image:
    """The foreground at each pixel of a box.

    It runs in NumPy, since on an accelerator its many small calls would queue behind the model's batches.

    Args:
      foreground: the probability of the object, on a grid that covers the box.
      photo: in RGB.
      box: where in the photo the grid lies.

    Returns:
      A grey image of the box's size: 255 on the object and 0 elsewhere.
    """
    left, top, right, bottom = box
    side, width, height = len(foreground), right - left, bottom - top
    inside = foreground > 0.5
    verdicts = np.where(is_on_edge(inside), _UNDECIDED, 255 * inside).astype(np.uint8)
    found = np.array(Image.fromarray(verdicts).resize((width, height), Image.Resampling.NEAREST))

    colours = np.asarray(photo.resize((side, side), Image.Resampling.BOX, box))
    coarse = np.dstack([colours, 2 * foreground - 1]).reshape(-1, 4).T.astype(np.float32, order="C")

    def read(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return coarse.take((rows * side + columns).astype(np.intp), axis=1)

    strip_height = max(_PIXELS_IN_A_STRIP // width, 1)
    for start in range(0, height, strip_height):
        strip = found[start : start + strip_height]
        undecided = np.flatnonzero(strip == _UNDECIDED)
        if not undecided.size:
            continue
        pixels = np.asarray(photo.crop((left, top + start, right, top + start + len(strip))))
        fine = pixels.reshape(-1, 3)[undecided].T.astype(np.float32, order="C")
        y, x = np.divmod(undecided, width)
        rows = ((start + y + 0.5) * side / height - 0.5).astype(np.float32)
        columns = ((x + 0.5) * side / width - 0.5).astype(np.float32)
        strip.ravel()[undecided] = 255 * is_voted_inside(read, side, rows, columns, fine)
    return Image.fromarray(found)


def is_on_edge(inside: AnyArray) -> AnyArray:
    """Which values of a boolean grid have an unlike neighbour. Only pixels there are put to the vote."""
    return sum_of_3x3(inside) & sum_of_3x3(~inside)


def is_voted_inside(
    read: Callable[[AnyArray, AnyArray], AnyArray],
    side: int,
    rows: AnyArray,
    columns: AnyArray,
    colours: Sequence[AnyArray] | AnyArray,
) -> AnyArray:
    """The vote of the 4 x 4 coarse pixels round each fine one, weighted by nearness and by colour.

    Args:
      read: gives the coarse red, green, blue and foreground (-1 to 1) at whole rows and columns.
      side: of the coarse grid.
      rows: the fine pixels' places on that grid.
      columns: likewise. The two broadcast against each other.
      colours: the fine pixels' own, with the channels first.
    """
    xp = rows.__array_namespace__()

    def taps(places: AnyArray) -> list[tuple[AnyArray, AnyArray]]:
        """Each voter's index along one axis, and its weight for nearness."""
        voters = [xp.floor(places) + step for step in _TAPS]
        return [(voter.clip(0, side - 1), xp.exp(-((voter - places) ** 2))) for voter in voters]

    column_taps, votes = taps(columns), xp.zeros((), np.float32)
    for row, row_weight in taps(rows):
        for column, column_weight in column_taps:
            voter = read(row, column)
            likeness = crf.colour_affinity(voter, colours) + crf.CRF.upsampling_floor
            votes = votes + row_weight * column_weight * likeness * voter[3]
    return xp.greater(votes, 0)
