"""Teaching through whole runs, with a tiny backbone."""

import shutil
import signal

import numpy as np
import pytest
from PIL import Image

import pdisco_jax
from pdisco_jax import cli
from pdisco_jax.weights.loading import load_model
from tests.helpers import DATA, TINY, iou

FOUND = DATA / "format_2/model"


def masks_by(model, photos):
    result = pdisco_jax.load(model, "float32", num_devices=1).predict(photos, masks=True)
    return [np.asarray(mask) for mask in result.masks]


def test_masks_of_objects_teach_a_model_that_has_no_localiser(train, scene):
    photos = [scene / f"unlabelled/{n}.png" for n in range(4)]
    true = np.stack([Image.open(scene / f"objects/{n}.png") for n in range(4)]) > 0
    run = train(TINY, "unlabelled", "objects")
    assert (
        iou(np.stack(masks_by(TINY, photos)) > 0, true)
        < 0.5
        < 0.8
        < iou(np.stack(masks_by(run, photos)) > 0, true)
    )


def test_a_taught_model_with_no_classifier_gets_one_and_keeps_its_parts(train, parent_of, scene):
    parent, photos = parent_of("taught, no classifier"), [scene / "unlabelled/5.png"]
    run = train(parent, "classes")
    assert load_model(str(run)).class_names == ("green", "red")
    np.testing.assert_array_equal(masks_by(run, photos), masks_by(parent, photos))
    assert len(list(run.glob("taught_masks/parts/*.png"))) == 4  # for a later round of teaching


def test_a_second_round_is_taught_the_first_rounds_masks_too(train, scene, tmp_path, capsys):
    for folder, numbers in (("first", [0]), ("second", [1]), ("both", [0, 1])):
        (tmp_path / folder).mkdir()
        for number in numbers:
            shutil.copy(scene / f"parts/{number}.png", tmp_path / folder)
    first = train(FOUND, "unlabelled", tmp_path / "first")
    second, given_both = (train(first, "unlabelled", tmp_path / x) for x in ("second", "both"))
    photos = [scene / "unlabelled/0.png", scene / "unlabelled/1.png"]
    assert np.mean(np.equal(masks_by(second, photos), masks_by(given_both, photos))) > 0.999
    assert len(list(second.glob("taught_masks/parts/*.png"))) == 2
    assert not list(second.glob("model/**/*.png"))


def test_a_taught_model_without_its_run_says_that_its_masks_are_missing(scene, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("pdisco_jax.workflows.train.fit_start", lambda *_: signal.raise_signal(signal.SIGINT))
    words = ["--from", DATA / "format_3/model", "--teach", scene / "parts", "--data", scene / "unlabelled"]
    cli.main(["train", "--config=folder", "--exact-copies", f"--workdir={tmp_path}", *map(str, words)])
    assert "was taught, and those masks are missing" in capsys.readouterr().err


@pytest.fixture
def found(scene, tmp_path, pdisco):
    pdisco("predict", DATA / "format_1/model", scene / "unlabelled", "--out", tmp_path / "found")
    return tmp_path / "found"


def test_predictions_that_nobody_corrected_teach_nothing(found, train):
    with pytest.raises(pdisco_jax.UserError, match=r"No mask in .*found was changed"):
        train(DATA / "format_1/model", "unlabelled", found)


def test_corrections_from_before_an_edit_get_the_edited_numbers(found, train, tmp_path, pdisco):
    corrected = np.zeros_like(Image.open(found / "masks/0.png.png"))
    corrected[:20], corrected[20:40], corrected[40:60] = 1, 2, 3
    Image.fromarray(corrected).save(found / "masks/0.png.png")
    pdisco("edit", DATA / "format_1/model", tmp_path / "edited", "--drop=1", "--name=3=wing")
    run = train(tmp_path / "edited", "unlabelled", found)
    (kept,) = run.glob("taught_masks/parts/*.png")
    assert load_model(str(run)).part_names == ("part 1", "wing")
    np.testing.assert_array_equal(Image.open(kept), np.maximum(corrected, 1) - 1)
