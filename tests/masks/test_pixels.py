import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pdisco_jax.masks.pixels import assign_parts


def test_a_refiners_foreground_is_not_split_by_the_border_between_two_parts():
    maps = np.array([[0.3, 0.3, 0.4], [0.1, 0.3, 0.6], [0.2, 0.7, 0.1]]).T[:, None]
    assert assign_parts(maps, is_refined=False).tolist() == [[0, 0, 2]]
    assert assign_parts(maps, is_refined=True).tolist() == [[1, 0, 2]]


@given(st.integers(0, 10**6), st.sampled_from([1, 3, 254]), st.booleans())
def test_the_host_and_the_devices_apply_the_same_rule(seed, parts, is_refined):
    counts = np.random.default_rng(seed).integers(1, 4, size=(2, parts + 1, 3, 3)) ** 4  # with many ties
    maps = (counts / counts.sum(axis=1, keepdims=True)).astype(np.float32)
    np.testing.assert_array_equal(assign_parts(maps, is_refined), assign_parts(jnp.asarray(maps), is_refined))
