"""The authors' tiny model, and small ways to build and run things."""

import functools
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file

from pdisco_jax import devices
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.backbones.vit import ViT
from pdisco_jax.config import default_config
from pdisco_jax.methods.pdiscoformer.method import PDiscoFormer
from pdisco_jax.training.step import BY_PASS, BatchPlan, gradients, split_params
from pdisco_jax.weights.loading import load_model

DATA = Path(__file__).parent / "data"
TINY = DATA / "pdiscoformer_tiny.safetensors"
VIT_SMALL = "timm/vit_small_patch14_reg4_dinov2.lvd142m"


@functools.cache
def tiny_model():
    return load_model(str(TINY))


def tiny_backbone_tensors():
    return {key: x for key, x in load_file(TINY).items() if not key.startswith(("fc_", "modulation"))}


def make_config(settings):
    config = default_config()
    config.update_from_flattened_dict(settings)
    return config


def method_for(model, settings, compute=None, method_type=PDiscoFormer):
    config = make_config({"model.num_parts": model.head.num_parts} | settings)
    return method_type(config, ViT(model.backbone, compute or Compute()), model.head.num_classes)


def random_batch(model, size, seed=0):
    rng, side = np.random.default_rng(seed), model.backbone.image_size
    return {
        "image": rng.integers(256, size=(size, side, side, 3), dtype=np.uint8),
        "label": rng.integers(model.head.num_classes, size=size, dtype=np.int32),
    }


def sharded_gradients(method, params, batch):
    """The step's own gradients before clipping, and its logged values."""
    plan = BatchPlan.of(method.config.train)
    trained, frozen = split_params(method, params)
    specs = (devices.REPLICATED, devices.REPLICATED, BY_PASS, devices.REPLICATED)
    function = devices.per_device(functools.partial(gradients, method), plan.mesh, specs, devices.REPLICATED)
    frozen = method.network.cast_for_products(frozen)
    return jax.device_get(jax.jit(function)(trained, frozen, plan.place(batch), jax.random.key(0)))


def assert_close(actual, expected, atol):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)


def assert_trees_close(actual, expected, atol):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=atol, err_msg=name)


def cosine(first, second):
    first, second = np.ravel(first).astype(float), np.ravel(second).astype(float)
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)
