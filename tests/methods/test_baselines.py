"""Each baseline's terms against plain loops over its paper's formulas, through the real step."""

import itertools
import subprocess
import sys

import jax
import numpy as np
import pytest
import scipy.stats
from scipy.signal import correlate2d
from scipy.special import expit, log_softmax, softmax

from pdisco_jax.discovery.sample import Sample
from pdisco_jax.methods.baselines import dino_kmeans, huang
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.training.optimizer import make_optimizer, make_schedule
from tests.helpers import (
    TINY_RESNET,
    assert_close,
    assert_trees_close,
    random_batch,
    sharded_gradients,
    tiny_method,
)

RNG = np.random.default_rng(0)
LABELS = np.array([0, 3, 3, 1], np.int32)
FOUR = {"train.batch_size": 4, "train.num_devices": 2}


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def cross_entropy(logits):
    return -log_softmax(logits, axis=1)[range(4), LABELS].mean()


def losses_of(method, params, features, stage=None):
    _, logged = sharded_gradients(method, params, {"features": features, "label": LABELS}, stage)
    return {name.removeprefix("loss/"): x for name, x in logged.items() if name.startswith("loss/")}


@pytest.mark.parametrize("name", ["protopnet", "tesnet", "evalprotopnet"])
def test_the_protopnet_family(name):
    method, params = tiny_method(f"baselines/{name}", FOUR | {"model.inserted_blocks": 2})
    params = {
        key: np.asarray(x) + 0.2 * RNG.normal(size=x.shape) * (key == "head/classifier")
        for key, x in params.items()
    }
    stream = RNG.normal(size=(4, 21, 64)).astype(np.float32)
    deep, shallow = np.reshape(method.network.tokens(params, {"stream": stream}), (4, 16, 64)), stream[:, 5:]
    z = deep @ params["head/adapter_0/kernel"] + params["head/adapter_0/bias"]
    if name != "evalprotopnet":
        z = np.maximum(z, 0) @ params["head/adapter_1/kernel"] + params["head/adapter_1/bias"]
    z, p, w = expit(z), params["head/prototypes"].astype(float), params["head/classifier"]

    if name == "protopnet":
        d = ((z[:, :, None, None] - p) ** 2).sum(-1)
        maps = np.log((d + 1) / (d + 1e-4))
    else:
        d, maps = -np.einsum("bnd,ckd->bnck", unit(z), unit(p)), np.einsum("bnd,ckd->bnck", z, unit(p))
    g = maps.max(axis=1)
    terms = {
        "cluster": np.mean([d[b, :, y].min() for b, y in enumerate(LABELS)]),
        "separation": -np.mean([np.delete(d[b], y, axis=1).min() for b, y in enumerate(LABELS)]),
    }
    if name == "evalprotopnet":
        terms["classification"] = cross_entropy(3 * (softmax(w, axis=1) * g).sum(-1))
        peaks = [(b, maps[b, :, y, k].argmax()) for b, y in enumerate(LABELS) for k in range(3)]
        gaps = [unit(deep[b]) @ unit(deep[b, n]) - unit(shallow[b]) @ unit(shallow[b, n]) for b, n in peaks]
        terms["alignment"] = np.maximum(np.abs(gaps) - 0.1, 0).mean()
    else:
        terms["classification"] = cross_entropy(sum(g[:, :, k] @ w[k] for k in range(3)))
        terms["sparsity"] = sum(np.abs(w[:, a, b]).sum() for a, b in itertools.permutations(range(5), 2))
    if name != "protopnet":
        terms["orthonormality"] = sum(np.abs(x @ x.T - np.eye(3)).sum() for x in p)
    if name == "tesnet":
        terms["subspace"] = (
            -sum(np.linalg.norm(a.T @ a - b.T @ b) for a, b in itertools.combinations(p, 2)) / 2**0.5
        )
    weights = {"cluster": 0.8, "separation": 0.08, "alignment": 0.5, "subspace": 1e-7, "classification": 1}
    total = sum(weights.get(term, 1e-4) * value for term, value in terms.items())
    assert losses_of(method, params, {"stream": stream}) == pytest.approx(terms | {"total": total}, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("protopnet", [1] * 5 + [1, 1, 1, 1, 0.1, 0.1] + [1] * 20),
        ("tesnet", [1] * 5 + [1, 1, 1, 1, 0.1, 0.1] + [1] * 20 + [0.1] * 3 + [0.01] * 5 + [0.001]),
        ("evalprotopnet", [1] * 5 + [1, 1, 0.2, 0.2, 0.2, 0.04, 0.04]),
    ],
)
def test_the_familys_rates_by_epoch(name, expected):
    method, _ = tiny_method(f"baselines/{name}", {"model.inserted_blocks": 1})
    factors = [
        make_schedule(method.config, stage, 1)(epoch)
        for stage in method.stages()
        for epoch in range(stage.epochs)
    ]
    assert factors == pytest.approx(expected, rel=1e-5)
    warm_up = method.stages()[0]
    assert (method.rate("backbone/block_2/qkv/kernel", warm_up), method.rate("head/prototypes", warm_up)) == (
        0,
        3e-3,
    )


def test_sgd_has_momentum_and_coupled_decay():
    method, _ = tiny_method(
        "baselines/huang", {"optimizer.schedule": "constant", "data.image_size": 112}, TINY_RESNET
    )
    optimizer, params = make_optimizer(method, *method.stages(), 10), {"head/prototypes": np.float32(100)}
    first, state = optimizer.update({"head/prototypes": np.float32(1)}, optimizer.init(params), params)
    second, _ = optimizer.update({"head/prototypes": np.float32(0)}, state, params)
    assert [x["head/prototypes"] for x in (first, second)] == pytest.approx(
        [-0.0105, -0.01 * (0.9 * 1.05 + 0.05)]
    )


@pytest.mark.parametrize("count", [4, 3000])  # the prior differs from 1 only in a large batch
def test_the_shaping_loss(count):
    maps, taps = RNG.uniform(size=(4, 7, 7, 2)), np.exp(-(np.arange(-2, 3) ** 2) / (2 * 0.4**2))
    kernel = np.outer(taps, taps) / taps.sum() ** 2
    peaks = [[correlate2d(image[..., k], kernel, "valid").max() for k in range(2)] for image in maps]
    assert_close(huang.occurrences(maps), peaks, 1e-6)
    peaks, prior = (
        RNG.uniform(size=(count, 2)),
        scipy.stats.beta(1, 0.001).ppf((np.arange(count) + 0.5) / count),
    )
    expected = np.abs(np.log(np.sort(peaks, axis=0) + 1e-5) - np.log(prior[:, None] + 1e-5)).mean()
    assert_close(huang.shaping(peaks), expected, 1e-6)


def test_region_grouping_assigns_pools_and_splits_its_logits():
    method, params = tiny_method("baselines/huang", {"data.image_size": 112}, TINY_RESNET)
    params = {name: np.asarray(x) + 0.1 * RNG.uniform(size=x.shape) for name, x in params.items()}
    tokens, centres = 0.3 * RNG.normal(size=(2, 7, 7, 32)), params["head/prototypes"]
    shares = softmax(
        -((tokens[..., None, :] - centres) ** 2).sum(-1) / expit(params["head/prototypes_spread"]), axis=-1
    )
    regions = unit(np.einsum("bhwk,bhwd->bkd", shares, tokens) / shares.sum(axis=(1, 2))[..., None] - centres)
    outputs = jax.jit(method.network.apply_head)(params, tokens)
    assert_close(outputs.maps[..., :-1], shares, 1e-5)
    assert_close(outputs.embeddings, regions, 1e-4)
    assert (outputs.maps[..., -1].max(), np.ptp(outputs.part_logits, axis=1).min() > 0) == (0, True)


@pytest.mark.parametrize("name", ["pdisconet", "pdisconet_resnet"])
def test_pdisconets_losses(name):
    settings = FOUR | {
        "train.group_size": 4,
        "data.image_size": 112,
        "model.backbone_output": "final",
        "model.part_dropout": 0,
    }
    method, params = tiny_method(f"baselines/{name}", settings)
    scale = params["head/modulation_scale"] = RNG.uniform(0.5, 2, (4, 64))
    tokens = RNG.normal(size=(4, 8, 8, 64))
    maps = softmax(-((tokens[..., None, :] - np.asarray(params["head/prototypes"])) ** 2).sum(-1), axis=-1)
    pooled = np.einsum("bhwk,bhwd->bkd", maps, tokens) / 64
    counted = maps[:, 2:-2, 2:-2] if name == "pdisconet_resnet" else maps[..., :-1]
    peaks = [
        max(correlate2d(x, np.ones((3, 3)) / 9, "valid").max() for x in channel)
        for channel in np.moveaxis(counted, 3, 0)
    ]
    places = np.stack(np.indices((8, 8)), axis=-1) / 8
    spreads = [
        x * ((places - np.tensordot(x, places, 2) / x.sum()) ** 2).sum(-1)
        for x in np.concatenate(np.moveaxis(maps, 3, 0)[:-1])
    ]
    terms = {
        "classification": cross_entropy(
            ((pooled * scale)[:, :-1] @ np.asarray(params["head/classifier"])).mean(axis=1)
        ),
        "concentration": np.mean(spreads),
        "presence": 1 - np.mean(peaks),
        "orthogonality": np.mean([(x @ x.T - np.eye(4)) ** 2 for x in unit(pooled)]),
        "equivariance": 0,
    }
    unwarped = {"warped_tokens": tokens, "angle": np.zeros(4), "shift": np.zeros((4, 2)), "scale": np.ones(4)}
    losses = losses_of(method, params, {"tokens": tokens} | unwarped)
    assert {term: losses[term] for term in terms} == pytest.approx(terms, abs=1e-5)
    assert losses["total"] == pytest.approx(np.dot([2, 1000, 1, 1, 1], list(terms.values())), rel=1e-5)


def test_a_resnets_gradients_and_statistics_are_the_same_on_one_and_four_devices():
    def step(count):
        settings = FOUR | {"train.num_devices": count, "data.image_size": 84}
        method, params = tiny_method("baselines/huang", settings, TINY_RESNET)
        return sharded_gradients(method, params, random_batch(method.network, 4))

    (grads, logged), (sharded_grads, sharded_logged) = step(1), step(4)
    assert np.abs(grads["backbone/stem/convolution/kernel"]).max() > 0.01
    assert {"backbone/stem/norm/mean", "head/norm/var"} <= logged.keys()
    assert_trees_close(sharded_grads | sharded_logged, grads | logged, 2e-3)


def test_k_means_keeps_the_salient_clusters_as_parts():
    kinds = np.tile(np.repeat([0, 1, 2, 3], 4), (12, 1))
    tokens = (np.eye(4, 64)[kinds] + 0.05 * RNG.normal(size=(12, 16, 64))).astype(np.float32)
    method, _ = tiny_method("baselines/dino_kmeans", {"model.num_parts": 2})
    assert (
        dino_kmeans.up_to_the_elbow(tokens.reshape(-1, 64), 0).n_clusters == 5
    )  # the first that gains nothing
    params = method.init(None, lambda: Sample(tokens, np.where(kinds < 2, 5.0, 0.1)))
    found = method.network.apply_head(params, tokens.reshape(12, 4, 4, 64)).maps.argmax(-1).reshape(12, 16)
    pairs = set(zip(kinds.ravel().tolist(), np.ravel(found).tolist(), strict=True))
    assert pairs - {(2, 2), (3, 2)} in ({(0, 0), (1, 1)}, {(0, 1), (1, 0)})
    with pytest.raises(UserError, match="no foreground"):
        method.init(None, lambda: Sample(tokens, np.ones((12, 16))))


def test_the_main_path_imports_no_baseline_and_no_torch():
    modules = ", ".join(
        f"pdisco_jax.{x}"
        for x in ("cli", "workflows.train", "workflows.evaluate", "workflows.predict", "weights.convert")
    )
    check = "assert 'baselines' not in str(sys.modules) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; {check}"], check=True)
