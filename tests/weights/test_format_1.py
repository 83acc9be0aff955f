"""What the first release stored must open in every later one. These files are never regenerated."""

import shutil

import numpy as np

import pdisco_jax
from pdisco_jax.report.curves import read_history
from pdisco_jax.weights.loading import load_model
from tests.helpers import DATA, TINY, as_flags, assert_close, assert_trees_close

STORED = DATA / "format_1"
SETTINGS = {
    "data.dir": STORED / "photos",
    "data.image_size": 56,
    "data.augment": False,
    "data.validation_fraction": 0.3,
    "model.backbone": TINY,
    "model.num_parts": 3,
    "model.enlargement": 2,
    "optimizer.average_decay": 0.5,
    "train.epochs": 2,
    "train.batch_size": 4,
    "train.group_size": 2,
    "train.log_every": 1,
}


def test_a_model_with_prototypes_gives_the_same_predictions_and_its_thumbnails():
    result = pdisco_jax.load(STORED / "prototypes", "float32").predict(sorted(STORED.glob("photos/*/0.png")))
    assert_close(result.part_logits, np.load(STORED / "prototypes_part_logits.npy"), 1e-4)
    exemplars = load_model(str(STORED / "prototypes")).exemplars
    assert (len(exemplars), exemplars[4, 1].source[:4], exemplars[4, 1].image().size) == (
        10,
        "wren",
        (168, 168),
    )


def test_a_model_folder_gives_the_same_predictions():
    model, expected = pdisco_jax.load(STORED / "model", "float32"), np.load(STORED / "predictions.npz")
    result = model.predict(sorted(STORED.glob("photos/*/0.png")))
    assert_close(result.probabilities, expected["probabilities"], 1e-5)
    assert_close(result.part_maps, expected["part_maps"], 1e-4)
    assert model.class_names == ("crow", "jay", "owl", "robin", "wren")


def test_a_stopped_run_of_the_fast_recipe_finishes_with_the_recipe_that_it_began_with(tmp_path, pdisco):
    run = shutil.copytree(STORED / "fast_run", tmp_path / "run")
    own = ("data.dir", "data.image_size", "data.validation_fraction", "model.backbone", "model.num_parts")
    flags = as_flags({key: x for key, x in SETTINGS.items() if key in own or key.startswith("train.")})
    pdisco("train", "--config=cub:fast", *flags, "--workdir", run)
    assert read_history(run)[0]["step"] == 3
    result = pdisco_jax.load(run).predict(sorted(STORED.glob("photos/*/0.png")))
    assert_close(result.part_logits, np.load(STORED / "fast_part_logits.npy"), 2e-2)
    assert result.part_maps.shape == (5, 16, 16, 4)


def test_a_stopped_run_resumes_to_its_model(tmp_path, pdisco):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    pdisco("train", "--config=cub", *as_flags(SETTINGS), "--workdir", run)
    assert read_history(run)[0]["step"] == 3  # it did not start again
    assert_trees_close(load_model(str(run)).params, load_model(str(STORED / "model")).params, 1e-3)
