"""`pdisco_jax.score`, on masks from anywhere."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from pdisco_jax import UserError, score

TRUE = np.zeros((2, 12, 16), np.uint8)
TRUE[:, 2:6, 4:12], TRUE[:, 6:10, 4:12] = 1, 2
MAPS = np.eye(3)[(TRUE + 2) % 3]  # with the background last


def test_scores_worked_out_by_hand():
    found = np.choose(TRUE, [0, 7, 3])
    found[1, 6:] = 0
    found[1, 2] = 0
    scores = score(found, TRUE)
    expected = {"photo_iou": 100 * (1 + 24 / 64) / 2, "photos_lost": 50, "part_iou": 100 * (56 + 32) / 128}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=0.01)


@given(st.integers(0, 10**6), st.integers(1, 6))
def test_agreement_is_scikit_learns_without_the_unlabelled_pixels(seed, parts):
    rng = np.random.default_rng(seed)
    true = rng.choice([0, 1, 5, 255], (3, 80, 100))
    found = np.where(
        rng.random(true.shape) < 0.7, true % (parts + 1), rng.integers(parts + 1, size=true.shape)
    )
    pairs = true[true < 255], found[true < 255]
    scores = score(found, true, background=0)
    expected = 100 * normalized_mutual_info_score(*pairs), 100 * adjusted_rand_score(*pairs)
    assert (scores["nmi"], scores["ari"]) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("true", [TRUE > 0, 255 * (TRUE > 0), 9.0 * (TRUE > 0)])
def test_one_other_value_is_the_object(true):
    scores = score(TRUE, true)
    assert (scores["photo_iou"], scores["foreground_iou"], "part_iou" in scores) == (100, 100, False)


def test_files_images_and_maps_give_the_same(tmp_path):
    Image.fromarray(TRUE[0]).convert("RGB").save(path := tmp_path / "mask.png")
    for found, background in ((MAPS, None), (np.eye(3)[TRUE], 0), ((TRUE + 2) % 3, 2), ([path] * 2, None)):
        assert score(found, [path, Image.fromarray(TRUE[1])], background)["part_iou"] == 100
    assert score(MAPS[:, ::2, ::2], TRUE)["part_iou"] > 90


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (MAPS.transpose(0, 3, 1, 2), "channels first"),
        (TRUE.transpose(0, 2, 1), "axes swapped"),
        (TRUE.transpose(1, 2, 0), "photos on the first axis"),
        (MAPS.transpose(0, 2, 1, 3), "proportions"),
        (5 * MAPS - 1, "probabilities that sum to 1"),
        (TRUE / 2, "whole numbers"),
        (np.eye(3)[TRUE], "channel 0. If that is the found background, give background=0"),
        (MAPS.argmax(-1), "value 2. If that is the found background, give background=2"),
        (TRUE + 1, "background=1"),
    ],
)
def test_a_wrong_axis_order_or_background_is_named(found, message):
    with pytest.raises(UserError, match=message):
        score(found, TRUE)
