"""Mask readers and streamed metrics, against the authors' values and scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from pdisco_jax.data.sources import open_dataset
from pdisco_jax.data.views import View
from pdisco_jax.masks.pixels import label_pixels
from pdisco_jax.metrics.agreement import Agreement, ForegroundIoU
from tests.helpers import DATA, scores_of

ORACLE = np.load(DATA / "masks/expected.npz")


def found_in(maps, **options):
    return label_pixels(jnp.asarray(maps), (56, 56), **options)


def framed(dataset, annotation):
    """One kind of mask of each test image, in the test view."""
    examples = open_dataset(str(DATA / "masks" / dataset)).test
    ordered = sorted(examples, key=lambda example: int(example.name.split("_")[1].split(".")[0]))
    return np.stack([View(56).frame(example).mask(getattr(example, annotation)()) for example in ordered])


def test_part_masks_and_their_scores():
    labels = framed("PartImageNet", "part_labels")
    np.testing.assert_array_equal(labels, ORACLE["parts/labels"])
    scores = Agreement.on_masks(
        found_in(maps := ORACLE["parts/maps"]), labels, maps.shape[-1] - 1, 5
    ).compute()
    assert scores == pytest.approx({name: ORACLE[f"parts/{name}"][()] for name in ("nmi", "ari")}, abs=1e-6)


def test_flower_masks_and_their_scores():
    masks = framed("flowers-102", "foreground")
    np.testing.assert_array_equal(masks, ORACLE["flowers/masks"])
    scores = ForegroundIoU.of(found_in(ORACLE["flowers/maps"], align_corners=True), masks).compute()
    expected = {name: ORACLE[f"flowers/{name}"][()] for name in ("foreground_iou", "background_iou")}
    assert scores == pytest.approx(expected, abs=1e-5)  # the oracle divided in float32


on_masks = jax.jit(Agreement.on_masks, static_argnums=(2, 3))


@given(st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 7), st.floats(0, 1))
def test_streamed_scores_are_scikit_learns(seed, categories, parts, agreement):
    rng = np.random.default_rng(seed)
    labels = rng.integers(categories, size=(3, 4, 5, 5))
    found = np.where(
        rng.random(labels.shape) < agreement, labels % parts, rng.integers(parts, size=labels.shape)
    )
    scores = scores_of(on_masks(masks, truth, 6, 6) for masks, truth in zip(found, labels, strict=True))
    both = labels.ravel(), found.ravel()
    expected = {"nmi": 100 * normalized_mutual_info_score(*both), "ari": 100 * adjusted_rand_score(*both)}
    assert scores == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("batches", [1, 100])  # 83 million pixels, and more than 32 bits can count
def test_scores_stay_right_at_partimagenets_size(batches):
    shares = np.array([[0.7, 0.05], [0.05, 0.2]])
    state = Agreement(np.round(83_000_000 * shares).astype(np.int32))
    scores = scores_of([state] * batches)

    # In the limit, a pair is together in both, or in either, with these probabilities.
    both, either = np.sum(shares**2), 0.75**2 + 0.25**2
    assert scores["ari"] == pytest.approx(100 * (both - either**2) / (either - either**2), abs=1e-4)
    sample = np.repeat([[0, 0, 1, 1], [0, 1, 0, 1]], [14, 1, 1, 4], axis=1)
    assert scores["nmi"] == pytest.approx(100 * normalized_mutual_info_score(*sample), abs=1e-8)
