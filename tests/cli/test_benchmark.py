"""That the benchmark measures what it says. No test depends on how long anything takes."""

import contextlib
import dataclasses
import io
import json
import subprocess
import types

import jax
import numpy as np
import pytest

from pdisco_jax import cli
from pdisco_jax.backbones import vit
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.methods.pdiscoformer.method import PDiscoFormer
from pdisco_jax.workflows.benchmark import arithmetic, commands, timing
from tests.helpers import make_config, step_for, task_of

QUICK = ["benchmark", "--image-sizes=56", "--batch-size=2", "--seconds=0", "--repeats=2"]


@pytest.fixture(autouse=True)
def _tiny_model(monkeypatch):
    monkeypatch.setattr(timing, "_MATMUL_SIDES", {"cpu": 64})
    monkeypatch.setitem(vit.SIZES, "small", vit.ViTSpec(width=64, depth=1, mlp_width=64))


def test_every_case_reports_its_speed(pdisco):
    rows = json.loads(pdisco(*QUICK, "--num-devices=2", "--precision=float32", "--json"))["results"]
    assert [row["case"] for row in rows] == [
        "train",
        "prototypes",
        "inference",
        "inference",
        "pipeline",
        "reading",
        "epoch",
    ]
    assert all(0 < row["slowest"] <= row["images_per_second"] <= row["fastest"] for row in rows)
    assert (rows[0]["devices"], rows[0]["batch_size"], rows[2]["batch_size"]) == (2, 4, 2)
    assert {"compile_seconds", "peak_bytes", "share_of_product_rate"} <= rows[0].keys()


@pytest.mark.slow
def test_the_table_and_the_trace(pdisco, tmp_path):
    table = pdisco(*QUICK, "--cases=inference", "--num-devices=1", "--trace", tmp_path).splitlines()
    assert table[1].split()[:5] == ["inference", "small", "56", "1", "1"]
    assert any(tmp_path.rglob("*.xplane.pb"))


@pytest.mark.slow
def test_whole_commands_are_timed_cold_and_warm(pdisco, monkeypatch, tmp_path):
    caches = []

    def in_this_process(command, env, **_):
        caches.append(env["PDISCO_CACHE"])
        if len(caches) % 2 == 0:  # The warm run repeats the cold one.
            return subprocess.CompletedProcess(command, 0)
        with contextlib.redirect_stdout(io.StringIO()):
            return subprocess.CompletedProcess(command, cli.main(command[3:]), stderr="")

    monkeypatch.setattr(commands, "subprocess", types.SimpleNamespace(run=in_this_process))
    monkeypatch.setattr(jax, "devices", jax.devices()[:1].copy)
    rows = json.loads(pdisco(*QUICK, "--commands=64", "--keep", tmp_path / "kept", "--json"))["results"]
    assert [row["photos"] for row in rows] == [64, 32, 32, 32, 1]
    assert (caches[::2] == caches[1::2], len(set(caches))) == (True, 5)
    assert len(list(tmp_path.glob("kept/cold/predict/masks/*/*.png"))) == 32


def test_a_wrong_size_is_refused_at_once(refusal):
    assert "multiple of 14" in refusal("benchmark", "--image-sizes", "224", "500")


@pytest.mark.parametrize(("grid", "forward", "training"), [(37, 303, 1350), (16, 47, 192)])
def test_the_operation_counts_of_vit_b(grid, forward, training):
    spec = dataclasses.replace(vit.SIZES["base"], grid=grid)
    counts = arithmetic.forward(spec) / 1e9, arithmetic.training(spec) / 1e9
    assert counts == pytest.approx((forward, training), rel=0.005)


def test_the_step_does_little_beyond_the_arithmetic_that_it_needs():
    """XLA's own count for ViT-B at 518 pixels, with no loop to hide work in."""
    spec = vit.SIZES["base"]
    config = make_config({"train.batch_size": 2, "train.group_size": 2, "train.num_devices": 1})
    method = PDiscoFormer(config, spec, task_of(200))
    method.network = method.network.with_compute(Compute("bfloat16"))
    shapes = method.network.shapes()
    step, state, frozen, plan = step_for(
        method, {name: np.zeros(x, np.float32) for name, x in shapes.items()}
    )
    batch = plan.place({"image": np.zeros((2, 518, 518, 3), np.uint8), "label": np.zeros(2, np.int32)})
    counted = step.lower(state, frozen, batch).cost_analysis()["flops"]
    assert 1 <= counted / 2 / arithmetic.training(spec) <= 1.1
