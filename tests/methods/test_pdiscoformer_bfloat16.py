"""bfloat16 against float32, with a trained ViT-S on real birds."""

import jax
import numpy as np
import pytest

from pdisco_jax.backbones.compute import Compute
from pdisco_jax.data.sources import open_dataset
from pdisco_jax.data.views import Normalisation, View
from tests.helpers import cosine, cub10_model, method_for, sharded_gradients

pytestmark = pytest.mark.optimised

PRECISIONS = Compute("float32", chunked=True), Compute("bfloat16", chunked=True)


@pytest.fixture(scope="module")
def birds(real_data):
    examples = open_dataset(str(real_data / "cub10")).test[::37]
    return {
        "image": np.stack([View(224).plain(x) for x in examples]),
        "label": np.array([x.label for x in examples]),
    }


def test_cells_keep_their_part(birds):
    model, images = cub10_model(), Normalisation()(birds["image"])
    exact, rounded = (
        jax.jit(model.network.with_compute(x))(model.params, images).maps.argmax(-1) for x in PRECISIONS
    )
    assert len(np.unique(exact)) == 9
    assert np.mean(exact == rounded) >= 0.99
    narrowest = jax.jit(model.network.with_compute(Compute("bfloat16", chunked=True, float8=True)))(
        model.params, images
    )
    assert 0.95 <= np.mean(exact == narrowest.maps.argmax(-1)) < 1


@pytest.mark.slow
def test_gradients_keep_their_direction(birds):
    model = cub10_model()
    settings = {"train.batch_size": 8, "train.group_size": 8, "train.num_devices": 1}  # the recipe's group
    exact, rounded = (
        sharded_gradients(method_for(model, settings, x), model.params, birds)[0] for x in PRECISIONS
    )
    cosines = {name: cosine(exact[name], rounded[name]) for name in exact}
    assert min(cosines.values()) >= 0.99, cosines
