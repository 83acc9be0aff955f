import types

import numpy as np
import pytest

from pdisco_jax.backbones.compute import Compute
from pdisco_jax.backbones.vit import SIZES
from pdisco_jax.methods.network import Network
from pdisco_jax.methods.pdiscoformer.head import PartHead
from pdisco_jax.pipeline.batch_size import choose_batch_size
from pdisco_jax.pipeline.model import PartModel


def batch_size(grid, attention, pool_gb, devices=1, parts=8, enlargement=1):
    card = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": int(1e9 * pool_gb)})
    mesh = types.SimpleNamespace(devices=np.array([card] * devices), local_devices=[card], size=devices)
    backbone = SIZES["base"].replace(grid=grid).module(Compute("bfloat16", attention))
    return choose_batch_size(PartModel(Network(backbone, PartHead(parts, 200, enlargement)), {}), mesh)


@pytest.mark.parametrize(
    ("grid", "attention", "pool_gb", "expected"),
    [
        (16, "cudnn", 60, 248),
        (37, "cudnn", 60, 48),
        (37, "cudnn", 8, 48),
        (37, "xla", 8, 8),
        (37, "xla", 2, 3),
    ],
)
def test_the_batch_follows_the_memory_and_the_attention_kernel(grid, attention, pool_gb, expected):
    assert batch_size(grid, attention, pool_gb) == expected


def test_large_outputs_on_many_devices_are_bounded_for_the_host():
    size = batch_size(16, "cudnn", 60, devices=4, parts=50, enlargement=7)
    assert size % (4 * 8) == 0
    assert 2**27 < size * 112**2 * 51 * 4 <= 2**28
