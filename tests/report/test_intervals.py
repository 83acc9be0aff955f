import numpy as np
import pytest

from pdisco_jax.metrics.photo_masks import PhotoMasks
from pdisco_jax.report.pages import wilson_interval


def test_intervals_match_the_textbooks():
    assert wilson_interval(100, 10) == pytest.approx((72.25, 100), abs=0.01)
    covered = np.arange(10, 110, 10)
    masks = PhotoMasks(
        ("", (np.arange(100) < n).astype(np.uint8)[None], np.ones((1, 100), np.uint8)) for n in covered
    )
    assert masks.errors()["photo_iou"] == pytest.approx(covered.std(ddof=1) / 10**0.5)
