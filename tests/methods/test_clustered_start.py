"""The clustered start, on tokens whose parts are known."""

import logging

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import adjusted_rand_score

from pdisco_jax.discovery import foreground
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.methods.pdiscoformer.clustered_init import as_prototypes, clustered_prototypes

BACKGROUND, PERCH = 3, 4


def drawn_sample(attention=(3, 3, 3, 0.2, 0.5), cls_similarity=(0.6, 0.6, 0.6, 0.1, 0.2)):
    """Objects of three stripes on a perch. Species differ more than parts do."""
    rng, truth = np.random.default_rng(0), np.full((48, 10, 10), BACKGROUND)
    for image in truth:
        top, left = rng.integers(1, 3, size=2)
        image[top : top + 6, left : left + 5] = np.repeat([0, 1, 2], 2)[:, None]
        image[top + 6, 1:9] = PERCH
    truth = truth.reshape(48, -1)
    looks, species = rng.normal(size=(5, 48)), 1.5 * rng.normal(size=(4, 48))[np.arange(48) % 4, None]
    solid = 2 * rng.normal(size=48)
    tokens = looks[truth] + species * (truth < 3)[..., None] + solid * (truth != BACKGROUND)[..., None]
    signals = [
        np.array(levels)[truth] * rng.lognormal(0, 0.2, truth.shape) for levels in (attention, cls_similarity)
    ]
    return Sample(*(x.astype(np.float32) for x in (rng.normal(tokens, 0.3), *signals))), truth


def logits_of(prototypes, tokens):
    return 2 * tokens @ prototypes.T - np.sum(prototypes**2, axis=1)


def test_parts_are_found_across_species_and_the_perch_is_background():
    sample, truth = drawn_sample()
    found = logits_of(clustered_prototypes(sample, 3, seed=0), sample.tokens).argmax(-1)
    assert adjusted_rand_score(np.minimum(truth, BACKGROUND).ravel(), found.ravel()) > 0.98
    assert np.mean(found[truth >= BACKGROUND] == 3) > 0.99


def test_a_foreground_on_the_borders_gives_way_to_the_centre(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pdisco_jax"), "propagate", True)
    sample, truth = drawn_sample(attention=(0.2, 0.2, 0.2, 3, 0.2), cls_similarity=(0.1, 0.1, 0.1, 0.6, 0.1))
    mask = foreground.find_foreground(sample)
    assert "lies along the borders, so it is taken from each image's centre" in caplog.text
    assert np.mean(truth[mask] < BACKGROUND) > 0.5


def test_salience_that_the_tokens_cannot_predict_is_used_as_it_is(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pdisco_jax"), "propagate", True)
    sample, truth = drawn_sample()
    noise = np.random.default_rng(1).normal(size=sample.tokens.shape).astype(np.float32)
    mask = foreground.find_foreground(Sample(noise, sample.attention, sample.cls_similarity))
    assert "misses whole images, so it is taken from each image's most salient patches" in caplog.text
    assert mask[truth < BACKGROUND].all()


@pytest.mark.filterwarnings("ignore:Number of distinct clusters")
def test_blank_images_give_finite_prototypes():
    blank = Sample(np.ones((4, 36, 16), np.float32), *np.ones((2, 4, 36), np.float32))
    assert np.isfinite(clustered_prototypes(blank, 3, seed=0)).all()


def test_the_discriminant_is_scikit_learns():
    sample, truth = drawn_sample()
    rows, (weights, biases) = sample.tokens.reshape(-1, 48), sample.discriminant(truth, 5)
    expected = LinearDiscriminantAnalysis("lsqr", shrinkage=0.1).fit(rows.astype(float), truth.ravel())
    np.testing.assert_allclose(weights, expected.coef_, rtol=0.01, atol=0.01)
    np.testing.assert_allclose(biases, expected.intercept_, rtol=0.01)


@given(st.integers(0, 10**6), st.integers(2, 20))
def test_prototypes_give_the_softmax_of_any_linear_logits(seed, channels):
    rng = np.random.default_rng(seed)
    slopes, biases, tokens = (rng.normal(size=shape) for shape in ((channels, 64), channels, (10, 64)))
    found = scipy.special.softmax(logits_of(as_prototypes(slopes, 20 * biases), tokens), axis=-1)
    np.testing.assert_allclose(found, scipy.special.softmax(tokens @ slopes.T + 20 * biases, -1), atol=1e-3)


def test_a_fine_grid_is_thinned():
    image = {
        "tokens": np.ones((37, 37, 8)),
        "attention": np.ones((37, 37)),
        "cls_similarity": np.ones((37, 37)),
    }
    assert Sample.of([image] * 2).tokens.shape == (2, 19 * 19, 8)
