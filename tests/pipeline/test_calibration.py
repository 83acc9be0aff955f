import numpy as np
import pytest
from scipy.special import softmax

from pdisco_jax.methods.head import Summary
from pdisco_jax.pipeline.calibration import Calibration, fit_temperature


def test_the_temperature_undoes_overconfidence_and_claims_no_certainty():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(4000, 5))
    assert fit_temperature(
        3 * logits, np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)
    ) == pytest.approx(3, rel=0.06)
    right = np.eye(2)[[0, 1] * 9]
    assert softmax(right[0] / fit_temperature(right, right.argmax(axis=1)))[0] == pytest.approx(
        0.95, abs=1e-3
    )


def test_an_object_unlike_the_training_ones_is_flagged_and_one_stray_photo_makes_nothing_familiar():
    rng = np.random.default_rng(0)

    def objects(kinds):
        vectors = np.eye(16)[kinds] + 0.03 * rng.normal(size=(len(kinds), 16))
        return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)

    calibration = Calibration.fit(objects([2] + [0, 1] * 60), rng.uniform(0.1, 0.2, 121), temperature=1.0)

    def flags(kind, uncertainty=0.15, share=0.5):
        return calibration.flags(share, Summary(None, objects([kind])[0], uncertainty))

    assert [flags(kind) for kind in range(4)] == [(), (), ("unfamiliar",), ("unfamiliar",)]
    assert (flags(0, uncertainty=0.5), flags(0, uncertainty=0.5, share=0)) == (
        ("doubtful_mask",),
        ("no_object",),
    )
