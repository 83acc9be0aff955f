import dataclasses

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import softmax

from pdisco_jax.backbones.vit import SIZES, ViT
from pdisco_jax.methods.network import Network, backbone_variables
from tests.helpers import DATA, VIT_SMALL, assert_close, load_backbone, tiny_model, waves

pytestmark = pytest.mark.optimised


def tokens_of(source, side):
    spec, params = load_backbone(source).resized(side)
    return jax.jit(Network(ViT(spec), None).tokens)(params, waves(side)).reshape(-1, spec.width)


@pytest.mark.parametrize(("size", "side"), [("small", 224), ("small", 518), ("base", 224)])
def test_tokens_of_real_weights_match_timm(size, side):
    oracle = np.load(DATA / "dinov2_reg.npz")
    tokens = tokens_of(f"timm/vit_{size}_patch14_reg4_dinov2.lvd142m", side)
    assert_close(tokens[oracle[f"{size}_{side}/index"]], oracle[f"{size}_{side}/tokens"], 2e-4)


@pytest.mark.parametrize("side", [224, 518])
def test_tokens_without_registers_match_transformers(side):
    oracle = np.load(DATA / "dinov2_transformers.npz")
    tokens = tokens_of("facebook/dinov2-small", side)
    assert_close(tokens[oracle[f"small_{side}/index"]], oracle[f"small_{side}/tokens"], 2e-4)


def test_the_timm_and_transformers_releases_give_the_same_tokens():
    assert_close(tokens_of("facebook/dinov2-with-registers-small", 224), tokens_of(VIT_SMALL, 224), 1e-5)


@pytest.mark.parametrize("layout", ["transformers", "facebookresearch"])
def test_the_giants_swiglu_matches_transformers(tmp_path, layout):
    tensors = load_file(DATA / "swiglu_tiny.safetensors")
    save_file(
        tensors if layout == "transformers" else as_facebookresearch(tensors), tmp_path / "g.safetensors"
    )
    expected = np.load(DATA / "dinov2_transformers.npz")["swiglu_42/tokens"]
    assert_close(tokens_of(str(tmp_path / "g.safetensors"), 42), expected, 5e-5)


@pytest.mark.parametrize("count", [1, 2])
def test_a_freshly_expanded_backbone_equals_the_original(count):
    model = tiny_model()
    spec, params = model.network.spec.expanded(model.params, count)
    network, expected = (
        Network(ViT(spec), None),
        Network(ViT(model.network.spec), None).tokens(model.params, waves(98)),
    )
    features = network.features(params, waves(98))
    assert (spec.depth, "stream" in features) == (2 + count, True)
    for inputs in (waves(98), features):
        grids = network.grids(params, inputs)
        assert_close(np.stack([grids.tokens, grids.frozen]), np.stack([expected] * 2), 1e-6)


@pytest.mark.parametrize(("count", "places"), [(1, [12]), (3, [4, 9, 14]), (5, [2, 5, 9, 12, 16])])
def test_each_inserted_block_copies_the_one_before_it(count, places):
    params = {
        f"backbone/block_{n}/{x}/kernel": np.array(n + 1) for n in range(12) for x in ("qkv", "mlp_out")
    }
    spec, params = SIZES["small"].expanded(params, count)
    qkv, mlp_out = (
        [params[f"backbone/block_{n}/{x}/kernel"] for n in range(spec.depth)] for x in ("qkv", "mlp_out")
    )
    assert spec.insertions == places == np.flatnonzero(np.equal(mlp_out, 0)).tolist()
    assert np.delete(qkv, places).tolist() == list(range(1, 13))
    assert all(qkv[n] == qkv[n - 1] for n in places)


def test_rollout_and_keys_follow_from_each_blocks_projections():
    model, product = tiny_model(), np.eye(54)
    _, state = ViT(model.network.spec).apply(
        backbone_variables(model.network.spec, model.params), waves(98), mutable="intermediates"
    )
    for index in range(2):
        query, key = (np.array(x[0, :, 0]) for x in state["intermediates"]["query_and_key"][index])
        mixed = softmax(query @ key.T / 8, axis=1) + np.eye(54)
        product = mixed / mixed.sum(axis=1, keepdims=True) @ product
    features = Network(ViT(model.network.spec), None).features(model.params, waves(98), rollout=True)
    assert_close(features["rollout"].ravel() / 49, product[0, 5:], 1e-6)
    of_keys = Network(ViT(dataclasses.replace(model.network.spec, output="keys")), None)
    assert_close(of_keys.tokens(model.params, waves(98)).reshape(49, -1), key[5:], 1e-6)


def as_facebookresearch(tensors):
    layers = {
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        "norm": "layernorm",
        "blocks.0.norm1": "encoder.layer.0.norm1",
        "blocks.0.norm2": "encoder.layer.0.norm2",
        "blocks.0.attn.proj": "encoder.layer.0.attention.output.dense",
        "blocks.0.mlp.w12": "encoder.layer.0.mlp.weights_in",
        "blocks.0.mlp.w3": "encoder.layer.0.mlp.weights_out",
    }
    renamed = {name: tensors[f"embeddings.{name}"] for name in ("cls_token", "register_tokens", "mask_token")}
    renamed["pos_embed"] = tensors["embeddings.position_embeddings"]
    renamed |= {f"blocks.0.ls{n}.gamma": tensors[f"encoder.layer.0.layer_scale{n}.lambda1"] for n in (1, 2)}
    for kind in ("weight", "bias"):
        renamed |= {f"{new}.{kind}": tensors[f"{old}.{kind}"] for new, old in layers.items()}
        renamed[f"blocks.0.attn.qkv.{kind}"] = np.concatenate(
            [tensors[f"encoder.layer.0.attention.attention.{x}.{kind}"] for x in ("query", "key", "value")]
        )
    return renamed
