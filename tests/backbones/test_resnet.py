import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pdisco_jax
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.methods.network import Network
from pdisco_jax.methods.prototypes.foreground import papr_saliency
from pdisco_jax.runtime import devices
from tests.helpers import DATA, TINY_RESNET, assert_close, load_backbone, waves

ORACLE = np.load(DATA / "resnet.npz")
PIXELS = np.random.default_rng(0).integers(256, size=(4, 112, 112, 3), dtype=np.uint8)


@pytest.mark.optimised
@pytest.mark.parametrize("source", ["resnet18.tv_in1k", "resnet50.a1_in1k"])
def test_real_weights_match_timm(source):
    spec, params = load_backbone(f"timm/{source}")
    tokens = jax.jit(Network(spec.module(Compute()), None).tokens)(params, waves(224))
    assert_close(tokens[0, ::3, ::3], ORACLE[source.partition(".")[0]], 2e-4)
    if not spec.bottleneck:
        assert_close(papr_saliency(tokens, 16)[0], ORACLE["papr"], 2e-5)


def test_batch_statistics_span_the_devices():
    spec, params = load_backbone(str(TINY_RESNET)).resized(112)
    module, specs = spec.module(Compute(remat=True)), (devices.BY_IMAGE, devices.REPLICATED)
    train = devices.per_device(
        lambda x: Network(module, None).train_backbone(params, x), devices.make_mesh(4), specs[0], specs
    )
    grids, statistics = jax.jit(train)(PIXELS / np.float32(255))
    assert_close(grids.tokens[:, ::3, ::3], ORACLE["training/tokens"], 2e-4)
    for name in ("mean", "var"):
        assert_close(
            statistics[f"backbone/stage_0_block_0/unit_2/norm/{name}"], ORACLE[f"training/{name}"], 1e-4
        )


@pytest.mark.parametrize("code", ["original", "later"])
def test_pdisconet_checkpoints_convert_and_return(tmp_path, pdisco, code):
    """PDiscoFormer's authors re-implemented it, with another enlargement and with normalised pixels."""
    tensors = {
        key: x for key, x in load_file(TINY_RESNET).items() if code == "original" or "batchnorm." not in key
    }
    save_file(tensors, tmp_path / "theirs.safetensors")
    pdisco("convert", tmp_path / "theirs.safetensors", tmp_path / "ours", "--image-size=112")
    result = pdisco_jax.load(tmp_path / "ours").predict(PIXELS)
    assert_close(result.part_maps, ORACLE[f"{code}/maps"], 5e-5)
    assert_close(result.logits, ORACLE[f"{code}/logits"], 5e-5)
    pdisco("convert", tmp_path / "ours", tmp_path / "back.safetensors", "--to=torch")
    weights = {key: x for key, x in tensors.items() if not key.endswith("num_batches_tracked")}
    np.testing.assert_equal(load_file(tmp_path / "back.safetensors"), weights)
