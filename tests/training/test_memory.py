"""The step is fitted to a device's memory. tests/training/test_step.py shows that its forms agree."""

import jax
import numpy as np
import pytest

from pdisco_jax import UserError
from pdisco_jax.runtime import devices
from pdisco_jax.training import memory
from tests.helpers import method_for, step_for, tiny_model


@pytest.fixture
def fitted(monkeypatch):
    """The form that is chosen, if a step needs 100 bytes an image on a device, or 30 with recomputation."""

    class FakeStep:
        def __init__(self, method, *_):
            self.per_image = 30 if method.network.backbone.compute.remat else 100

        def lower(self, state, frozen, batch):
            self.needs = self.per_image * batch["image"].shape[1] // 4
            return self

        def compile(self):
            if self.needs > 2 * devices.memory_pool(None):
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: the tuner ran out")
            return self

    def choose(pool, accumulation_steps=0):
        settings = {
            "train.batch_size": 32,
            "train.group_size": 8,
            "train.accumulation_steps": accumulation_steps,
        }
        method = method_for(tiny_model(), settings)
        _, state, frozen, layout = step_for(method, tiny_model().params)
        monkeypatch.setattr(devices, "memory_pool", lambda _: pool)
        row = {"image": np.zeros((98, 98, 3), np.uint8)}
        layout, _ = memory.compile_steps(method, layout, state, frozen, row, 10)
        return layout.microbatches, method.network.backbone.compute.remat

    monkeypatch.setattr(memory, "make_step", FakeStep)
    monkeypatch.setattr(memory, "bytes_needed", lambda step: step.needs)
    return choose


@pytest.mark.parametrize(
    ("pool", "expected"),
    [(900, (1, False)), (850, (2, False)), (250, (4, False)), (200, (2, True)), (61, (4, True))],
)
def test_more_microbatches_come_before_recomputation(fitted, pool, expected):
    assert fitted(pool) == expected


def test_the_users_own_microbatches_stay(fitted):
    assert fitted(300, accumulation_steps=1) == (1, True)


def test_a_step_that_cannot_fit_is_one_error(fitted):
    with pytest.raises(UserError, match="does not fit a device"):
        fitted(20)
