import numpy as np
import pytest

from pdisco_jax.discovery import taught
from pdisco_jax.discovery.suggestions import select_for_labelling


@pytest.mark.parametrize(
    "names", [("left wing", "right wing", "body"), ("wingL", "wingR", "body"), ("a", "b", "c")]
)
def test_sides_trade_places_in_a_flip(names):
    parts = np.tile([0, 2, 3, 1], (1, 4, 1))
    tokens, shares = (
        np.eye(4, dtype=np.float32)[parts],
        np.moveaxis(np.eye(4)[parts.repeat(2, 1).repeat(2, 2)], -1, 0),
    )
    flipped = taught.LabelledSet(
        np.eye(4, dtype=np.float32)[np.tile([0, 3, 2, 1], (1, 4, 1))], shares[..., ::-1]
    )
    assert taught.mirrored_parts(taught.LabelledSet(tokens, shares), flipped, names).tolist() == [1, 0, 2, 3]


def test_suggestions_cover_each_kind_that_is_not_yet_taught():
    kinds = np.repeat([0, 1, 2], [20, 10, 5])
    objects = np.eye(8)[kinds] + 0.05 * np.random.default_rng(0).normal(size=(35, 8))
    assert sorted(kinds[select_for_labelling(objects, count=3)]) == [0, 1, 2]
    assert kinds[select_for_labelling(objects, taught=1, count=2)].tolist() == [1, 2]
