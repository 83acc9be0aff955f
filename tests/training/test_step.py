"""The step gives one result, however it is laid over devices, microbatches, precisions and kernels."""

import functools
import re
from unittest import mock

import jax
import numpy as np
import pytest

from pdisco_jax.backbones.compute import Compute
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.training.layout import BatchLayout
from pdisco_jax.training.step import split_params
from tests.helpers import (
    assert_trees_close,
    interpreted_tpu_kernel,
    make_config,
    method_for,
    random_batch,
    sharded_gradients,
    step_for,
    tiny_model,
)


@functools.cache
def step_results(group, devices, microbatches, compute=None, batch=8):
    settings = {
        "batch_size": batch,
        "group_size": group,
        "num_devices": devices,
        "accumulation_steps": microbatches,
    }
    method = method_for(tiny_model(), {f"train.{key}": value for key, value in settings.items()}, compute)
    grads, logged = sharded_gradients(method, tiny_model().params, random_batch(tiny_model(), batch))
    return grads | logged


@pytest.mark.parametrize(
    ("group", "devices", "microbatches"),
    [(2, 2, 1), (2, 4, 1), (2, 1, 4), (2, 2, 2), (2, 4, 2), (4, 4, 1), (4, 2, 2), (4, 4, 2)],
)
def test_devices_and_accumulation_leave_losses_and_gradients_alone(group, devices, microbatches):
    assert_trees_close(step_results(group, devices, microbatches), step_results(group, 1, 1), 2e-5)


def test_the_group_size_does_change_the_result():
    assert step_results(2, 1, 1)["loss/presence"] > step_results(4, 1, 1)["loss/presence"] + 1e-3


@pytest.mark.parametrize("compute", [Compute(remat=True), Compute(chunked=True)])
def test_saving_memory_leaves_gradients_alone(compute):
    assert_trees_close(step_results(2, 1, 1, compute), step_results(2, 1, 1), 2e-5)


def test_the_tpu_kernel_gives_xlas_gradients_on_four_devices():
    with interpreted_tpu_kernel():
        fused = step_results(2, 4, 1, Compute(attention="pallas"), batch=4)
    assert_trees_close(fused, step_results(2, 4, 1, batch=4), 5e-5)


@pytest.mark.parametrize(
    ("platform", "attention", "calls"),
    [("cuda", "cudnn", ("fmhaSoftmax(", "fmhaSoftmaxBackward")), ("tpu", "pallas", ("mha_fwd", "mha_dkv"))],
)
# 261 tokens, which is odd, and 1,374
@pytest.mark.parametrize(("image_size", "float8"), [(224, False), (518, False), (224, True)])
def test_the_step_lowers_with_fused_attention(platform, attention, calls, image_size, float8):
    model = tiny_model(image_size)
    method = method_for(
        model,
        {"train.batch_size": 8, "train.group_size": 4},
        Compute("bfloat16", attention, remat=True, float8=float8),
    )
    step, state, frozen, plan = step_for(method, model.params)
    inputs = state, frozen, plan.place(random_batch(model, 8))

    cudnn = "jax._src.cudnn.fused_attention_stablehlo"
    with mock.patch(f"{cudnn}.check_cudnn_version", return_value=91000):
        lowered = step.trace(*inputs).lower(lowering_platforms=(platform,))
    for call in calls:
        assert lowered.as_text().count(call)
    assert bool(re.search(r"dot_general.*f8E4M3FN", lowered.as_text())) == float8


@pytest.mark.parametrize(
    ("mode", "expected"), [("frozen", set()), ("tokens", {"class_token", "registers", "positions"})]
)
def test_a_backbone_mode_trains_only_its_parameters(mode, expected):
    trained, _ = split_params(method_for(tiny_model(), {"model.backbone_mode": mode}), tiny_model().params)
    assert {name.removeprefix("backbone/") for name in trained if name.startswith("backbone/")} == expected


def test_full_fine_tuning_reaches_every_parameter():
    settings = {"model.backbone_mode": "full", "train.batch_size": 4, "train.group_size": 2}
    grads, _ = sharded_gradients(
        method_for(tiny_model(), settings), tiny_model().params, random_batch(tiny_model(), 4)
    )
    assert grads.keys() == tiny_model().params.keys()
    assert all(np.abs(grad).max() > 0 for grad in grads.values())


def test_an_image_has_its_own_noise_and_its_groups_warp():
    method = method_for(tiny_model(), {"train.group_size": 2})
    draws = jax.vmap(functools.partial(method.draw, jax.random.key(0)))(np.arange(4))
    angles = draws.warp.angle
    assert angles[0] == angles[1] != angles[2] == angles[3]
    assert len({x.tobytes() for x in (*np.asarray(draws.noise), *np.asarray(draws.warped_noise))}) == 8


@pytest.mark.parametrize(
    ("batch", "group", "devices", "microbatches"), [(32, 8, 4, 1), (32, 8, 1, 4), (32, 8, 2, 2), (8, 8, 4, 1)]
)
def test_by_default_a_device_holds_one_group_at_most(batch, group, devices, microbatches):
    settings = {"train.batch_size": batch, "train.group_size": group, "train.num_devices": devices}
    assert BatchLayout.of(make_config(settings).train).microbatches == microbatches


def test_accumulation_must_keep_groups_whole():
    settings = {"train.batch_size": 8, "train.group_size": 4, "train.accumulation_steps": 4}
    with pytest.raises(UserError, match="Choose from 1, 2"):
        BatchLayout.of(make_config(settings).train)
