import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pdisco_jax.backbones.vit import ViT
from pdisco_jax.methods.network import Network
from pdisco_jax.weights import dinov2
from pdisco_jax.weights.loading import load_backbone
from tests.helpers import DATA, VIT_SMALL, assert_close

pytestmark = pytest.mark.optimised


def waves(side):
    x, y = np.meshgrid(np.arange(side) / side, np.arange(side) / side)
    channels = [np.sin(9 * x + 4 * y**2), np.cos(13 * x * y), np.sin(7 * y - 3 * x**2)]
    return np.stack(channels, axis=-1)[None].astype(np.float32)


def tokens_of(source, side):
    spec, params = dinov2.resize(*load_backbone(source), side)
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
