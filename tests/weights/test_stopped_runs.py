"""Runs that releases with formats 2 and 3 stopped half way must finish in every later release."""

import shutil

import numpy as np
import pytest

from pdisco_jax.backbones.base import within
from pdisco_jax.report.curves import read_history
from pdisco_jax.weights.loading import load_model
from tests.helpers import DATA, as_flags, assert_trees_close

SETTINGS = {
    "data.dir": DATA / "format_1/photos",
    "data.passes": 1,
    "data.repeat_small_classes": False,
    "data.validation_fraction": 0.3,
    "model.precision": "float32",
    "train.epochs": 2,
    "train.batch_size": 4,
    "train.group_size": 2,
    "train.log_every": 1,
    "train.num_devices": 1,
}


@pytest.mark.parametrize(("stored", "flags"), [("format_2", []), ("format_3", ["--exact-copies"])])
def test_a_stopped_run_resumes_to_the_head_that_its_release_finished_with(tmp_path, pdisco, stored, flags):
    run = shutil.copytree(DATA / stored / "run", tmp_path / "run")
    words = ["--from", DATA / "format_2/model", *as_flags(SETTINGS), *flags]
    pdisco("train", "--config=folder", *words, "--workdir", run)
    assert read_history(run)[0]["step"] == 3  # it did not start again
    head = within("head", load_model(str(run)).params)
    assert_trees_close(head, dict(np.load(DATA / stored / "finished_head.npz")), 1e-3)
