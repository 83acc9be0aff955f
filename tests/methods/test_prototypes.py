"""Part prototypes against the values that their authors' code computed, and on awkward batches."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from pdisco_jax.backbones.base import Grids
from pdisco_jax.discovery.sample import Sample
from pdisco_jax.methods.network import Network
from pdisco_jax.methods.per_class import cosines
from pdisco_jax.methods.prototypes import clustering, foreground
from pdisco_jax.methods.prototypes.method import PartPrototypes
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.devices import BY_IMAGE
from tests.helpers import (
    DATA,
    assert_close,
    assert_trees_close,
    random_batch,
    sharded_gradients,
    task_of,
    tiny_method,
)

ORACLE = dict(np.load(DATA / "prototypes_step.npz"))
TOKENS, FROZEN, FOREGROUND = (
    ORACLE[name].reshape(6, 6, 6, *ORACLE[name].shape[2:])
    for name in ("tokens", "frozen_tokens", "foreground")
)
LABELS = ORACLE["labels"].astype(np.int32)
HEAD = {"head/prototypes": ORACLE["prototypes"], "head/classifier": ORACLE["class_weights"]}


def on_devices(function, count=2):
    return jax.jit(devices.per_device(function, devices.make_mesh(count), BY_IMAGE, BY_IMAGE))


@dataclasses.dataclass(frozen=True)
class GivenTokens(Network):
    """The oracle's tokens stand as a trained parameter, so that the step gives their gradient."""

    def grids(self, params, inputs):
        return Grids(params["backbone/block_2/tokens"][inputs["index"].astype(int)], inputs["frozen"], None)


class GivenForeground(PartPrototypes):
    def find_foreground(self, params, frozen, features):
        return features["foreground"] > 0


@pytest.mark.parametrize("num_devices", [1, 3])
def test_losses_and_gradients(num_devices):
    plain, _ = tiny_method("prototypes_cub", {"train.batch_size": 6, "train.num_devices": num_devices})
    method = GivenForeground(plain.config, plain.network.backbone.spec, task_of(4))
    method.network = GivenTokens(method.network.backbone, method.network.head)
    batch = {"features": {"index": np.arange(6), "frozen": FROZEN, "foreground": FOREGROUND}, "label": LABELS}
    grads, logged = sharded_gradients(method, HEAD | {"backbone/block_2/tokens": TOKENS}, batch)
    for name in ("loss/classification", "loss/contrast"):
        assert_close(logged[name], ORACLE[name], 1e-5)
    assert_close(grads["backbone/block_2/tokens"].reshape(6, 36, 24), ORACLE["grad/tokens"], 1e-5)
    assert_close(grads["head/classifier"], ORACLE["grad/class_weights"], 1e-5)
    assert not grads["head/prototypes"].any()
    assert_close(method.network.apply_head(HEAD, TOKENS).logits, ORACLE["logits"], 1e-5)


@pytest.mark.parametrize("num_devices", [1, 3])
def test_similarities_assignments_and_updated_prototypes(num_devices):
    def cluster(tokens, frozen, labels, mask):
        similarities, patches = cosines(tokens, ORACLE["prototypes"]), clustering.Patches(labels, mask, 4)
        assigned = clustering.assign(similarities, patches)
        moved = clustering.updated(ORACLE["prototypes"], frozen, assigned, patches)
        return similarities, 3 * patches.classes + assigned, moved[None]

    similarities, assigned, moved = on_devices(cluster, num_devices)(TOKENS, FROZEN, LABELS, FOREGROUND)
    assert_close(similarities.reshape(6, 36, 5, 3), ORACLE["similarity"], 1e-5)
    np.testing.assert_array_equal(assigned.reshape(6, 36), ORACLE["assignment"])
    assert_close(moved, np.stack([ORACLE["prototypes_after"]] * num_devices), 1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_the_principal_component_finds_the_object_whatever_its_sign(seed):
    rng, inside = np.random.default_rng(seed), np.zeros((4, 8, 8), bool)
    inside[:, 1 + seed // 2 : 7, 1 : 7 - seed] = True  # more than half of the image, and less
    tokens = rng.normal(size=(2, 16))[inside.astype(int)] + 0.1 * rng.normal(size=(4, 8, 8, 16))
    scores = on_devices(foreground.principal_scores)(tokens)
    rows = (tokens / np.linalg.norm(tokens, axis=-1, keepdims=True)).reshape(-1, 16)
    first = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)[0][:, 0]
    assert abs(np.corrcoef(first, np.ravel(scores))[0, 1]) > 0.99999
    for sign in (1, -1):
        np.testing.assert_array_equal(on_devices(foreground.cut_and_orient)(sign * scores), inside)


def test_the_clustered_init_shares_its_parts_among_classes_and_knows_the_object():
    rng, kinds = np.random.default_rng(0), np.zeros((12, 8, 8), int)
    kinds[:, 2:4, 2:6], kinds[:, 4:6, 2:6] = 1, 2
    looks = np.eye(64)[[0, 1, 1]] * 3 + np.eye(64)[[2, 3, 4]]
    tokens = (looks[kinds] + 0.05 * rng.normal(size=(12, 8, 8, 64))).astype(np.float32)
    signs = 0.1 + (kinds > 0).reshape(12, 64)
    method, _ = tiny_method("prototypes_folder", {"model.num_parts": 2})
    sample = Sample(tokens.reshape(12, 64, 64), signs, labels=np.arange(12) % 4, foreground=signs > 1)
    start = method.init(jax.random.key(0), lambda: sample)  # The fifth class has no image.
    np.testing.assert_array_equal(method.find_foreground(start, tokens, {}), kinds > 0)
    nearest = (start["head/prototypes"][:-1] @ looks.T).argmax(axis=-1).tolist()
    assert nearest in ([[1, 2]] * 5, [[2, 1]] * 5)


def test_fitting_cannot_move_a_patch_to_another_nearest_prototype(monkeypatch):
    """If it could, the largest part would swallow the others."""
    monkeypatch.setattr(clustering, "contrast", lambda _, assigned, __: (assigned**2).mean())
    method, params = tiny_method("prototypes_folder", {"train.batch_size": 8})
    inserted = [name for name in params if method.group_of(name) == "backbone"]
    rng, batch = np.random.default_rng(0), random_batch(method.network, 8)
    fitted = params | {x: rng.normal(size=params[x].shape).astype(np.float32) for x in inserted}
    before, after = (sharded_gradients(method, x, batch)[1] for x in (params, fitted))
    assert before["loss/classification"] != after["loss/classification"]
    assert before["loss/contrast"] == after["loss/contrast"] > 0


def test_saliency_keeps_the_top_three_fifths_of_each_image():
    saliency = np.arange(50.0).reshape(2, 5, 5)
    np.testing.assert_array_equal(foreground.most_salient(saliency), saliency % 25 >= 10)


@functools.cache
def whole_step(num_devices, stage, inserted=1):
    settings = {"train.batch_size": 4, "train.num_devices": num_devices, "model.inserted_blocks": inserted}
    method, params = tiny_method("prototypes_cub", settings)
    return sharded_gradients(method, params, random_batch(method.network, 4), method.stages()[stage])


@pytest.mark.parametrize("stage", [0, 1])
def test_one_and_four_devices_agree_from_pixels(stage):
    for one, four in zip(whole_step(1, stage), whole_step(4, stage), strict=True):
        assert_trees_close(four, one, 1e-5)


def test_only_the_inserted_blocks_and_the_class_weights_learn_and_only_in_the_second_stage():
    assert not any(x.any() for x in whole_step(1, 0)[0].values())
    grads, logged = whole_step(1, 1, inserted=2)
    assert {name.split("/")[1] for name, x in grads.items() if x.any()} == {
        "block_1",
        "block_3",
        "classifier",
    }
    assert "head/prototypes" not in logged


@pytest.mark.parametrize("stage", [0, 1])
def test_classes_with_no_patch_or_fewer_than_k_stay_finite(stage):
    plain, params = tiny_method("prototypes_cub", {"train.batch_size": 4, "model.num_parts": 20})
    method, rng = (
        GivenForeground(plain.config, plain.network.backbone.spec, task_of(5)),
        np.random.default_rng(0),
    )
    mask = np.arange(16).reshape(4, 4) < np.array([0, 1, 3, 16])[:, None, None]
    batch = {"features": {"stream": rng.normal(size=(4, 21, 64)), "foreground": mask}, "label": np.arange(4)}
    grads, logged = sharded_gradients(method, params, batch, method.stages()[stage])
    assert all(np.isfinite(x).all() for x in (*grads.values(), *logged.values()))
    if stage == 0:
        moved = np.abs(logged["head/prototypes"] - params["head/prototypes"]).max(axis=(1, 2)) > 1e-6
        assert moved.tolist() == [False, True, True, True, False, True]


def test_identical_images_of_one_colour_stay_finite():
    scores = on_devices(foreground.principal_scores)(np.ones((2, 4, 4, 8), np.float32))
    assert np.isfinite(scores).all()
