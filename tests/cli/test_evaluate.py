import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from pdisco_jax import cli
from pdisco_jax.data.sources import open_dataset
from tests.helpers import DATA, TINY, as_flags, cub10_tensors, tiny_settings
from tests.layouts import write_cub, write_ood, write_seg, write_tfds


@pytest.fixture
def evaluate(pdisco):
    return lambda model, data, *flags: json.loads(pdisco("evaluate", model, "--data", data, "--json", *flags))


@pytest.fixture(scope="module")
def cub(tmp_path_factory):
    return write_cub(tmp_path_factory.mktemp("cub"), per_class=10)


@pytest.fixture(scope="module")
def cub10_model(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cub10")
    save_file(cub10_tensors(), folder / "authors.safetensors")
    words = ["convert", folder / "authors.safetensors", folder / "model", "--data", real_data / "cub10"]
    assert cli.main(list(map(str, words))) == 0
    return folder / "model"


@pytest.mark.slow
@pytest.mark.optimised
def test_the_authors_checkpoint_gets_the_authors_scores(cub10_model, real_data, evaluate):
    scores = evaluate(cub10_model, real_data / "cub10", "--precision=float32", "--num-devices=1")
    expected = {"top1": 81.44, "nmi": 48.25, "ari": 28.11, "keypoint_error": 8.50, "images": 291}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("protocol", ["default", "published"])
def test_scores_are_the_same_for_any_batches_and_devices(cub, evaluate, protocol):
    single, uneven = (
        evaluate(TINY, cub, f"--protocol={protocol}", f"--batch-size={size}", f"--num-devices={devices}")
        for size, devices in ((1, 1), (7, 4))
    )
    assert single == pytest.approx(uneven, abs=1e-3)
    assert (single["images"], single["protocol"], single["split"]) == (25, protocol, "test")


def test_a_subset_is_scored_by_class_name(cub, tmp_path, pdisco, evaluate, refusal):
    subsets = [write_cub(tmp_path / str(len(part)), part, per_class=10) for part in ((2, 5), (1, 3, 4))]
    assert "The model has 5 classes and the data has 2" in refusal("evaluate", TINY, "--data", subsets[0])
    pdisco("convert", TINY, tmp_path / "model", "--data", cub)
    whole, *parts = (evaluate(tmp_path / "model", data) for data in (cub, *subsets))
    assert whole["top1"] > 0
    assert sum(part["top1"] * part["images"] for part in parts) == pytest.approx(whole["top1"] * 25)
    other = write_cub(tmp_path / "other", (1, 2, 3, 4, 6))
    assert "does not know the data's classes 006" in refusal("evaluate", tmp_path / "model", "--data", other)


@pytest.mark.parametrize(
    ("config", "write"), [("partimagenet_ood", write_ood), ("partimagenet_seg", write_seg)]
)
def test_partimagenet_trains_and_is_scored_on_its_masks(tmp_path, pdisco, config, write):
    small = {"train.batch_size": 2, "train.group_size": 2, "train.num_devices": 1, "train.epochs": 1}
    flags = as_flags(tiny_settings(tmp_path) | small | {"model.backbone_mode": "frozen"})
    pdisco(
        "train", "--config", config, *flags, "--data", write(tmp_path / "data"), "--workdir", tmp_path / "run"
    )
    scores = json.loads((tmp_path / "run/metrics.json").read_text())
    assert np.isfinite([scores["nmi"], scores["ari"]]).all()
    assert "keypoint_error" not in scores


def test_tfds_trains_and_gives_its_folders_top1(cub, tmp_path, pdisco, evaluate):
    prepared = write_tfds(tmp_path / "tfds", open_dataset(str(cub)))
    flags = as_flags(tiny_settings(tmp_path))
    pdisco("train", "--config=cub", *flags, "--data", prepared, "--workdir", tmp_path / "run")
    scores = json.loads((tmp_path / "run/metrics.json").read_text())
    names = ("top1", "class_mean_top1", "map_entropy", "images")
    folder = evaluate(tmp_path / "run", cub)
    assert [scores[name] for name in names] == pytest.approx([folder[name] for name in names])


def test_a_missing_split_or_a_bare_backbone_is_one_line(cub, tmp_path, refusal):
    assert "no validation images" in refusal("evaluate", TINY, "--data", cub, "--split=validation")
    backbone = tiny_settings(tmp_path)["model.backbone"]
    assert "backbone with no part head" in refusal("evaluate", backbone, "--data", cub)
    assert "has 5 classes and the data has 2" in refusal(
        "evaluate", TINY, "--data", DATA / "masks/flowers-102"
    )
