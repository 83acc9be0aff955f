"""What every backbone gives."""

from typing import NamedTuple

from jaxtyping import Array, Float

Grid = Float[Array, "batch grid grid width"]

# What a frozen backbone computes of each image, by name. It can be cached, and stands in for the image.
Features = dict[str, Array]


class Grids(NamedTuple):
    """Without inserted blocks, all three are the same."""

    tokens: Grid
    frozen: Grid  # the final norm of the last inserted block's input
    shallow: Grid  # the first inserted block's input
