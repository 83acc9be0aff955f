import jax
import numpy as np
import pytest

from pdisco_jax.backbones.vit import ViT
from pdisco_jax.methods.base import Network
from pdisco_jax.weights import dinov2
from pdisco_jax.weights.loading import load_backbone
from tests.helpers import DATA, assert_close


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
