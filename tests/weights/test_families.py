"""Files that timm, transformers and Lightning saved, against the tokens that those libraries computed."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from pdisco_jax.backbones.compute import Compute
from pdisco_jax.methods.network import Network
from pdisco_jax.pipeline.encoder import Encoder, Extras
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.batching import Batcher
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.weights.backbone import Backbone
from tests.helpers import (
    DATA,
    assert_close,
    assert_trees_close,
    contiguous,
    cosine,
    load_backbone,
    tiny_method,
    waves,
)

SAVED = DATA / "saved"
ORACLE = np.load(SAVED / "tokens.npz")
TINY_CASES = [key for key in ORACLE if key.startswith(("timm_", "transformers_"))]


def tokens_of(backbone, side, compute=None):
    spec, params = backbone.resized(side)
    network = Network(spec.module(compute or Compute()), None)
    return jax.jit(network.tokens)(params, waves(side)).reshape(-1, spec.width)


@pytest.mark.parametrize("case", TINY_CASES)
def test_tokens_match_the_library_that_saved_the_file(case):
    name, side = case.split("/")
    assert_close(tokens_of(load_backbone(SAVED / name), int(side)), ORACLE[case], 2e-4)


@pytest.mark.optimised
@pytest.mark.parametrize("name", ["vit_small_patch16_224.dino", "convnext_tiny.fb_in22k_ft_in1k"])
@pytest.mark.parametrize("side", [224, 320])
def test_tokens_of_real_weights_match_timm(name, side):
    assert_close(tokens_of(load_backbone(f"timm/{name}"), side)[::11], ORACLE[f"{name}/{side}"], 2e-4)


def test_dinov3s_gradients_match_timm():
    spec, params = load_backbone(SAVED / "timm_dinov3_swiglu").resized(64)
    network = Network(spec.module(Compute()), None)
    gradients = jax.jit(jax.grad(lambda params: jnp.sin(network.tokens(params, waves(64))).sum()))(params)
    expected = {key.removeprefix("gradient/"): x for key, x in ORACLE.items() if key.startswith("gradient/")}
    assert_trees_close(Backbone(spec, jax.device_get(gradients)).to_torch(), expected, 2e-4)


def test_lightnings_checkpoint_gives_the_weights_that_it_trained():
    pytest.importorskip("torch")
    np.testing.assert_equal(load_backbone(SAVED / "lightning.ckpt"), load_backbone(SAVED / "timm_convnext"))


@pytest.mark.parametrize("name", sorted({case.split("/")[0] for case in TINY_CASES}))
def test_a_converted_backbone_is_the_same_backbone(name, tmp_path, pdisco):
    pdisco("convert", SAVED / name, tmp_path / "converted")
    np.testing.assert_equal(load_backbone(tmp_path / "converted"), load_backbone(SAVED / name))


def test_the_normalisation_comes_with_the_weights(tmp_path):
    assert load_backbone(SAVED / "timm_plain").spec.std == (0.5, 0.5, 0.5)
    satellite = load_backbone(SAVED / "timm_dinov3_satellite").spec
    assert satellite.mean == (0.430, 0.411, 0.296)
    bare = tmp_path / "dinov3_vitl16_pretrain_sat493m.safetensors"
    tensors = load_backbone(SAVED / "timm_dinov3_satellite").to_torch()
    save_file(contiguous(tensors) | {"rope_embed.periods": np.ones(4, np.float32)}, bare)
    assert load_backbone(bare).spec == satellite


def test_metas_dinov3_layout_gives_the_same_weights(tmp_path):
    plain = load_backbone(SAVED / "timm_dinov3_swiglu")
    timm, meta = plain.to_torch(), {"rope_embed.periods": np.ones(4, np.float32)}
    names = {"reg_token": "storage_tokens", "fc1_g": "w1", "fc1_x": "w2", "fc2": "w3"}
    for key, x in timm.items():
        if key.endswith("q_bias"):  # The keys' bias is stored, and masked.
            meta[key.replace("q_", "qkv.")] = np.concatenate([x, x + 1, timm[key.replace("q_", "v_")]])
            meta[key.replace("q_bias", "qkv.bias_mask")] = np.repeat(np.float32([1, 0, 1]), len(x))
        elif not key.endswith("v_bias"):
            key = re.sub(r"gamma_(\d)", r"ls\1.gamma", key)
            meta[".".join(names.get(word, word) for word in key.split("."))] = x
    save_file(contiguous(meta), tmp_path / "meta.safetensors")
    np.testing.assert_equal(load_backbone(tmp_path / "meta.safetensors"), plain)


@pytest.mark.parametrize(
    ("name", "nearest"), [("timm_dinov3", 512), ("timm_dino", 520), ("timm_convnext", 512)]
)
def test_a_size_that_does_not_suit_is_refused_with_the_nearest(name, nearest):
    with pytest.raises(UserError, match=f"try {nearest}"):
        load_backbone(SAVED / name).resized(518)


def test_a_vit_of_no_known_family_is_refused_with_the_families(tmp_path, refusal):
    save_file(contiguous(load_backbone(SAVED / "timm_plain").to_torch()), tmp_path / "model.safetensors")
    assert "DINOv2, DINOv3" in refusal("convert", tmp_path / "model.safetensors", tmp_path / "out")
    (tmp_path / "config.json").write_text('{"architecture": "vit_base_patch16_clip_quickgelu_224"}')
    assert "clip_quickgelu" in refusal("convert", tmp_path / "model.safetensors", tmp_path / "out")


def test_large_activations_survive_bfloat16_and_the_cache():
    settings = {"data.image_size": 64, "model.inserted_blocks": 1, "model.precision": "bfloat16"}
    method, params = tiny_method("folder", settings, SAVED / "timm_dinov3")
    params["backbone/block_0/mlp_out/bias"] = params["backbone/block_0/mlp_out/bias"] + 1e6 * (
        np.arange(32) == 3
    )
    network, pixels = method.network, np.uint8(127 + 127 * waves(64))
    encoder = Encoder(method, params, Batcher(devices.make_mesh(1), 1), with_colours=False)
    cached = encoder.recompute({"image": pixels}, Extras())["features"]
    assert np.abs(cached["stream"]).max() > np.finfo(np.float16).max
    expected = network.with_compute(Compute()).tokens(params, network.normalisation(pixels))
    assert cosine(network.tokens(params, network.inputs_of({"features": cached})), expected) > 0.999
