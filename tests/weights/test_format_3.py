"""A taught and edited model of format 3 must open in every later release. It is never regenerated."""

import numpy as np

import pdisco_jax
from tests.helpers import DATA, assert_close

STORED = DATA / "format_3"


def test_it_gives_the_same_names_masks_probabilities_and_flags():
    model, expected = pdisco_jax.load(STORED / "model", "float32"), np.load(STORED / "predictions.npz")
    result = model.predict(sorted(DATA.glob("format_2/photos/*/0.png")), masks=True)
    assert (model.part_names, model.model.refiner.probe) == (("head", "rest"), None)
    assert_close(result.probabilities, expected["probabilities"], 1e-3)
    assert np.mean(np.stack(result.masks) == expected["masks"]) > 0.999
    assert model.model.calibration.references is not None
    assert list(map(" ".join, result.flags)) == expected["flags"].tolist()
