"""PDiscoFormer in float32 against the values that the authors' code computed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pdisco_jax.data.views import Normalisation
from pdisco_jax.methods.pdiscoformer.method import Draws, PDiscoFormer
from pdisco_jax.methods.pdiscoformer.warp import Warp, warp_back, warp_image
from pdisco_jax.weights import authors
from tests.helpers import DATA, assert_close, method_for, sharded_gradients, step_for, tiny_model

pytestmark = pytest.mark.optimised

ORACLE = dict(np.load(DATA / "pdiscoformer_step.npz"))
BATCH = {"image": ORACLE["images"], "label": ORACLE["labels"].astype(np.int32)}
DRAWS = Draws(
    ORACLE["gumbel"],
    ORACLE["gumbel_warped"],
    ORACLE["part_kept"],
    Warp(
        *(np.repeat(ORACLE[name], 2, axis=0).astype(np.float32) for name in ("angle", "translate", "scale"))
    ),
)
SETTINGS = {"train.batch_size": 4, "train.group_size": 2}


class WithOracleDraws(PDiscoFormer):
    def draw(self, key, index):
        return jax.tree.map(lambda x: jnp.asarray(x)[index], DRAWS)


def under(prefix):
    return {key.removeprefix(prefix): x for key, x in ORACLE.items() if key.startswith(prefix)}


def in_torch_layout(trained):
    model = tiny_model()
    return authors.to_torch(type(model)(**vars(model) | {"params": model.params | trained}))


def test_outputs_without_noise():
    model = tiny_model()
    network, images = model.network, Normalisation()(BATCH["image"])
    outputs = jax.jit(network)(model.params, images)
    for name in ("maps", "embeddings", "part_logits", "logits"):
        assert_close(getattr(outputs, name), ORACLE[f"eval/{name}"], 5e-5)
    offsets = network.tokens(model.params, images)[..., None, :] - model.params["head/prototypes"]
    assert_close((offsets**2).sum(-1), ORACLE["eval/distances"], 2e-4)


def test_maps_of_both_views_with_noise():
    model = tiny_model()
    network, images = jax.jit(model.network), Normalisation()(BATCH["image"])
    assert_close(network(model.params, images, DRAWS.noise).maps, ORACLE["train/maps"], 5e-5)
    warped = jax.vmap(warp_image)(images, DRAWS.warp)
    assert_close(network(model.params, warped, DRAWS.warped_noise).maps, ORACLE["train/maps_warped"], 5e-5)


@pytest.mark.parametrize("case", range(5))
def test_warp_and_its_way_back(case):
    oracle = np.load(DATA / "warp.npz")
    warp = Warp(*(jnp.asarray(oracle[name][case], jnp.float32) for name in ("angle", "translate", "scale")))
    assert_close(jax.jit(warp_image)(oracle["image"], warp), oracle["warped"][case], 2e-5)
    back = jax.jit(warp_back, static_argnums=2)(oracle["map"], warp, 28)
    np.testing.assert_array_equal(back, oracle["unwarped"][case])


@pytest.mark.parametrize("num_devices", [1, 4])
def test_every_loss_and_gradient(num_devices):
    method = method_for(
        tiny_model(), SETTINGS | {"train.num_devices": num_devices}, method_type=WithOracleDraws
    )
    grads, logged = sharded_gradients(method, tiny_model().params, BATCH)

    for name, expected in under("loss/").items():
        assert_close(logged[f"loss/{name}"], expected, 1e-5)
    assert len(grads) == len(under("grad/"))
    for key, expected in under("grad/").items():
        assert_close(in_torch_layout(grads)[key], expected, 1e-4)


def test_three_adam_steps():
    # The oracle's rates are those of batch 32, and its batch is 4.
    rates = {"backbone": 1e-6, "prototypes": 1e-3, "modulation": 1e-2, "classifier": 1e-2}
    settings = SETTINGS | {f"optimizer.rates.{group}": rate * 1.414 * 2 for group, rate in rates.items()}
    method = method_for(tiny_model(), settings, method_type=WithOracleDraws)
    step, state, frozen, plan = step_for(method, tiny_model().params)

    history = []
    for _ in range(3):
        state, metrics = step(state, frozen, plan.place(BATCH))
        history.append(metrics)

    assert_close(history[0]["train/gradient_norm"], ORACLE["grad_norm"], 1e-4)
    assert_close([logged["loss/total"] for logged in history], ORACLE["total_by_step"], 2e-4)
    tolerances = {"cls_token": 2e-7, "reg_token": 2e-7, "pos_embed": 2e-7, "modulation.bias": 5e-4}
    for key, expected in under("after3/").items():
        assert_close(in_torch_layout(state.params)[key], expected, tolerances.get(key, 2e-5))
