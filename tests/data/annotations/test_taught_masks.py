import json
import shutil

import numpy as np
import pytest
from PIL import Image

import pdisco_jax
from pdisco_jax.data.annotations.part_names import KnownParts, renumbering
from pdisco_jax.data.annotations.polygons import run_lengths
from pdisco_jax.data.annotations.taught_masks import with_taught_masks
from tests.layouts import write, write_photos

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
    data = with_taught_masks(
        pdisco_jax.dataset(write_photos(tmp_path / "p", ["a.jpg", "b.jpg"])),
        [tmp_path / "masks"],
        KnownParts(("wing", "body", "part 3"), (1, 2, 3)),
    )
    assert (data.taught_parts, [x.name for x in data.taught]) == (("wing", "body", "part 3"), ["a.jpg"])
    np.testing.assert_array_equal(data.taught[0].taught_mask(), HALVES)


@pytest.mark.parametrize(
    ("values", "parts", "seen"), [((0, 255), 0, (0, 1)), ((7, 255), 0, (1, 255)), ((100, 200), 2, (1, 2))]
)
def test_one_value_is_the_object_and_several_are_parts(tmp_path, values, parts, seen):
    mask = np.array(values, np.uint8)[HALVES - 1]
    mask[30:] = 0
    Image.fromarray(mask).save(tmp_path / "a.png")
    data = with_taught_masks(
        pdisco_jax.dataset(write_photos(tmp_path / "p", ["a.jpg"])), [tmp_path / "a.png"]
    )
    assert (len(data.taught_parts), tuple(data.taught[0].taught_mask()[0, [0, -1]])) == (parts, seen)


UNEDITED = KnownParts(("part 1", "part 2", "part 3", "part 4"), (1, 2, 3, 4))
EDITED = KnownParts(("wing", "part 2"), (1, 2, 0, 1))  # by --name 1,4=wing --drop 3
QUARTERS = np.repeat([np.repeat([1, 2, 3, 4], 20)], 60, axis=0).astype(np.uint8)


@pytest.mark.parametrize(
    ("drawn_for", "model", "numbers"),
    [
        (UNEDITED, UNEDITED, [1, 2, 3, 4]),
        (UNEDITED, EDITED, [1, 2, 0, 1]),
        (UNEDITED._replace(merged=()), EDITED, [1, 2, 0, 1]),
        (UNEDITED, KnownParts(("a", "b", "c", "d"), (1, 2, 3, 4)), [1, 2, 3, 4]),
        (EDITED, EDITED, [1, 2]),
        (EDITED, KnownParts(("wing",), (1, 0, 0, 1)), [1, 0]),
        (EDITED, KnownParts(("wing", "part 2", "leg"), (1, 2, 3), are_taught=True), [1, 2]),
        (EDITED, UNEDITED, None),  # a wing is two parts there
        (UNEDITED, KnownParts(("wing", "part 2"), (1, 2), are_taught=True), None),
        (KnownParts(("a", "b"), (1, 2)), KnownParts(("b", "a"), (1, 2)), None),
        (
            KnownParts(UNEDITED.names[:3], (1, 2, 0, 3)),
            KnownParts(UNEDITED.names[:3], (1, 0, 2, 3)),
            [1, 0, 3],
        ),
    ],
)
def test_masks_follow_an_edit_or_are_refused(drawn_for, model, numbers):
    if numbers:
        assert renumbering(drawn_for, model, "found") == numbers
    else:
        with pytest.raises(pdisco_jax.UserError, match="masks in found are of other parts"):
            renumbering(drawn_for, model, "found")


def test_an_annotation_tools_export_from_before_an_edit_is_renumbered(tmp_path):
    shapes = [{"image_id": 1, "category_id": part, **shape} for part, shape in run_lengths(QUARTERS).items()]
    categories = [{"id": number, "name": name} for number, name in enumerate(UNEDITED.names, start=1)]
    images = [{"id": 1, "file_name": "a.jpg", "width": 80, "height": 60}]
    write(
        tmp_path / "export.json",
        json.dumps({"images": images, "categories": categories, "annotations": shapes}),
    )
    photos = pdisco_jax.dataset(write_photos(tmp_path / "p", ["a.jpg"]))
    data = with_taught_masks(photos, [tmp_path / "export.json"], EDITED)
    assert (data.taught_parts, data.taught[0].taught_mask()[0, ::20].tolist()) == (EDITED.names, [1, 2, 0, 1])
