import numpy as np

from pdisco_jax.inference.measuring import paste_into_frame
from tests.helpers import assert_close


def test_a_crop_is_pasted_where_it_came_from():
    values, expected = np.arange(1.0, 17).reshape(1, 4, 4, 1), np.zeros((8, 8))
    expected[3:7, :3] = values[0, :, 1:, 0]
    assert_close(paste_into_frame(values, np.array([[-1.0, 3, 3, 7]]), 8)[0, ..., 0], expected, 1e-5)
