"""The authors' tiny model, and small ways to build and run things."""

import atexit
import dataclasses
import functools
import re
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention
from safetensors.numpy import load_file, save_file

from pdisco_jax.backbones.compute import Compute, choose_compute
from pdisco_jax.config import default_config
from pdisco_jax.config.files import get_config
from pdisco_jax.config.registry import import_method
from pdisco_jax.methods.base import Task
from pdisco_jax.methods.pdiscoformer.method import PDiscoFormer
from pdisco_jax.metrics.state import add_states
from pdisco_jax.runtime import devices
from pdisco_jax.training.layout import BY_MICROBATCH, BatchLayout
from pdisco_jax.training.step import (
    gradients,
    initial_state,
    make_step,
    split_params,
)
from pdisco_jax.weights import authors
from pdisco_jax.weights.backbone import Backbone
from pdisco_jax.weights.loading import load_model, load_weights
from pdisco_jax.weights.model import backbone_of
from pdisco_jax.weights.tensors import locate, read_tensors

DATA = Path(__file__).parent / "fixtures"
TINY = DATA / "pdiscoformer_tiny.safetensors"
TINY_RESNET = DATA / "pdisconet_resnet_tiny.safetensors"
VIT_SMALL = "timm/vit_small_patch14_reg4_dinov2.lvd142m"


@functools.cache
def tiny_model(image_size=98):
    model = load_model(str(TINY))
    spec, params = model.network.spec.resized(model.params, image_size)
    return model.replace(
        network=dataclasses.replace(model.network, backbone=spec.module(Compute())), params=params
    )


def tiny_backbone_tensors():
    return {key: x for key, x in load_file(TINY).items() if not key.startswith(("fc_", "modulation"))}


def load_backbone(source):
    weights = load_weights(str(source))
    return weights if isinstance(weights, Backbone) else backbone_of(weights)


def _saved_backbone(model):
    save_file(contiguous(load_backbone(model).to_torch()), path := _SCRATCH / model.name)
    return path


def contiguous(tensors):
    return {key: np.ascontiguousarray(x) for key, x in tensors.items()}


_SCRATCH = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, _SCRATCH)
VIT, RESNET = map(_saved_backbone, (TINY, TINY_RESNET))  # the tiny models without their heads


def cub10_tensors():
    """The checkpoint of a real run by the authors' code."""
    return read_tensors(locate(VIT_SMALL)) | load_file(DATA / "pdiscoformer_cub10.safetensors")


@functools.cache
def cub10_model():
    return authors.from_torch(cub10_tensors())


def tiny_settings(folder):
    """A run of two epochs of eight steps on the drawn creatures, with the tiny backbone saved in `folder`."""
    backbone = folder / "backbone.safetensors"
    save_file(tiny_backbone_tensors(), backbone)
    return {
        "data.name": "creatures",
        "data.image_size": 56,
        "model.backbone": str(backbone),
        "model.num_parts": 3,
        "train.epochs": 2,
        "train.batch_size": 16,
        "train.group_size": 4,
    }


def waves(side):
    """The synthetic image of the backbones' oracles."""
    x, y = np.meshgrid(np.arange(side) / side, np.arange(side) / side)
    channels = [np.sin(9 * x + 4 * y**2), np.cos(13 * x * y), np.sin(7 * y - 3 * x**2)]
    return np.stack(channels, axis=-1)[None].astype(np.float32)


def tiny_method(source, settings=None, backbone=TINY):
    """A config's method on a tiny backbone and five classes, with its starting parameters."""
    config = get_config(
        source, {"data.image_size": 56, "model.num_parts": 3, "model.precision": "float32"} | (settings or {})
    )
    spec, params = load_backbone(str(backbone)).fitted_to(config)
    method = import_method(config.method)(config, spec, task_of(5))
    method.network = method.network.with_compute(choose_compute(spec, config.model.precision))
    return method, params | method.init(jax.random.key(0))


def squeezed(table):
    """Without the padding that aligns its columns."""
    return re.sub(r"([ -])\1+", r"\1", table)


def as_flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def tiny_config(folder, settings=None):
    return make_config(tiny_settings(folder) | (settings or {}))


def make_config(settings):
    config = default_config()
    config.update_from_flattened_dict(settings)
    return config


def method_for(model, settings, compute=None, method_type=PDiscoFormer):
    config = make_config({"model.num_parts": model.network.head.num_parts} | settings)
    method = method_type(config, model.network.spec, task_of(model.network.head.num_classes))
    method.network = method.network.with_compute(compute or Compute())
    return method


def task_of(num_classes):
    return Task([str(label) for label in range(num_classes)])


def step_for(method, params, stage=None):
    """The last stage's step, or another's, with the state and the frozen parameters that it starts from."""
    layout = BatchLayout.of(method.config.train).suited_to(method, params)
    trained, frozen = split_params(method, params)
    step = make_step(method, stage or method.stages()[-1], 10, layout.mesh)
    return step, initial_state(method, trained, layout.mesh), frozen, layout


def random_batch(model, size, seed=0):
    """For a model or a network."""
    network, rng = getattr(model, "network", model), np.random.default_rng(seed)
    side = network.spec.image_size
    return {
        "image": rng.integers(256, size=(size, side, side, 3), dtype=np.uint8),
        "label": rng.integers(network.head.num_classes, size=size, dtype=np.int32),
    }


def sharded_gradients(method, params, batch, stage=None):
    """The step's own gradients before clipping, and its logged values with its buffers."""
    layout = BatchLayout.of(method.config.train).suited_to(method, params)
    trained, frozen = split_params(method, params)
    specs = (devices.REPLICATED, devices.REPLICATED, BY_MICROBATCH, devices.REPLICATED)
    function = devices.per_device(
        functools.partial(gradients, method, stage or method.stages()[-1]),
        layout.mesh,
        specs,
        devices.REPLICATED,
    )
    frozen = method.network.cast_for_matmuls(frozen)
    grads, logged, buffers = jax.device_get(
        devices.jit(function)(trained, frozen, layout.place(batch), jax.random.key(0))
    )
    return grads, logged | buffers


def interpreted_tpu_kernel():
    """`force_tpu_interpret_mode` runs on host callbacks, which deadlock with more devices than cores."""
    interpreted = functools.partial(splash_attention.make_splash_mha_single_device, interpret=True)
    return mock.patch.object(splash_attention, "make_splash_mha_single_device", interpreted)


def assert_close(actual, expected, atol):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol)


def assert_trees_close(actual, expected, atol):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=atol, err_msg=name)


def cosine(first, second):
    first, second = np.ravel(first).astype(float), np.ravel(second).astype(float)
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


def iou(first, second):
    return np.sum(first & second) / np.sum(first | second)


def scores_of(states):
    """The scores of one metric's states together."""
    totals = {}
    for state in states:
        add_states(totals, {"": jax.device_get(state)})
    return totals[""].compute()
