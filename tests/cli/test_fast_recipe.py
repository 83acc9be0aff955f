"""The fast recipe and its feature cache, through `pdisco train`."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from pdisco_jax import cli
from pdisco_jax.pipeline.encoder import Encoder
from pdisco_jax.pipeline.features import FeatureCache
from pdisco_jax.report.monitor import Monitor
from pdisco_jax.weights.loading import load_model
from tests.helpers import VIT_SMALL, as_flags, tiny_settings
from tests.layouts import write_cub


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the recipe with an empty cache at first. Returns its weights and how many images it encoded."""
    monkeypatch.setenv("PDISCO_CACHE", str(tmp_path / "cache"))
    settings = tiny_settings(tmp_path) | {"data.dir": write_cub(tmp_path / "cub", per_class=8)}
    original, encoded = Encoder.encode, []

    def counted(encoder, examples, encoding):
        encoded.extend(examples)
        return original(encoder, examples, encoding)

    def run(name, changes=None):
        encoded.clear()
        flags = as_flags(settings | {"train.num_devices": 1, "train.batch_size": 8} | (changes or {}))
        if cli.main(["train", "--config=cub:fast", f"--workdir={tmp_path / name}", *flags]):
            return None
        return load_model(str(tmp_path / name)).params, len(encoded)

    monkeypatch.setattr(Encoder, "encode", counted)
    return run


def test_another_k_and_seed_reuse_every_feature(train):
    # Each split's 20 images get two looks. Training images are also flipped, and test images put under noise.
    assert train("first")[1] == 120
    assert train("second", {"model.num_parts": 2, "seed": 1})[1] == 0


@pytest.mark.slow
def test_the_model_is_the_same_wherever_the_features_are_kept(train, tmp_path, monkeypatch):
    def anew(name, memory, free):
        monkeypatch.setenv("PDISCO_CACHE", str(tmp_path / "caches" / name))
        monkeypatch.setattr(FeatureCache, "_has_room", lambda *_: bool(free))
        weights, _ = train(name, {"data.cache_gb": memory})
        return weights, len(list((tmp_path / "caches" / name).glob("features/*")))

    expected, files = anew("memory", memory=1, free=1e12)
    assert files == 122  # and the two probes
    for name, memory, free, files in (("spilled", 0, 1e12, 122), ("no disk", 1, 0, 0), ("nowhere", 0, 0, 0)):
        np.testing.assert_equal(anew(name, memory, free), (expected, files))


def test_it_resumes_to_the_same_bits(train, monkeypatch):
    expected, _ = train("whole")
    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "step_done", lambda _, step, __: step == 3 and signal_interrupt())
        assert train("cut", {"train.review_every": 1}) is None
    steps = []
    monkeypatch.setattr(Monitor, "step_done", lambda _, step, __: steps.append(step))
    np.testing.assert_equal(train("cut")[0], expected)
    assert steps == [3, 4]  # a run that began again would end with the same bits too


def signal_interrupt():
    raise KeyboardInterrupt


def test_the_result_is_an_ordinary_model(train, tmp_path, pdisco):
    weights, _ = train("run")
    stored = json.loads((tmp_path / "run/metrics.json").read_text())
    from_pixels = json.loads(pdisco("evaluate", tmp_path / "run/model", "--data", tmp_path / "cub", "--json"))
    assert from_pixels == pytest.approx(stored, abs=0.1)
    assert stored["second_look"]
    pdisco("convert", tmp_path / "run", tmp_path / "torch.safetensors", "--to=torch")
    prototypes = load_file(tmp_path / "torch.safetensors")["fc_landmarks.weight"]
    np.testing.assert_array_equal(prototypes[..., 0, 0], weights["head/prototypes"])


@pytest.mark.optimised
@pytest.mark.slow
def test_the_demo_finds_the_creatures_parts(tmp_path, pdisco):
    flags = as_flags({"data.image_size": 140, "train.num_devices": 1})
    pdisco("train", "--config=demo", "--workdir", tmp_path, *flags)
    scores = json.loads((tmp_path / "metrics.json").read_text())
    assert min(scores["top1"], scores["nmi"]) > 80
    assert (tmp_path / "parts.png").exists()


@pytest.mark.slow
@pytest.mark.optimised
def test_real_flowers_train_and_score(real_data, tmp_path, pdisco):
    flags = as_flags({"model.backbone": VIT_SMALL, "data.image_size": 112, "train.num_devices": 1})
    pdisco("train", "--config=flowers:fast", *flags, "--data", real_data / "flowers10", "--workdir", tmp_path)
    scores = json.loads((tmp_path / "metrics.json").read_text())
    assert scores["images"] == 321  # one test photo is a training photo, darkened
    assert scores["top1"] > 90
