import jax
import numpy as np
import pytest

from pdisco_jax import get_config
from pdisco_jax.methods.base import Stage, Task
from pdisco_jax.methods.prototypes.method import PartPrototypes
from pdisco_jax.training.optimizer import make_optimizer, make_schedule
from pdisco_jax.training.step import split_params
from tests.helpers import assert_trees_close, make_config, method_for, random_batch, step_for, tiny_model


def factors(settings, steps):
    schedule = make_schedule(make_config(settings), Stage("any", 1), steps_per_epoch=10)
    return [float(schedule(step)) for step in steps]


def test_rates_halve_every_four_epochs():
    assert factors({}, [0, 39, 40, 79, 80, 279]) == pytest.approx([1, 1, 0.5, 0.5, 0.25, 2**-6])


def test_cosine_follows_its_warm_up():
    settings = {"optimizer.schedule": "cosine", "optimizer.warmup_epochs": 0.4, "train.epochs": 2}
    assert factors(settings, [0, 3, 4, 12, 20]) == pytest.approx([0.2, 0.8, 1, 0.5, 0], abs=1e-6)


def test_weight_decay_is_decoupled_and_spares_tokens_and_norms():
    method = method_for(tiny_model(), {"optimizer.weight_decay": 0.1, "train.batch_size": 64})
    ones = jax.tree.map(np.ones_like, split_params(method, tiny_model().params)[0])
    optimizer = make_optimizer(method, *method.stages(), steps_per_epoch=10)
    updates, _ = optimizer.update(jax.tree.map(np.zeros_like, ones), optimizer.init(ones), ones)
    moved = {name: float(x.mean()) for name, x in updates.items() if x.any()}
    assert moved == pytest.approx({"head/prototypes": -2e-4, "head/classifier": -2e-3}, rel=1e-5)


def test_the_weight_average_is_an_exponential_mean_of_the_steps():
    settings = {"optimizer.average_decay": 0.5, "model.backbone_mode": "frozen", "loss.equivariance": 0.0}
    method = method_for(tiny_model(), settings | {"train.batch_size": 4, "train.group_size": 4})
    step, state, frozen, plan = step_for(method, tiny_model().params)
    assert_trees_close(state.average, state.params, 0)  # which a run of no steps saves
    history = []
    for _ in range(3):
        state, _ = step(state, frozen, plan.place(random_batch(tiny_model(), 4)))
        history.append(jax.tree.map(np.array, state.params))
    assert_trees_close(state.average, jax.tree.map(lambda a, b, c: (a + 2 * b + 4 * c) / 7, *history), 1e-6)


def test_weight_decay_reaches_the_concept_layers():
    config = get_config("prototypes_cub:concepts", {"optimizer.weight_decay": 0.1})
    task = Task(["a", "b"], lambda: {"red": frozenset("a")})
    method = PartPrototypes(config, tiny_model().network.spec, task)
    ones = jax.tree.map(np.ones_like, method.init(jax.random.key(0)))
    optimizer = make_optimizer(method, method.stages()[-1], steps_per_epoch=10)
    updates, _ = optimizer.update(jax.tree.map(np.zeros_like, ones), optimizer.init(ones), ones)
    assert {name for name, x in updates.items() if x.any()} == {"head/concept_kernel", "head/class_kernel"}
