"""Teaching through whole runs, with a tiny backbone."""

import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import pdisco_jax
from pdisco_jax import cli
from pdisco_jax.data.annotations.part_names import KnownParts
from pdisco_jax.data.annotations.taught_masks import with_taught_masks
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
    monkeypatch.setattr("pdisco_jax.workflows.train.fit_start", lambda *_: sys.exit())
    words = ["--from", DATA / "format_3/model", "--teach", scene / "parts", "--data", scene / "unlabelled"]
    with pytest.raises(SystemExit):
        cli.main(["train", "--config=folder", "--exact-copies", f"--workdir={tmp_path}", *map(str, words)])
    assert "was taught, and those masks are missing" in capsys.readouterr().err


def test_an_abandoned_attempt_leaves_no_masks_for_later_rounds(train, tmp_path, monkeypatch):
    monkeypatch.setattr("pdisco_jax.workflows.train.fit_start", lambda *_: sys.exit())
    for masks in ("parts", "objects"):
        with pytest.raises(SystemExit):
            train(FOUND, "unlabelled", masks, workdir=tmp_path)
    assert [file.parent.name for file in tmp_path.glob("taught_masks/*/*.png")] == ["objects"] * 4


@pytest.fixture
def found(scene, tmp_path, pdisco):
    pdisco("predict", DATA / "format_1/model", scene / "unlabelled", "--out", tmp_path / "found")
    return tmp_path / "found"


def test_predictions_that_nobody_corrected_teach_nothing(found, train):
    with pytest.raises(pdisco_jax.UserError, match=r"No mask in .*found was changed"):
        train(DATA / "format_1/model", "unlabelled", found)


PREDICTED = KnownParts(("part 1", "part 2", "part 3"), (1, 2, 3))


@pytest.mark.parametrize("keeps_info", [True, False])
@pytest.mark.parametrize("names", [(*PREDICTED.names, "beak"), ("head", "wing", "tail")])
def test_categories_may_be_added_or_renamed_in_place(found, scene, names, keeps_info):
    coco = json.loads((found / "annotations.json").read_text())
    coco["categories"] = [{"id": number, "name": name} for number, name in enumerate(names, start=1)]
    coco["annotations"] = [
        {"id": n, "image_id": 1, "category_id": n, "segmentation": [[9 * n, 0, 9 * n + 8, 0, 9 * n, 30]]}
        for n in range(1, len(names) + 1)
    ]
    if not keeps_info:
        del coco["info"]
    (found / "annotations.json").write_text(json.dumps(coco))
    data = with_taught_masks(pdisco_jax.dataset(scene / "unlabelled"), [found], PREDICTED)
    assert data.taught_parts == names


@pytest.mark.parametrize("name", ["part 4", "beak"])
def test_a_second_round_finds_the_part_that_the_first_added(found, scene, name):
    corrected = np.zeros_like(Image.open(found / "masks/0.png.png"))
    corrected[:20], corrected[20:40] = 1, 4
    Image.fromarray(corrected).save(found / "masks/0.png.png")
    first_round = KnownParts((*PREDICTED.names, name), (1, 2, 3, 4), are_taught=True)
    data = with_taught_masks(pdisco_jax.dataset(scene / "unlabelled"), [found], first_round)
    assert data.taught_parts == first_round.names
    np.testing.assert_array_equal(data.taught[0].taught_mask(), corrected)


def test_corrections_from_before_an_edit_get_the_edited_numbers(found, train, tmp_path, pdisco):
    corrected = np.zeros_like(Image.open(found / "masks/0.png.png"))
    corrected[:20], corrected[20:40], corrected[40:60] = 1, 2, 3
    Image.fromarray(corrected).save(found / "masks/0.png.png")
    pdisco("edit", DATA / "format_1/model", tmp_path / "edited", "--drop=1", "--name=3=wing")
    run = train(tmp_path / "edited", "unlabelled", found)
    (kept,) = run.glob("taught_masks/parts/*.png")
    assert load_model(str(run)).part_names == ("part 1", "wing")
    np.testing.assert_array_equal(Image.open(kept), np.maximum(corrected, 1) - 1)
