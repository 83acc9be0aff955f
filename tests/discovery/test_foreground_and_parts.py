"""The clustered start, on tokens whose parts are known."""

import dataclasses

import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import adjusted_rand_score

from pdisco_jax.discovery import foreground
from pdisco_jax.discovery.part_clusters import cluster_parts
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.masks.probe import foreground_scores
from pdisco_jax.methods.pdiscoformer.clustered_init import as_prototypes, clustered_prototypes
from pdisco_jax.runtime.batching import Batcher
from pdisco_jax.runtime.devices import make_mesh

BACKGROUND, PERCH = 3, 4


def drawn_sample(attention=(3, 3, 3, 0.2, 0.5), seed=0):
    """Objects of three stripes on a perch. Species differ more than parts do."""
    rng, truth = np.random.default_rng(seed), np.full((48, 10, 10), BACKGROUND)
    for image in truth:
        top, left = rng.integers(1, 4, size=2)
        image[top - 1 : top + 5, left : left + 5] = np.repeat([0, 1, 2], 2)[:, None]
        image[top + 5, 1:9] = PERCH
    colours = (50.0 * truth).repeat(7, axis=1).repeat(7, axis=2)[..., None].repeat(3, axis=-1)
    truth = truth.reshape(48, -1)
    looks, species = rng.normal(size=(5, 96)), 1.5 * rng.normal(size=(4, 96))[np.arange(48) % 4, None]
    solid = 2 * rng.normal(size=96)
    tokens = looks[truth] + species * (truth < 3)[..., None] + solid * (truth != BACKGROUND)[..., None]
    attention = np.array(attention)[truth] * rng.lognormal(0, 0.2, truth.shape)
    arrays = (x.astype(np.float32) for x in (rng.normal(tokens, 0.3), attention, colours))
    return Sample(*arrays, foreground=truth < BACKGROUND), truth


def logits_of(prototypes, tokens):
    return 2 * tokens @ prototypes.T - np.sum(prototypes**2, axis=1)


def test_the_foreground_is_the_object_without_its_perch():
    sample, truth = drawn_sample()
    probe = foreground.fit_refiner_probe(sample, foreground.fit_rough_probe(sample), Batcher(make_mesh(1), 8))
    np.testing.assert_array_equal(foreground_scores(probe, sample.tokens) > 0, truth < BACKGROUND)
    assert foreground.suspect_foreground(sample, probe) is None


@pytest.mark.parametrize(
    ("kinds", "doubt"),
    [
        (range(5), "covers nearly everything"),
        ((), "misses over 10%"),
        ([BACKGROUND], "along the borders"),
    ],
)
def test_a_wrong_foreground_is_doubted(kinds, doubt):
    sample, truth = drawn_sample()
    assert doubt in foreground.suspect_foreground(sample, sample.ridge(np.isin(truth, kinds) - 0.5))


@pytest.mark.parametrize("seed", [0, 1])
def test_parts_are_found_across_species(seed):
    sample, truth = drawn_sample()
    found = logits_of(clustered_prototypes(sample, 3, seed), sample.tokens).argmax(-1)
    assert adjusted_rand_score(np.minimum(truth, BACKGROUND).ravel(), found.ravel()) > 0.98
    assert np.mean(found[truth >= BACKGROUND] == 3) > 0.99


def test_unlike_objects_get_parts_of_their_own():
    (first, truth), (second, other) = drawn_sample(), drawn_sample(seed=1)
    fields = ("tokens", "attention", "foreground")
    both = Sample(**{x: np.concatenate([getattr(first, x), getattr(second, x)]) for x in fields})
    expected = np.concatenate([truth, other + 3])[both.foreground]
    assert adjusted_rand_score(expected, cluster_parts(both, 6, seed=0)[both.foreground]) > 0.98


def test_what_a_flip_changes_makes_no_part():
    sample, truth = drawn_sample()
    side = np.random.default_rng(2).normal(size=96).astype(np.float32)
    tokens = sample.tokens + 2 * np.outer((-1) ** np.indices((10, 10)).sum(axis=0), side).astype(np.float32)

    def agreement(mirror):
        parts = cluster_parts(dataclasses.replace(sample, tokens=tokens, mirror=mirror), 3, seed=0)
        return adjusted_rand_score(truth[sample.foreground], parts[sample.foreground])

    assert agreement(None) < 0.7 < 0.98 < agreement(np.outer(side, side))


def test_blank_images_give_finite_prototypes():
    blank = Sample(np.ones((4, 36, 16), np.float32), np.ones((4, 36)), foreground=np.ones((4, 36), bool))
    assert np.isfinite(clustered_prototypes(blank, 3, seed=0)).all()


def test_the_discriminant_is_scikit_learns():
    sample, truth = drawn_sample()
    rows, (weights, biases) = sample.tokens.reshape(-1, 96), sample.discriminant(truth, 5)
    expected = LinearDiscriminantAnalysis("lsqr", shrinkage=0.1).fit(rows.astype(float), truth.ravel())
    np.testing.assert_allclose(weights, expected.coef_, rtol=0.01, atol=0.01)
    np.testing.assert_allclose(biases, expected.intercept_, rtol=0.01)


@given(st.integers(0, 10**6), st.integers(2, 20))
def test_prototypes_give_the_softmax_of_any_linear_logits(seed, channels):
    rng = np.random.default_rng(seed)
    slopes, biases, tokens = (rng.normal(size=shape) for shape in ((channels, 64), channels, (10, 64)))
    if seed % 2:  # a part that no mask shows
        slopes[0], biases[0] = slopes[1:].mean(axis=0), -np.inf
    found = scipy.special.softmax(logits_of(as_prototypes(slopes, 20 * biases), tokens), axis=-1)
    np.testing.assert_allclose(found, scipy.special.softmax(tokens @ slopes.T + 20 * biases, -1), atol=1e-3)


def test_a_fine_grid_is_thinned():
    image = {
        "tokens": np.ones((37, 37, 8)),
        "attention": np.ones((37, 37)),
    }
    assert Sample.of([image] * 2).tokens.shape == (2, 19 * 19, 8)
