"""The two ways in which the published protocol differs, each by itself."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from pdisco_jax.data.views import Normalisation
from pdisco_jax.pipeline.programs import segment_as_published
from tests.helpers import assert_close, random_batch, tiny_model

MODEL = tiny_model()
NETWORK = MODEL.network
PIXELS = random_batch(MODEL, 8)["image"]


def published(network, seed=0, first_index=0, split=2):
    batch = {"image": PIXELS, "index": first_index + np.arange(8), "seed": np.full(8, seed)}
    return jax.device_get(
        jax.jit(functools.partial(segment_as_published, split=split))(MODEL.replace(network=network), batch)
    )


def test_parts_come_from_unnormalised_pixels_and_labels_from_normalised_ones():
    outputs = published(dataclasses.replace(NETWORK, head=NETWORK.head.clone(gumbel=False)))
    raw, normalised = (jax.jit(NETWORK)(MODEL.params, x) for x in (PIXELS / 255, Normalisation()(PIXELS)))
    assert_close(outputs.maps, raw.maps, 1e-4)
    assert_close(outputs.logits, normalised.logits, 1e-4)
    assert np.abs(raw.maps - normalised.maps).max() > 0.1


def test_the_noise_is_gumbel_and_follows_the_seed_and_the_image():
    clean = jax.jit(NETWORK)(MODEL.params, PIXELS / 255).maps

    def noise(**settings):
        """The softmax keeps only differences of noise, and a difference of two Gumbels is logistic."""
        shift = np.log(published(NETWORK, **settings).maps) - np.log(clean)
        return shift[..., ::2] - shift[..., 1::2]

    drawn = noise()
    assert (drawn.mean(), drawn.std()) == pytest.approx((0, np.pi / np.sqrt(3)), abs=0.2)
    assert_close(noise(first_index=1)[:-1], drawn[1:], 1e-3)
    for other in (noise(seed=1), noise(split=0), np.roll(drawn, 1, axis=0)):
        assert abs(np.corrcoef(other.ravel(), drawn.ravel())[0, 1]) < 0.15
