import numpy as np
from PIL import Image

from pdisco_jax.data.images.colours import from_cielab, to_cielab
from pdisco_jax.masks.measures import measure
from tests.helpers import assert_close

HALVES = np.repeat([[1] * 40 + [2] * 40], 60, axis=0).astype(np.uint8)


def test_colours_are_averaged_as_they_look():
    assert_close(to_cielab(np.array([255, 0, 0], np.uint8)), [53.24, 80.09, 67.20], 0.05)
    colours = np.random.default_rng(0).integers(256, size=(50, 3), dtype=np.uint8)
    assert_close(from_cielab(to_cielab(colours)), colours, 0.05)
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (60, 40))).convert("RGB")
    found = measure(Image.fromarray(HALVES), stripes, 3)
    assert_close(found.colours, [[118.9] * 3] * 2 + [[np.nan] * 3], 0.1)  # a lightness of 50
    assert (found.pixels.tolist(), found.centroids[:2].tolist()) == ([2400, 2400, 0], [[20, 30], [60, 30]])
