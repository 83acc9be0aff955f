"""The part prototypes' four scores, on cases small enough to work out by hand."""

import jax
import numpy as np
import pytest

from pdisco_jax.data.views import IMAGENET_STD, UNNORMALISED, Normalisation
from pdisco_jax.metrics import activations as scores
from pdisco_jax.metrics.activations import Distinctiveness


def peaking_at(*cells):
    """One image's maps. Pooled cell (x, y) peaks at pixel 28 (x, y) + 13.5."""
    maps = np.zeros((1, 16, 16, len(cells)), np.float32)
    for part, (x, y) in enumerate(cells):
        maps[0, 2 * y : 2 * y + 2, 2 * x : 2 * x + 2, part] = 1
        maps[0, 2 * y : 2 * y + 2, 2 * x + 2, part] = maps[0, 2 * y + 2, 2 * x : 2 * x + 2, part] = (
            0.01  # so at 14
        )
    return maps


@pytest.mark.parametrize("size", [224, 448])
def test_a_keypoint_is_hit_within_36_pixels_edges_included(size):
    keypoints = np.array(
        [[[70 + 36, 98, 1], [70 + 37, 98, 1], [70, 98 - 36, 1], [70, 98, 0], [98, 30, 1]]], np.float32
    )
    keypoints[..., :2] *= size / 224
    assert scores.keypoints_hit(peaking_at((2, 3)), keypoints, size).ravel().tolist() == [1, 0, 1, 0, 0]


def test_consistency_and_stability_count_by_class():
    hits = np.zeros((7, 2, 2), bool)
    hits[:4, 0, 0] = hits[:3, 1, 0] = hits[5, 0, 1] = True
    keypoints = np.ones((7, 2, 3))
    keypoints[6, 1, 2] = 0
    is_class = np.eye(3, dtype=bool)[[0, 0, 0, 0, 0, 2, 2]]
    # Class 0: 4 of 5 and 3 of 5. Class 2: 1 of the 1 that is visible, and none. Class 1 is absent.
    assert jax.device_get(scores.Consistency.of(hits, keypoints, is_class)).compute() == {"consistency": 50}
    stability = scores.Stability.of(hits, np.zeros_like(hits), is_class).compute()
    assert stability == {"stability": pytest.approx(100 * np.mean([1 / 5, 2 / 5, 1 / 2, 1]))}


def test_distinctiveness_is_over_distinct_pairs():
    overlap = 44 * 72 / (2 * 72**2 - 44 * 72)
    score = scores.Distinctiveness.of(peaking_at((1, 1), (2, 1), (6, 6))).compute()
    assert score == {"distinctiveness": pytest.approx(100 * (1 - overlap / 3))}


def test_comprehensiveness_scales_each_map_and_joins_them():
    maps, mask = np.zeros((1, 16, 16, 3), np.float32), np.zeros((1, 224, 224), bool)
    maps[0, :, :4, 0], maps[0, :, 12:, 1], mask[0, :, :112] = 5, 0.1, True
    # Each ramp passes 0.6 at 2.8 pixels before its edge, leaving 53 columns. The flat map covers nothing.
    score = scores.Comprehensiveness.of(maps, mask).compute()
    assert score == {"comprehensiveness": pytest.approx(100 * 53 / (112 + 53))}


def test_stabilitys_noise_is_clipped_and_only_added_when_wanted():
    images, keys = np.ones((2, 50, 50, 3), np.float32), jax.random.split(jax.random.key(0))
    noise = scores.perturbed(images, Normalisation(), keys, True) - 1
    np.testing.assert_allclose(
        scores.perturbed(images, UNNORMALISED, keys, True) - 1, noise * np.array(IMAGENET_STD), atol=1e-6
    )
    assert (np.abs(noise).max(), np.mean(np.abs(noise) > 0.2499)) == pytest.approx((0.25, 0.211), abs=0.01)
    np.testing.assert_array_equal(scores.perturbed(images, Normalisation(), keys, False), images)


def test_the_peaks_of_many_parts_need_the_memory_of_few():
    def bytes_for(parts):
        maps = jax.ShapeDtypeStruct((64, 4, 4, parts), np.float32)
        return jax.jit(Distinctiveness.of).lower(maps).compile().memory_analysis().temp_size_in_bytes

    assert bytes_for(100) < 1.5 * bytes_for(8)
