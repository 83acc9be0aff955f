import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pdisco_jax.data.annotations.polygons import coco_region, run_lengths


@given(arrays(np.uint8, (5, 7), elements=st.integers(0, 3)))
def test_run_lengths_give_the_mask_back(mask):
    parts = run_lengths(mask)
    np.testing.assert_array_equal(
        sum(n * coco_region(x["segmentation"], 5, 7) for n, x in parts.items()), mask
    )
    assert sum(x["area"] for x in parts.values()) == np.count_nonzero(mask)
