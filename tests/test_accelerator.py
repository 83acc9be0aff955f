"""What only a GPU or a TPU can show. These need no data and no network."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pdisco_jax
from pdisco_jax.backbones.compute import Compute, choose_compute
from pdisco_jax.backbones.vit import SIZES
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.batching import Batcher
from pdisco_jax.workflows.train import train
from tests.helpers import (
    DATA,
    TINY,
    TINY_RESNET,
    assert_close,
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


@pytest.mark.parametrize(
    ("precision", "share", "tolerance"), [("float32", 0.999, 1e-3), ("auto", 0.99, 0.03)]
)
def test_a_stored_model_gives_the_masks_that_a_cpu_gave(precision, share, tolerance):
    expected = np.load(DATA / "format_3/predictions.npz")
    model = pdisco_jax.load(DATA / "format_3/model", precision)
    result = model.predict(sorted(DATA.glob("format_2/photos/*/0.png")), masks=True)
    assert_close(result.probabilities, expected["probabilities"], tolerance)
    assert np.mean(np.stack(result.masks) == expected["masks"]) > share


def test_a_run_that_is_taught_objects_finds_them(tmp_path, pdisco):
    photos, masks = DATA / "format_2/photos", DATA / "format_2/masks"
    taught = shutil.copytree(masks, tmp_path / "taught", ignore=shutil.ignore_patterns("1.png", "2.png"))
    words = ["--from", DATA / "format_2/model", "--data", photos, "--exact-copies", "--teach", taught]
    pdisco("train", "--config=folder", *words, "--workdir", tmp_path / "run")
    pdisco("predict", tmp_path / "run", photos, "--out", tmp_path / "found")
    assert json.loads(pdisco("score", tmp_path / "found", masks, "--json"))["photo_iou"] > 80


def test_a_batch_that_really_does_not_fit_is_retried_smaller():
    mesh = devices.make_mesh(1)
    rows = devices.memory_pool(mesh) // 20 // (4 * 2**15)  # so that 20 images would fill the pool

    def greedy(_, batch):
        huge = jnp.broadcast_to(batch["x"][:, None, None], (len(batch["x"]), rows, 2**15))
        return jax.lax.optimization_barrier(huge + jnp.arange(2**15)).max(axis=(1, 2))

    batcher = Batcher(mesh, 64)
    outputs = batcher.run(greedy, None, [{"x": np.float32(x)} for x in range(100)])
    assert outputs == [x + 2**15 - 1 for x in range(100)]
    assert batcher.batch_size <= 16
