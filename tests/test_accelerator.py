"""What only a GPU or a TPU can show. These need no data and no network."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from pdisco_jax.backbones.compute import Compute, choose_compute
from pdisco_jax.backbones.vit import SIZES
from pdisco_jax.workflows.train import train
from tests.helpers import (
    TINY,
    TINY_RESNET,
    assert_trees_close,
    cosine,
    method_for,
    random_batch,
    sharded_gradients,
    tiny_config,
    tiny_method,
    tiny_model,
)
from tests.methods.test_pdiscoformer_oracle import BATCH, ORACLE, SETTINGS, WithOracleDraws

pytestmark = pytest.mark.accelerator


@pytest.mark.parametrize(("size", "grid"), [("small", 16), ("base", 16), ("base", 37)])
def test_the_fused_kernel_passes_its_check(size, grid):
    expected = {"gpu": "cudnn", "tpu": "pallas"}[jax.default_backend()]
    assert choose_compute(dataclasses.replace(SIZES[size], grid=grid)) == Compute("bfloat16", expected)


def test_float32_gives_the_authors_losses():
    method = method_for(tiny_model(), SETTINGS | {"train.num_devices": 1}, method_type=WithOracleDraws)
    _, logged = sharded_gradients(method, tiny_model().params, BATCH)
    expected = {name: value for name, value in ORACLE.items() if name.startswith("loss/")}
    assert_trees_close({name: logged[name] for name in expected}, expected, 1e-4)


@pytest.mark.parametrize("image_size", [224, 518])
def test_the_tuned_step_on_all_devices_follows_float32_on_one(image_size):
    model, batch_size = tiny_model(image_size), 2 * jax.device_count()
    settings, batch = {"train.batch_size": batch_size, "train.group_size": 2}, random_batch(model, batch_size)
    tuned = choose_compute(model.network.spec)
    grads, _ = sharded_gradients(method_for(model, settings, tuned), model.params, batch)
    exact, _ = sharded_gradients(method_for(model, settings | {"train.num_devices": 1}), model.params, batch)
    assert min(cosine(grads[name], exact[name]) for name in exact) > 0.99


@pytest.mark.parametrize(
    ("config", "backbone"),
    [
        ("prototypes_cub:rollout", TINY),
        ("baselines/tesnet", TINY),
        ("baselines/pdisconet_resnet", TINY_RESNET),
    ],
)
def test_the_other_methods_tuned_losses_follow_float32(config, backbone):
    def losses(precision):
        settings = {"data.image_size": 224, "train.batch_size": 4 * jax.device_count()}
        settings |= {"train.group_size": 4} if backbone == TINY_RESNET else {}
        settings |= {"model.precision": precision, "model.inserted_blocks": int(backbone == TINY)}
        method, params = tiny_method(config, settings, backbone)
        grads, logged = sharded_gradients(
            method, params, random_batch(method.network, settings["train.batch_size"])
        )
        assert all(np.isfinite(x).all() for x in grads.values())
        return {name: float(x) for name, x in logged.items() if name.startswith("loss/")}

    assert losses("bfloat16") == pytest.approx(losses("float32"), rel=0.05, abs=0.01)


def test_a_whole_run(tmp_path):
    batch_size = 4 * jax.device_count()
    train(tiny_config(tmp_path, {"train.batch_size": batch_size}), tmp_path / "run")
    scores = json.loads((tmp_path / "run/metrics.json").read_text())
    assert scores["images"] == 64
    assert np.isfinite([scores["nmi"], scores["keypoint_error"]]).all()
