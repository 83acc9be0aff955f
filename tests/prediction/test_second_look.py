"""The object's region, its outline, and a stored model of format 2 that uses both."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import pdisco_jax
from pdisco_jax.masks.outline import at_full_size, outline
from pdisco_jax.masks.regions import object_region, pasted, tiles_of
from tests.helpers import DATA, assert_close

STORED = DATA / "format_2"
PHOTOS = sorted(STORED.glob("photos/*/*.png"))


def iou(first, second):
    return np.sum(first & second) / np.sum(first | second)


def disc(side):
    image = Image.new("RGB", (side, side), (150, 200, 240))
    ImageDraw.Draw(image).circle((0.47 * side, 0.52 * side), 0.27 * side, fill=(120, 60, 20))
    return image, np.asarray(image)[..., 2] < 100


def test_an_outline_sheds_the_halo_of_its_patches():
    image, inside = disc(112)
    touched = inside.reshape(16, 7, 16, 7).any(axis=(1, 3))
    logits = jax.jit(outline)(touched[None] - 0.5, np.asarray(image, np.float32)[None])[0]
    assert iou(touched.repeat(7, 0).repeat(7, 1), inside) < 0.85
    assert iou(np.asarray(logits) > 0, inside) > 0.97


def test_an_outline_follows_edges_finer_than_its_own_pixels():
    image, inside = disc(900)
    coarse = np.asarray(Image.fromarray(inside.astype(np.float32)).resize((56, 56), Image.Resampling.BOX))
    enlarged = np.asarray(Image.fromarray(coarse).resize(image.size, Image.Resampling.BILINEAR)) > 0.5
    assert 4 * np.sum(at_full_size(coarse, image) != inside) < np.sum(enlarged != inside)


def test_a_region_holds_every_object_and_its_tail_but_no_speck():
    scores = np.full((16, 16), -0.5)
    assert_close(object_region(scores), [0, 0, 1, 1], 0)
    scores[2:5, 2:5], scores[7:10, 6:9], scores[8, 9:12], scores[14, 14] = 0.5, 0.4, 0.05, 0.3
    assert_close(16 * object_region(scores), [1.4, 1.4, 12.6, 10.6], 1e-6)


@given(st.integers(20, 1000), st.integers(20, 1000))
def test_tiles_cover_a_photo_once_and_none_is_long(width, height):
    sides = np.diff(np.reshape(tiles_of((width, height)), (-1, 2, 2)), axis=1)[:, 0] * (width, height)
    assert sides.prod(axis=1).sum() == pytest.approx(width * height)
    assert (sides.max(axis=1) <= 2.001 * sides.min(axis=1)).all()


def test_a_crop_is_pasted_where_it_came_from():
    values, expected = np.arange(1.0, 17).reshape(1, 4, 4, 1), np.zeros((8, 8))
    expected[3:7, :3] = values[0, :, 1:, 0]
    assert_close(pasted(values, np.array([[-1.0, 3, 3, 7]]), 8)[0, ..., 0], expected, 1e-5)


@pytest.fixture(scope="module")
def model():
    return pdisco_jax.load(STORED / "model", precision="float32")


@pytest.fixture(scope="module")
def result(model):
    return model.predict(PHOTOS, masks=True)


def test_a_stored_model_gives_the_same_predictions(result):
    expected = np.load(STORED / "predictions.npz")
    for name, tolerance in (("boxes", 1e-3), ("probabilities", 1e-4), ("part_maps", 2e-3)):
        assert_close(getattr(result, name), expected[name], tolerance)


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


def test_an_export_holds_both_looks(result, tmp_path, pdisco):
    pdisco("export", STORED / "model", file := tmp_path / "model.stablehlo")
    pixels = np.stack([Image.open(photo) for photo in PHOTOS])
    outputs = jax.export.deserialize(bytearray(file.read_bytes())).call(pixels)
    assert_close(outputs["boxes"], result.boxes, 1e-3)
    assert_close(outputs["probabilities"], result.probabilities, 0.02)
    assert np.mean(outputs["part_maps"].argmax(-1) == result.part_maps.argmax(-1)) > 0.98


def test_fine_tuning_keeps_the_foreground_and_the_parts(model, result, tmp_path):
    config = pdisco_jax.get_config("folder", {"train.epochs": 1, "model.precision": "float32"})
    tuned = pdisco_jax.train(config, tmp_path, STORED / "photos", init_from=model).predict(PHOTOS)
    assert_close(tuned.boxes, result.boxes, 0)
    assert_close(tuned.part_maps, result.part_maps, 1e-3)
