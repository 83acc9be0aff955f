"""A part's colour, which depends on its number alone, and the colour spaces that follow perception."""

import functools
import itertools

import numpy as np
from jaxtyping import UInt8

_FIRST = ("e8362f", "2f7fe8", "ffd21f", "1fb44b", "a545e0", "ff8a1c", "1fd6dc", "ff7ac8")
# IEC 61966-2-1: sRGB's curve, and its primaries in XYZ relative to its white.
_LEVELS = np.arange(256) / 255
_LINEAR = np.where(_LEVELS <= 0.04045, _LEVELS / 12.92, ((_LEVELS + 0.055) / 1.055) ** 2.4)
_PRIMARIES = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
_TO_XYZ = _PRIMARIES / _PRIMARIES.sum(axis=1, keepdims=True)
_TO_LAB = np.array([[0, 116, 0], [500, -500, 0], [0, 200, -200]])
_KNEE = 6 / 29


@functools.cache
def part_colours(count: int) -> UInt8[np.ndarray, "count 3"]:
    """After the first few, each is the vivid colour that looks least like any before it."""
    colours = [tuple(bytes.fromhex(code)) for code in _FIRST]
    choices = np.array(list(itertools.product(range(0, 256, 17), repeat=3)))
    lightness, *hue = oklab(choices).T
    choices = choices[(lightness > 0.38) & (np.hypot(*hue) > 0.07)]
    looks = oklab(choices)
    nearest = np.linalg.norm(looks[:, None] - oklab(np.array(colours)), axis=-1).min(axis=1)
    while len(colours) < count:
        colours.append(tuple(choices[nearest.argmax()]))
        nearest = np.minimum(nearest, np.linalg.norm(looks - looks[nearest.argmax()], axis=-1))
    return np.array(colours[:count], np.uint8)


def oklab(colours: np.ndarray) -> np.ndarray:
    """Ottosson's colour space, in which distance follows how different two colours look."""
    cones = np.array([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]])
    axes = np.array([[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]])
    return np.cbrt((colours / 255) ** 2.2 @ cones.T) @ axes.T


def to_cielab(colours: UInt8[np.ndarray, "*shape 3"]) -> np.ndarray:
    xyz = _LINEAR.astype(np.float32)[colours] @ _TO_XYZ.T.astype(np.float32)
    return np.where(xyz > _KNEE**3, np.cbrt(xyz), xyz / (3 * _KNEE**2) + 4 / 29) @ _TO_LAB.T - [16, 0, 0]


def from_cielab(lab: np.ndarray) -> np.ndarray:
    """In sRGB, from 0 to 255."""
    roots = np.add(lab, [16, 0, 0]) @ np.linalg.inv(_TO_LAB).T
    xyz = np.where(roots > _KNEE, roots**3, 3 * _KNEE**2 * (roots - 4 / 29))
    return 255 * np.interp(xyz @ np.linalg.inv(_TO_XYZ).T, _LINEAR, _LEVELS)
