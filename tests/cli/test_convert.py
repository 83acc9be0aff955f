import json
import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pdisco_jax.weights import authors
from pdisco_jax.weights import model as model_folder
from pdisco_jax.weights.loading import load_model
from tests.helpers import TINY, load_backbone, tiny_backbone_tensors, tiny_model
from tests.layouts import write_cub

TENSORS = load_file(TINY)
WITHOUT_MODULATION = {key: x for key, x in TENSORS.items() if not key.startswith("modulation")}
PDISCONET = WITHOUT_MODULATION | {"modulation": TENSORS["modulation.weight"][None]}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def refused_file(tmp_path, refusal):
    def convert(source, *flags):
        before = set(tmp_path.rglob("*"))
        line = refusal("convert", source, tmp_path / "converted", *flags)
        assert set(tmp_path.rglob("*")) == before
        return line

    return convert


@pytest.mark.parametrize(
    "tensors",
    [TENSORS, PDISCONET, WITHOUT_MODULATION, tiny_backbone_tensors()],
    ids=["PDiscoFormer", "PDiscoNet", "no modulation", "backbone"],
)
@pytest.mark.parametrize("name", ["back.safetensors", "back"])
def test_there_and_back_returns_every_tensor_unchanged(tmp_path, pdisco, tensors, name):
    save_file(tensors, tmp_path / "source.safetensors")
    pdisco("convert", tmp_path / "source.safetensors", tmp_path / "ours")
    pdisco("convert", tmp_path / "ours", tmp_path / name, "--to=torch")
    back = load_file(tmp_path / name / "model.safetensors" if name == "back" else tmp_path / name)
    assert back.keys() == tensors.keys()
    for key, tensor in tensors.items():
        np.testing.assert_array_equal(back[key], tensor, strict=True)


def test_the_architecture_comes_from_the_shapes_and_the_names_from_the_data(tmp_path):
    script, cub = Path(__file__).parents[2] / "tools/convert_checkpoint.py", write_cub(tmp_path / "cub")
    subprocess.run([sys.executable, script, TINY, tmp_path / "model", "--data", cub], check=True)
    stored = json.loads((tmp_path / "model/config.json").read_text())
    assert {"width": 64, "depth": 2, "mlp_width": 128, "registers": 4}.items() <= stored["backbone"].items()
    assert {"num_parts": 3, "num_classes": 5}.items() <= stored["head"].items()
    assert (stored["preprocessing"]["image_size"], stored["class_names"][1]) == (98, "002.Bird_2")


@pytest.mark.parametrize("form", ["bare", "snapshot", "wrapped"])
def test_pytorch_files(tmp_path, pdisco, torch, form):
    prefix = "module._orig_mod." * (form == "wrapped")
    state = {prefix + key: torch.tensor(x) for key, x in TENSORS.items()}
    snapshot = {"model_state": state, "optimizer_state": {"state": {}}, "finished_epoch": 28}
    torch.save(state if form == "bare" else snapshot, tmp_path / "snapshot_best.pt")
    pdisco("convert", tmp_path / "snapshot_best.pt", tmp_path / "ours")
    pdisco("convert", tmp_path / "ours", tmp_path / "back.pt", "--to=torch")
    back = torch.load(tmp_path / "back.pt", weights_only=True)
    assert back.keys() == {"model_state", "optimizer_state", "scaler_state", "finished_epoch"}
    back = back["model_state"]
    np.testing.assert_equal({key: x.numpy() for key, x in back.items()}, TENSORS)


def test_a_pickle_is_never_run(tmp_path, refused_file, torch):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model_state": Intruder()}, tmp_path / "source.pt")
    assert "cannot be opened safely" in refused_file(tmp_path / "source.pt")


def test_a_truncated_pytorch_file(tmp_path, refused_file, torch):
    torch.save({key: torch.tensor(x) for key, x in TENSORS.items()}, tmp_path / "source.pt")
    os.truncate(tmp_path / "source.pt", 100_000)
    assert "cut short" in refused_file(tmp_path / "source.pt")


def test_without_pytorch_the_extra_is_named(tmp_path, refused_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "source.pt").write_bytes(b"PK")
    assert "Install the 'torch' extra" in refused_file(tmp_path / "source.pt")


@pytest.mark.parametrize("length", [0, 5, 1000, 300_000])
def test_a_truncated_safetensors_file(tmp_path, refused_file, length):
    (tmp_path / "source.safetensors").write_bytes(TINY.read_bytes()[:length])
    assert "cut short" in refused_file(tmp_path / "source.safetensors")


def test_every_faulty_key_is_listed(tmp_path, refused_file):
    tensors = TENSORS | {"head.weight": np.ones(3), "blocks.1.ls1.gamma": np.ones(3)}
    del tensors["norm.bias"]
    save_file(tensors, tmp_path / "source.safetensors")
    line = refused_file(tmp_path / "source.safetensors")
    assert "unknown keys: head.weight; missing keys: norm.bias; wrong shapes: blocks.1.ls1.gamma" in line


def test_data_with_another_class_count(tmp_path, refused_file):
    line = refused_file(TINY, "--data", write_cub(tmp_path / "cub", classes=(1, 2)))
    assert "The model has 5 classes, and 2 names were given" in line


def test_a_full_disk_leaves_nothing(refused_file, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(model_folder, "write_json", fail)
    assert "No space left" in refused_file(TINY)


def test_nothing_is_overwritten(tmp_path, pdisco, refused_file):
    pdisco("convert", TINY, tmp_path / "converted")
    assert "exists already" in refused_file(TINY)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_files_widen(tmp_path, dtype):
    save_file({key: x.astype(dtype) for key, x in TENSORS.items()}, tmp_path / "half.safetensors")
    expected = {name: x.astype(dtype).astype(np.float32) for name, x in tiny_model().params.items()}
    np.testing.assert_equal(load_model(str(tmp_path / "half.safetensors")).params, expected)


def test_a_trained_models_backbone_can_be_trained_on():
    assert load_backbone(str(TINY)).params.keys() == {n for n in tiny_model().params if "head/" not in n}


def test_a_model_folder_from_a_later_release_or_with_foreign_weights(tmp_path, pdisco, refusal):
    pdisco("convert", TINY, tmp_path / "model")
    record = tmp_path / "model/config.json"
    stored = json.loads(record.read_text())
    record.write_text(json.dumps(stored | {"format_version": 99}))
    assert "Upgrade pdisco_jax" in refusal("convert", tmp_path / "model", tmp_path / "out")
    record.write_text(json.dumps(stored | {"head": stored["head"] | {"num_parts": 9}}))
    assert "do not fit" in refusal("convert", tmp_path / "model", tmp_path / "out")


def test_the_flags_for_the_authors_code_ask_for_its_centre_crop():
    assert "--center_crop" in authors.flags(tiny_model()).split()
