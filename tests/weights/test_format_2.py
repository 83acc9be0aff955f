"""A model of format 2, with a localiser and a refiner, must open in every later release."""

import json

import numpy as np
import pytest
from PIL import Image

import pdisco_jax
from tests.helpers import DATA, assert_close, iou

STORED = DATA / "format_2"
PHOTOS = sorted(STORED.glob("photos/*/*.png"))


@pytest.fixture(scope="module")
def model():
    return pdisco_jax.load(STORED / "model", precision="float32")


@pytest.fixture(scope="module")
def result(model):
    return model.predict(PHOTOS, masks=True)


def test_a_stored_model_gives_the_same_predictions(result):
    expected = np.load(STORED / "predictions.npz")
    for name, tolerance in (("boxes", 1e-3), ("probabilities", 1e-4)):
        assert_close(getattr(result, name), expected[name], tolerance)
    # In the outermost patches, that release drew a tab of mask out to the border.
    differences = np.abs(result.part_maps - expected["part_maps"])
    assert differences[:, 14:-14, 14:-14].max() < 2e-3
    assert np.mean(differences > 2e-3) < 0.002


def test_masks_are_the_objects_and_lie_in_their_boxes(result):
    for photo, mask, box in zip(PHOTOS, result.masks, result.boxes, strict=True):
        true = np.asarray(Image.open(STORED / "masks" / photo.parent.name / photo.name)) > 0
        assert iou(np.asarray(mask) > 0, true) > 0.8
        assert np.all((np.array(mask.getbbox()) - box) * [1, 1, -1, -1] > -1)


def test_an_object_at_the_end_of_a_long_photo_is_found_and_a_blank_one_has_none(model, result):
    photo = Image.open(PHOTOS[0])
    blank = Image.new("RGB", (4 * photo.width, photo.height), photo.getpixel((0, 0)))
    canvas = blank.copy()
    canvas.paste(photo, (3 * photo.width, 0))
    long = model.predict([canvas, blank], masks=True)
    assert long.labels[0] == result.labels[0]
    assert_close(long.boxes[0] - [3 * photo.width, 0, 3 * photo.width, 0], result.boxes[0], 0.2 * photo.width)
    assert_close(long.boxes[1], [0, 0, *blank.size], 0)
    assert long.masks[1].getbbox() is None


def test_evaluate_scores_the_masks_that_predict_writes(tmp_path, pdisco):
    model, photos, masks = (STORED / name for name in ("model", "photos", "masks"))
    pdisco("predict", model, photos, "--out", tmp_path)
    scored = json.loads(pdisco("score", tmp_path, masks, "--json"))
    evaluated = json.loads(pdisco("evaluate", model, "--data", photos, "--masks", masks, "--json"))
    assert scored.pop("images") == evaluated["masks"] == len(PHOTOS)
    assert {name: evaluated[name] for name in scored} == pytest.approx(scored, abs=0.1)


def test_fine_tuning_keeps_the_foreground_and_the_parts(model, result, tmp_path):
    config = pdisco_jax.get_config("folder", {"train.epochs": 1, "model.precision": "float32"})
    tuned = pdisco_jax.train(config, tmp_path, STORED / "photos", init_from=model).predict(PHOTOS)
    assert_close(tuned.boxes, result.boxes, 0)
    assert_close(tuned.part_maps, result.part_maps, 1e-3)
