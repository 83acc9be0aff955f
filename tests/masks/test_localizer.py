import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pdisco_jax.data.dataset import Example
from pdisco_jax.data.images.photos import Decoded
from pdisco_jax.masks.localizer import object_region, tiles_of
from tests.helpers import assert_close


def test_a_region_holds_every_object_and_its_tail_but_no_speck():
    scores = np.full((16, 16), -0.5)
    assert_close(object_region(scores, 16, 16), [0, 0, 1, 1], 0)
    scores[2:5, 2:5], scores[7:10, 6:9], scores[8, 9:12], scores[14, 14] = 0.5, 0.4, 0.05, 0.3
    assert_close(16 * object_region(scores, 16, 16), [1.4, 1.4, 12.6, 10.6], 1e-6)


@given(st.integers(20, 1000), st.integers(20, 1000))
def test_tiles_cover_a_photo_once_and_none_is_long(width, height):
    tiles = tiles_of(Example("", None, Decoded(Image.new("1", (width, height)))))
    sides = np.diff(np.reshape([tile.region for tile in tiles], (-1, 2, 2)), axis=1)[:, 0] * (width, height)
    assert sides.prod(axis=1).sum() == pytest.approx(width * height)
    assert (sides.max(axis=1) <= 2.001 * sides.min(axis=1)).all()
