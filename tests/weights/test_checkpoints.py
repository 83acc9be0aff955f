"""However a backbone is wrapped, it gives the plain weights."""

import argparse
import json
import logging
import selectors
import socket
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import pdisco_jax
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.weights import hub
from pdisco_jax.weights.checkpoint import network_in
from pdisco_jax.weights.vit_layouts import to_meta_dinov2
from tests.helpers import DATA, TINY, VIT, load_backbone, tiny_backbone_tensors

PLAIN, EXPECTED = tiny_backbone_tensors(), load_backbone(VIT)
HEAD = {"head.weight": np.ones((5, 64), np.float32), "head.bias": np.ones(5, np.float32)}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def state_of(torch, tensors, prefix="", times=1):
    return {prefix + key: times * torch.tensor(x) for key, x in tensors.items()}


def assert_plain(source):
    np.testing.assert_equal(load_backbone(source), EXPECTED)


def test_a_classifier_is_left_out_and_named(tmp_path, caplog):
    save_file(PLAIN | HEAD, tmp_path / "weights")
    with caplog.at_level(logging.INFO, "pdisco_jax"):
        assert_plain(tmp_path / "weights")
    assert "beside the backbone: head" in caplog.text


def test_an_unknown_key_inside_the_backbone_is_an_error(tmp_path):
    save_file(PLAIN | {"blocks.0.attn.lora_A.weight": np.ones(3)}, tmp_path / "x.safetensors")
    with pytest.raises(UserError, match=r"unknown keys: blocks\.0\.attn\.lora_A"):
        load_backbone(tmp_path / "x.safetensors")


def test_shards_by_their_folder_their_index_or_one_of_them(tmp_path):
    shards = {key: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, key in enumerate(PLAIN)}
    for shard in set(shards.values()):
        save_file({key: x for key, x in PLAIN.items() if shards[key] == shard}, tmp_path / shard)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for source in (tmp_path, index, tmp_path / shard):
        assert_plain(source)
    (tmp_path / shard).unlink()
    with pytest.raises(UserError, match=f"{shard}, which is missing"):
        load_backbone(tmp_path)


@pytest.mark.parametrize("name", ["epoch=1.ckpt", "model_best.pth.tar", "pytorch_model.bin", "last"])
def test_a_trainers_file_under_any_name(tmp_path, torch, name):
    beside = {
        "args": argparse.Namespace(out=Path("runs")),
        "metric": np.float64(0.5),
        "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
    }
    torch.save({"model": state_of(torch, PLAIN | HEAD, "module."), **beside}, tmp_path / name)
    assert_plain(tmp_path if name.endswith(".bin") else tmp_path / name)


def test_dinov2s_own_training_output(tmp_path, torch):
    chunked = {
        key.replace("blocks.0.", "blocks.0.0.").replace("blocks.1.", "blocks.1.1."): x
        for key, x in to_meta_dinov2(PLAIN).items()
    }
    networks = {
        name: state_of(torch, chunked, "backbone.", times) | {"dino_head.mlp.0.weight": torch.zeros(8, 64)}
        for name, times in (("student", 2), ("teacher", 1))
    }
    torch.save(networks, file := tmp_path / "checkpoint.pth")
    assert_plain(file)
    student = load_backbone(f"{file}#student").params
    np.testing.assert_equal(student, {name: 2 * x for name, x in EXPECTED.params.items()})
    with pytest.raises(UserError, match=r"Choose from student\.backbone, teacher\.backbone"):
        load_backbone(f"{file}#pupil")


def test_averaged_weights_are_preferred_and_the_choice_is_stated(tmp_path, torch, caplog):
    states = {"state_dict": state_of(torch, PLAIN, times=2), "state_dict_ema": state_of(torch, PLAIN)}
    torch.save(states, tmp_path / "last.pth.tar")
    with caplog.at_level(logging.INFO, "pdisco_jax"):
        assert_plain(tmp_path / "last.pth.tar")
    assert "FILE#state_dict" in caplog.text


@given(
    st.lists(st.sampled_from(["module", "model", "_orig_mod", "net", "0", "encoder", "blocks"]), max_size=4)
)
def test_any_prefix_is_taken_off(words):
    wrapped = {".".join([*words, key]): x for key, x in PLAIN.items()}
    np.testing.assert_equal(network_in(wrapped), PLAIN)


def test_the_authors_folder_has_the_arguments_that_their_code_builds_from(tmp_path, pdisco):
    pdisco("convert", TINY, tmp_path / "theirs", "--to=torch")
    config = json.loads((tmp_path / "theirs/config.json").read_text())
    assert {"num_landmarks": 3, "num_classes": 5, "modulation_type": "layer_norm"}.items() <= config.items()


def test_a_shared_model_has_a_card_and_loads_by_its_id_at_a_revision(tmp_path, pdisco, monkeypatch):
    """The model is laid in the hub's cache as a download would lay it."""
    cached, commit = tmp_path / "models--lab--parts", "a1" * 20
    pdisco("edit", DATA / "format_2/model", cached / "snapshots" / commit, "--name", "1=<b>wing")
    (cached / "refs").mkdir()
    (cached / "refs/v1").write_text(commit)
    card = huggingface_hub.ModelCard.load(cached / "snapshots" / commit / "README.md")
    assert card.data.library_name == "pdisco_jax"
    assert ("wing" in card.text, "<b>" in card.text.replace("\\<", ""), str(tmp_path) in card.text) == (
        True,
        False,
        False,
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for revision in ("v1", commit):
        assert pdisco_jax.load(f"lab/parts@{revision}").part_names[0] == "<b>wing"
    with pytest.raises(UserError, match="could not be fetched"):
        pdisco_jax.load("lab/parts@v2")


def test_a_huge_timeout_for_the_hub_is_cut_to_one_that_the_system_takes(monkeypatch, tmp_path):
    def wait_for_a_socket(*_, **__):
        first, second = socket.socketpair()
        with first, second, selectors.DefaultSelector() as selector:
            selector.register(first, selectors.EVENT_WRITE)
            selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return tmp_path / "weights.bin"

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", wait_for_a_socket)
    assert hub.download("someone/model", ["weights.bin"]).name == "weights.bin"
