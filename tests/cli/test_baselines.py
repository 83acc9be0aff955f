"""Every baseline through the usual commands."""

import csv
import json

import numpy as np
import pytest

from pdisco_jax.data.sources import open_dataset
from pdisco_jax.methods.baselines import dino_kmeans
from pdisco_jax.weights.loading import load_model
from tests.helpers import RESNET, TINY, VIT, as_flags
from tests.layouts import write_cub

SMALL = {"model.num_parts": 2, "train.num_devices": 1}
ON_VIT = {"model.backbone": VIT, "data.image_size": 56}
ON_RESNET = {"model.backbone": RESNET, "data.image_size": 112}
STEP = {"train.batch_size": 10, "train.epochs": 1}
GROUPED = STEP | {"train.group_size": 10}
STAGED = ON_VIT | STEP | {"model.inserted_blocks": 1, "data.passes": 1, "train.first_epochs": 0}
PROJECTED = STAGED | {"train.project_after": 1, "train.epochs_after_projection": 1}
BASELINES = {
    "pdisconet:cached": ON_VIT | GROUPED,
    "pdisconet_resnet": ON_RESNET | GROUPED,
    "pdiscoformer_resnet:cached": ON_RESNET | GROUPED,
    "dino_kmeans": ON_VIT,
    "huang": ON_RESNET | STEP,
    # Its projection is checked to 1e-4, and some CPUs default to bfloat16.
    "protopnet": PROJECTED | {"train.first_epochs": 1, "model.precision": "float32"},
    "tesnet:cached": PROJECTED,
    "evalprotopnet:cached": STAGED,
}


@pytest.fixture(scope="module")
def cub(tmp_path_factory):
    return write_cub(tmp_path_factory.mktemp("cub"))


@pytest.mark.slow
@pytest.mark.parametrize("name", BASELINES)
def test_it_trains_scores_reports_and_predicts(name, cub, tmp_path, pdisco, monkeypatch):
    # Random weights attend to no object.
    monkeypatch.setattr(dino_kmeans, "vote", lambda clusters, attention, count: np.arange(count) > 0)
    run, classifies = tmp_path / "run", name != "dino_kmeans"
    pdisco(
        "train",
        f"--config=baselines/{name}",
        *as_flags(SMALL | BASELINES[name]),
        "--data",
        cub,
        "--workdir",
        run,
    )
    scores = json.loads((run / "metrics.json").read_text())
    assert np.isfinite([scores[key] for key in ("nmi", "keypoint_error", "consistency", "stability")]).all()
    assert ("top1" in scores) == ('id="classes"' in (run / "report.html").read_text()) == classifies

    pdisco("predict", run, cub / "images/001.Bird_1/10.jpg", "--out", tmp_path / "out", "--num-devices=1")
    (row,) = csv.DictReader((tmp_path / "out/predictions.csv").open())
    assert ("Bird" in row["label"], (tmp_path / "out" / row["overlay"]).exists()) == (classifies, True)

    if name == "protopnet":  # After projection, each prototype is at no distance from a training patch.
        model, examples = load_model(str(run)), open_dataset(str(cub)).train
        network = model.network
        tokens = network.tokens(
            model.params, network.normalisation(np.stack(list(map(network.view.plain, examples))))
        )
        patches = np.reshape(network.apply_head(model.params, tokens, method="patches"), (5, -1, 1, 128))
        assert (
            np.abs(patches - model.params["head/prototypes"][:, None]).max(axis=-1).min(axis=1).max() < 1e-4
        )

    if not classifies:
        pdisco("export", run, tmp_path / "exported")
        pdisco("report", run, TINY, "--data", cub, "--out", tmp_path / "both.html", "--num-devices=1")
        page = (tmp_path / "both.html").read_text()
        assert (page.count("<img"), f"{scores['nmi']:.1f}" in page, name in page) == (24, True, True)
