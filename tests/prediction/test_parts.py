"""Editing, teaching's inputs, measuring and trust, without training."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy.special import softmax

import pdisco_jax
from pdisco_jax.data.annotations.polygons import coco_region, run_lengths
from pdisco_jax.data.annotations.taught_masks import with_lessons
from pdisco_jax.data.images.colours import from_cielab, to_cielab
from pdisco_jax.discovery import taught
from pdisco_jax.discovery.suggestions import worth_correcting
from pdisco_jax.masks.measures import measure
from pdisco_jax.metrics.photo_masks import PhotoMasks
from pdisco_jax.metrics.trust import fit_temperature
from pdisco_jax.report.pages import wilson_interval
from pdisco_jax.weights.editing import edited
from tests.helpers import DATA, assert_close, tiny_model
from tests.layouts import write, write_photos

PHOTOS = sorted(DATA.glob("format_1/photos/*/0.png"))


def test_an_edited_model_sums_maps_and_contributions(tmp_path, pdisco, refusal):
    assert (
        pdisco("edit", DATA / "format_1/model", tmp_path / "m", "--name=3,1=wing", "--drop=2") == "1 wing\n"
    )
    before, after = (pdisco_jax.load(x).predict(PHOTOS) for x in (DATA / "format_1/model", tmp_path / "m"))
    assert_close(after.part_maps, before.part_maps @ [[1, 0], [0, 1], [1, 0], [0, 1]], 1e-5)
    assert_close(after.contributions[:, 0], before.without(2).logits, 1e-5)
    assert "cannot merge or drop" in refusal(
        "convert", tmp_path / "m", tmp_path / "x.safetensors", "--to=torch"
    )
    assert "but not merged" in refusal("edit", DATA / "format_1/prototypes", tmp_path / "p", "--drop=1")


def test_edits_follow_one_another_by_name_or_number():
    first = edited(tiny_model(), ["2=body"], ["1"])
    assert (first.part_names, first.merged) == (("body", "part 2"), (0, 1, 2))
    for naming in ("2=body", "Body,part 2"):
        assert (edited(first, [naming]).part_names, edited(first, [naming]).merged) == (("body",), (0, 1, 1))


@pytest.mark.parametrize(
    ("names", "drops", "message"),
    [
        (["4=a"], [], "no part '4'"),
        (["1=a"], ["1"], "given twice"),
        ([], ["1,2,3"], "Every part"),
        (["1=Background"], [], "cannot be called"),
        (["1="], [], "cannot be called"),
    ],
)
def test_a_wrong_edit_is_refused(names, drops, message):
    with pytest.raises(pdisco_jax.UserError, match=message):
        edited(tiny_model(), names, drops)


HALVES = np.repeat([[1] * 40 + [2] * 40], 60, axis=0).astype(np.uint8)
LEFT, RIGHT = [0, 0, 40, 0, 40, 60, 0, 60], [40, 0, 80, 0, 80, 60, 40, 60]


def label_studio(folder):
    """It numbers categories from 0 by name, and prefixes uploads."""
    images = [{"id": 0, "file_name": "images\\/0a1b2c3d-a.jpg", "width": 80, "height": 60}]
    shapes = [{"image_id": 0, "category_id": n, "segmentation": [x]} for n, x in enumerate((RIGHT, LEFT))]
    categories = [{"id": 0, "name": "body"}, {"id": 1, "name": "wing"}]
    write(
        folder / "result.json",
        json.dumps({"images": images, "categories": categories, "annotations": shapes}),
    )


def cvat(folder):
    write(
        folder / "labelmap.txt",
        "# label:color_rgb:parts:actions\r\nbackground:0,0,0::\r\nbody:9,9,200::\r\nwing:250,50,83::\r\n",
    )
    write(folder / "SegmentationClass/a.png", b"")
    Image.fromarray(np.array([0, 0, 0, 250, 50, 83, 9, 9, 200], np.uint8).reshape(3, 3)[HALVES]).save(
        folder / "SegmentationClass/a.png"
    )
    shutil.copytree(folder / "SegmentationClass", folder / "SegmentationObject")


def labelme(folder):
    shapes = [
        {"label": x, "points": np.reshape(y, (-1, 2)).tolist()} for x, y in (("body", RIGHT), ("wing", LEFT))
    ]
    write(folder / "a.json", json.dumps({"shapes": shapes, "imageHeight": 60, "imageWidth": 80}))


def renumbered_palette(folder):
    (image := Image.fromarray(2 - HALVES)).putpalette(bytes.fromhex("2f7fe8e8362f"))
    folder.mkdir()
    image.save(folder / "a.jpg.png")


@pytest.mark.parametrize("tool", [label_studio, cvat, labelme, renumbered_palette])
def test_a_correction_from_any_tool_keeps_the_models_numbers(tmp_path, tool):
    tool(tmp_path / "masks")
    data = with_lessons(
        pdisco_jax.dataset(write_photos(tmp_path / "p", ["a.jpg", "b.jpg"])),
        [tmp_path / "masks"],
        ("wing", "body", "part 3"),
    )
    assert (data.taught_parts, [x.name for x in data.lessons]) == (("wing", "body", "part 3"), ["a.jpg"])
    np.testing.assert_array_equal(data.lessons[0].taught(), HALVES)


@pytest.mark.parametrize(
    ("values", "parts", "seen"), [((0, 255), 0, (0, 1)), ((7, 255), 0, (1, 255)), ((100, 200), 2, (1, 2))]
)
def test_one_value_is_the_object_and_several_are_parts(tmp_path, values, parts, seen):
    Image.fromarray(np.array(values, np.uint8)[HALVES - 1]).save(tmp_path / "a.png")
    data = with_lessons(pdisco_jax.dataset(write_photos(tmp_path / "p", ["a.jpg"])), [tmp_path / "a.png"])
    assert (len(data.taught_parts), tuple(data.lessons[0].taught()[0, [0, -1]])) == (parts, seen)


@pytest.mark.parametrize(
    "names", [("left wing", "right wing", "body"), ("wingL", "wingR", "body"), ("a", "b", "c")]
)
def test_sides_trade_places_in_a_flip(names):
    parts = np.tile([0, 2, 3, 1], (1, 4, 1))
    tokens, shares = (
        np.eye(4, dtype=np.float32)[parts],
        np.moveaxis(np.eye(4)[parts.repeat(2, 1).repeat(2, 2)], -1, 0),
    )
    flipped = taught.Lessons(np.eye(4, dtype=np.float32)[np.tile([0, 3, 2, 1], (1, 4, 1))], shares[..., ::-1])
    assert taught.mirrored_parts(taught.Lessons(tokens, shares), flipped, names).tolist() == [1, 0, 2, 3]


def test_suggestions_cover_each_kind_that_is_not_yet_taught():
    kinds = np.repeat([0, 1, 2], [20, 10, 5])
    objects = np.eye(8)[kinds] + 0.05 * np.random.default_rng(0).normal(size=(35, 8))
    assert sorted(kinds[worth_correcting(objects, count=3)]) == [0, 1, 2]
    assert kinds[worth_correcting(objects, taught=1, count=2)].tolist() == [1, 2]


@given(arrays(np.uint8, (5, 7), elements=st.integers(0, 3)))
def test_run_lengths_give_the_mask_back(mask):
    parts = run_lengths(mask)
    np.testing.assert_array_equal(
        sum(n * coco_region(x["segmentation"], 5, 7) for n, x in parts.items()), mask
    )
    assert sum(x["area"] for x in parts.values()) == np.count_nonzero(mask)


def test_colours_are_averaged_as_they_look():
    assert_close(to_cielab(np.array([255, 0, 0], np.uint8)), [53.24, 80.09, 67.20], 0.05)
    colours = np.random.default_rng(0).integers(256, size=(50, 3), dtype=np.uint8)
    assert_close(from_cielab(to_cielab(colours)), colours, 0.05)
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (60, 40))).convert("RGB")
    found = measure(Image.fromarray(HALVES), stripes, 3)
    assert_close(found.colours, [[118.9] * 3] * 2 + [[np.nan] * 3], 0.1)  # a lightness of 50
    assert (found.pixels.tolist(), found.centroids[:2].tolist()) == ([2400, 2400, 0], [[20, 30], [60, 30]])


def test_the_temperature_undoes_overconfidence_and_claims_no_certainty():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(4000, 5))
    assert fit_temperature(
        3 * logits, np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)
    ) == pytest.approx(3, rel=0.06)
    right = np.eye(2)[[0, 1] * 9]
    assert softmax(right[0] / fit_temperature(right, right.argmax(axis=1)))[0] == pytest.approx(
        0.95, abs=1e-3
    )


def test_intervals_match_the_textbooks():
    assert wilson_interval(100, 10) == pytest.approx((72.25, 100), abs=0.01)
    covered = np.arange(10, 110, 10)
    masks = PhotoMasks(
        ("", (np.arange(100) < n).astype(np.uint8)[None], np.ones((1, 100), np.uint8)) for n in covered
    )
    assert masks.errors()["photo_iou"] == pytest.approx(covered.std(ddof=1) / 10**0.5)
