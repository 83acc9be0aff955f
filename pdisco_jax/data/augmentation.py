"""The papers' random changes to a training image."""

import math

import numpy as np
from jaxtyping import Float
from PIL import Image

# Where each vertex of an even mesh reads from, as x and y from the image's centre.
Mesh = Float[np.ndarray, "rows columns 2"]


def turn_and_crop(image: Image.Image, size: int, rng: np.random.Generator, turns: bool = True) -> np.ndarray:
    """PDiscoFormer's: flips, turns, shifts, scales and crops, in one nearest-neighbour pass."""
    extent = np.array(image.size)
    flip = rng.choice([-1, 1])
    angle = turns * math.radians(rng.uniform(-90, 90))
    shift = turns * np.round(rng.uniform(-0.2, 0.2, 2) * extent)
    scale = rng.uniform(0.8, 1.2) if turns else 1.0
    corner = rng.integers(extent - size, endpoint=True)

    turn = _rotation(angle) * [[flip], [1]] / scale
    source_of_origin = extent / 2 + turn @ (corner - extent / 2 - shift)
    matrix = np.column_stack([turn, source_of_origin])
    return np.asarray(image.transform((size, size), Image.Transform.AFFINE, matrix.ravel().tolist()))


def distort(square: Image.Image, extent: Float[np.ndarray, "2"], rng: np.random.Generator) -> np.ndarray:
    """The prototype methods': one of four slight distortions, and half the time a flip.

    They act on the width and height, `extent`, that the square was squashed from, and leave no blank corner.
    """
    mesh = (_rotated, _sheared, _skewed, _rippled)[rng.integers(4)](extent, rng)
    mesh = (mesh * [rng.choice([-1, 1]), 1] / extent + 0.5) * square.width
    edges = np.linspace(0, square.width, len(mesh)).round().astype(int).tolist()
    quads = np.concatenate([mesh[:-1, :-1], mesh[1:, :-1], mesh[1:, 1:], mesh[:-1, 1:]], axis=-1).tolist()
    cells = [
        ((edges[x], edges[y], edges[x + 1], edges[y + 1]), quads[y][x])
        for y, x in np.ndindex(len(quads), len(quads))
    ]
    return np.asarray(square.transform(square.size, Image.Transform.MESH, cells, Image.Resampling.BILINEAR))


def _rotated(extent: np.ndarray, rng: np.random.Generator) -> Mesh:
    return _within(_even(extent) @ _rotation(math.radians(rng.uniform(-15, 15))), extent)


def _sheared(extent: np.ndarray, rng: np.random.Generator) -> Mesh:
    slope = math.tan(math.radians(rng.uniform(-10, 10)))
    return _within(_even(extent) @ (np.eye(2) + slope * np.eye(2, k=rng.choice([-1, 1]))), extent)


def _skewed(extent: np.ndarray, rng: np.random.Generator) -> Mesh:
    """Tilts in perspective: one edge is read from a shorter stretch."""
    mesh, axis = _even(extent), rng.integers(2)
    on_edge = mesh[..., 1 - axis] * rng.choice([-1, 1]) > 0
    mesh[on_edge, axis] /= 1 + 2 * rng.uniform(0, 0.2) * extent.max() / extent[axis]
    return mesh


def _rippled(extent: np.ndarray, rng: np.random.Generator) -> Mesh:
    mesh = _even(extent, cells=10)
    largest = np.minimum(5, extent / 25)  # so that no cell folds over
    mesh[1:-1, 1:-1] += rng.uniform(-1, 1, (9, 9, 2)) * largest
    return mesh


def _even(extent: np.ndarray, cells: int = 1) -> Mesh:
    steps = np.linspace(-0.5, 0.5, cells + 1)
    return np.stack(np.meshgrid(steps, steps), axis=-1) * extent


def _within(mesh: Mesh, extent: np.ndarray) -> Mesh:
    return mesh / np.abs(2 * mesh / extent).max()


def _rotation(angle: float) -> np.ndarray:
    return np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
