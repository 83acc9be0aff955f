"""A mask is read as it was meant or refused, whichever tool saved it."""

import io
import json
import logging
import tempfile
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter

import pdisco_jax
from pdisco_jax import UserError
from pdisco_jax.data.annotations.mask_files import MaskSet
from pdisco_jax.data.annotations.taught_masks import with_taught_masks
from pdisco_jax.data.images.colours import part_colours
from tests.helpers import iou
from tests.layouts import write, write_photos

PHOTOS, PARTS = ["p0.jpg", "p1.jpg"], ("body", "head", "tail")
BOXES = [(20, 20, 50, 45), (50, 12, 64, 28), (8, 26, 20, 36)]


def parts(shift=0):
    mask = np.zeros((60, 80), np.uint8)
    for value, (left, top, right, bottom) in enumerate(BOXES, start=1):
        mask[top + shift : bottom + shift, left + shift : right + shift] = value
    return mask


def read(source, photos=PHOTOS):
    return [x and x() for x in MaskSet([source]).matched(photos)]


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pdisco_jax"), "propagate", True)
    caplog.set_level(logging.INFO, "pdisco_jax")
    return caplog


def silhouette(alpha, colour):
    image = Image.new("RGBA", alpha.size, colour)
    image.putalpha(alpha)
    return image


def cut_out(alpha):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8))
    image.putalpha(alpha)
    return image


FORMS = {
    "grey": lambda white: white,
    "RGB": lambda white: white.convert("RGB"),
    "RGBA": lambda white: white.convert("RGBA"),
    "shrunk": lambda white: white.convert("RGB").quantize(16),
    "16 bits": lambda white: Image.fromarray(np.asarray(white).astype(np.uint16) * 257),
    "white on nothing": lambda white: silhouette(white, "white"),
    "black on nothing": lambda white: silhouette(white, "black"),
    "red on nothing": lambda white: silhouette(white, "red"),
    "cut out": cut_out,
}


@settings(max_examples=120)
@given(
    form=st.sampled_from(list(FORMS)),
    blur=st.sampled_from([0, 0.5, 1, 2]),
    shift=st.integers(0, 8),
    is_inverted=st.booleans(),
    suffix=st.sampled_from([".png", ".PNG", "_mask.png", ".tif"]),
)
def test_a_black_and_white_mask_is_one_object_and_an_inverted_one_is_refused(
    form, blur, shift, is_inverted, suffix
):
    truth = parts(shift) > 0
    white = Image.fromarray((truth != is_inverted) * np.uint8(255)).filter(ImageFilter.GaussianBlur(blur))
    with tempfile.TemporaryDirectory() as folder:
        FORMS[form](white).save(Path(folder, f"p0{suffix}"))
        if is_inverted:
            with pytest.raises(UserError, match=r"invert them|have no 0|soft edges"):
                read(folder)
        else:
            mask, _ = read(folder)
            assert (np.unique(mask).tolist(), iou(mask > 0, truth) > 0.95) == ([0, 1], True)


@pytest.mark.parametrize(
    ("stored", "meant", "said"),
    [
        ([0, 85, 170, 255], [0, 1, 2, 3], "85 is part 1, 170 is part 2, 255 is part 3"),
        ([0, 1, 2, 255], [0, 1, 2, 255], "2 is part 2, 255 is unlabelled"),
        ([0, 1, 1, 255], [0, 1, 1, 255], "0 is the background, 1 is the object, 255 is unlabelled"),
        ([0, 38, 75, 113], [0, 1, 2, 3], "113 is part 3"),
    ],
)
def test_the_log_says_what_each_value_was_taken_for(tmp_path, logged, stored, meant, said):
    Image.fromarray(np.array(stored, np.uint8)[parts()]).save(tmp_path / "p0.png")
    np.testing.assert_array_equal(read(tmp_path)[0], np.array(meant)[parts()])
    assert said in logged.text
    assert f"The mask of p0.jpg is in {tmp_path}/p0.png." in logged.text


@pytest.mark.parametrize(
    ("stored", "blur", "message"),
    [
        ([2, 1, 1, 3], 0, "no 0, .* If 2 is their background"),
        ([0, 255, 128, 128], 0, "two parts, or an object and a doubtful band"),
        ([0, 85, 170, 255], 1, "soft edges"),
    ],
)
def test_doubtful_values_are_refused_by_every_command(tmp_path, stored, blur, message):
    mask = Image.fromarray(np.array(stored, np.uint8)[parts()]).filter(ImageFilter.GaussianBlur(blur))
    (masks := tmp_path / "masks").mkdir()
    mask.save(masks / "p0.png")
    photos = write_photos(tmp_path / "photos", PHOTOS)
    for command in (
        lambda: pdisco_jax.score(masks, masks),
        lambda: pdisco_jax.score([parts()], [mask]),
        lambda: pdisco_jax.dataset(photos, masks=masks),
        lambda: pdisco_jax.dataset([photos / "p0.jpg"], masks=[mask]),
        lambda: with_taught_masks(pdisco_jax.dataset(photos), [masks]),
    ):
        with pytest.raises(UserError, match=message):
            command()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.int64, np.float32])
def test_label_tiffs_are_read(tmp_path, dtype):
    tifffile.imwrite(tmp_path / "p1.tif", parts().astype(dtype), compression="zlib")
    np.testing.assert_array_equal(read(tmp_path)[1], parts())


def test_an_index_counts_unless_the_set_is_in_our_colours(tmp_path):
    def saved(mask, colours):
        image = Image.fromarray(mask)
        image.putpalette(bytes(3) + colours.tobytes())
        image.save(tmp_path / "p0.png")
        return np.unique(read(tmp_path)[0]).tolist()

    assert part_colours(16)[15].tolist() == [255, 0, 255]
    assert saved(parts().clip(max=1), part_colours(16)[15:]) == [0, 1]
    assert saved(parts(), part_colours(8)[[7, 2, 4]]) == [0, 3, 5, 8]


def test_masks_may_lie_beside_photos_of_their_own_format(tmp_path):
    cut_out(255).convert("RGB").save(tmp_path / "p0.png")
    Image.fromarray(parts()).save(tmp_path / "p0_mask.png")
    np.testing.assert_array_equal(read(tmp_path, ["p0.png"])[0], parts())


def corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def coco(folder, change):
    content = {
        "categories": [{"id": n, "name": name} for n, name in enumerate(PARTS, start=1)],
        "images": [{"id": n, "file_name": name, "width": 80, "height": 60} for n, name in enumerate(PHOTOS)],
        "annotations": [
            {"image_id": image, "category_id": n, "segmentation": [np.ravel(corners(*box)).tolist()]}
            for image in (0, 1)
            for n, box in enumerate(BOXES, start=1)
        ],
    }
    change(content)
    write(folder / "coco.json", json.dumps(content))
    return folder / "coco.json"


def as_roboflow(content):
    content["categories"] = [x | {"supercategory": "birds"} for x in content["categories"]]
    content["categories"].insert(0, {"id": 0, "name": "birds", "supercategory": "none"})
    content["images"][1]["file_name"] = f"p1_jpg.rf.{'7f' * 16}.jpg"


def with_flat_polygons(content):
    for annotation in content["annotations"]:
        (annotation["segmentation"],) = annotation["segmentation"]


@pytest.mark.parametrize("change", [as_roboflow, with_flat_polygons])
def test_coco_is_read_as_other_tools_write_it(tmp_path, change):
    assert tuple(MaskSet([coco(tmp_path, change)]).numbers) == PARTS
    np.testing.assert_array_equal(read(tmp_path), [parts()] * 2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"segmentation": [], "bbox": [1, 1, 5, 5]}, "no outline: head"),
        ({"category_id": None}, "have no category"),
        ({"image_id": 7}, "images that it does not list: 7"),
        ({"segmentation": {"size": [60, 80], "counts": [100, 200]}}, "do not add up"),
        ({"segmentation": {"size": [80, 60], "counts": [4800]}}, "turned"),
    ],
)
def test_an_annotation_that_cannot_be_drawn_is_refused(tmp_path, fields, message):
    with pytest.raises(UserError, match=message):
        read(coco(tmp_path, lambda content: content["annotations"][1].update(fields)))


def test_a_mask_of_the_photo_before_its_rotation_says_so(tmp_path):
    masks = coco(tmp_path, lambda content: content["images"][0].update(width=60, height=80))
    with pytest.raises(UserError, match="EXIF rotation"):
        with_taught_masks(pdisco_jax.dataset(write_photos(tmp_path / "photos", PHOTOS)), [masks])


def test_a_photo_in_which_a_tool_found_nothing_is_scored(tmp_path):
    truth = coco(tmp_path / "true", lambda _: None)
    found = coco(tmp_path / "found", lambda content: content.update(annotations=content["annotations"][:3]))
    assert [pdisco_jax.score(found, truth)[name] for name in ("images", "photo_iou")] == [2, 50]
    assert [pdisco_jax.score(truth, found)[name] for name in ("images", "photo_iou")] == [1, 100]


def labelme(path, labels=PARTS, kind="polygon"):
    shapes = [
        {"label": label, "points": corners(*box), "shape_type": kind}
        for label, box in zip(labels, BOXES, strict=False)
    ]
    write(path, json.dumps({"imageHeight": 60, "imageWidth": 80, "shapes": shapes}))


def test_labelme_is_read_as_meant_and_what_is_passed_over_is_named(tmp_path, logged):
    labelme(tmp_path / "p0.json")
    labelme(tmp_path / "p1.json", ["Body", "head ", "TAIL\0"])
    labelme(tmp_path / "p2.json", [])
    Image.fromarray(parts()).save(tmp_path / "p3.png")
    *masks, undrawn, _ = read(tmp_path, [f"p{n}.jpg" for n in range(4)])
    np.testing.assert_array_equal(masks, [parts()] * 2)
    assert undrawn is None
    assert "not yet drawn: p2" in logged.text
    assert f"1 pictures that look like masks: {tmp_path}/p3.png" in logged.text


@pytest.mark.parametrize("kind", ["linestrip", "line", "point", "points"])
def test_a_labelme_shape_with_no_area_is_refused(tmp_path, kind):
    labelme(tmp_path / "p0.json", kind=kind)
    with pytest.raises(UserError, match=f"body is a {kind}"):
        read(tmp_path)


def test_the_masks_of_a_specimen_and_of_its_label_are_both_read(tmp_path):
    for name, shift in (("a", 0), ("a_label", 5)):
        Image.fromarray(parts(shift)).save(tmp_path / f"{name}.png")
    np.testing.assert_array_equal(read(tmp_path, ["a.jpg", "a_label.jpg"]), [parts(), parts(5)])


def test_an_object_is_1_in_some_files_and_white_in_others():
    truth = parts() > 0
    assert pdisco_jax.score([truth, truth & False], [truth, truth * np.uint8(255)])["photo_iou"] == 50


def test_boolean_tiffs_and_16_bit_channels_keep_their_values(tmp_path):
    tifffile.imwrite(tmp_path / "p0.tif", parts() > 0)
    np.testing.assert_array_equal(read(tmp_path)[0], parts() > 0)
    write(tmp_path / "p0.png", imagecodecs.png_encode(np.dstack([parts().astype(np.uint16)] * 3)))
    np.testing.assert_array_equal(read(tmp_path)[0], parts())


def test_a_file_that_shows_one_part_on_a_transparent_ground_keeps_its_number(tmp_path):
    masks = [parts(), parts() * (parts() == 2)]
    for number, mask in enumerate(masks):
        Image.fromarray(np.dstack([mask, (mask > 0) * np.uint8(255)])).save(tmp_path / f"p{number}.png")
    np.testing.assert_array_equal(read(tmp_path), masks)


def test_colours_follow_the_nearest_label_map_and_are_refused_without_one(tmp_path):
    for number, order in enumerate([(0, 1, 2), (2, 0, 1)]):
        colours = np.array([(90, 0, 0), (0, 90, 0), (0, 0, 90)], np.uint8)[list(order)]
        lines = [
            f"{name}:{red},{green},{blue}::" for name, (red, green, blue) in zip(PARTS, colours, strict=True)
        ]
        write(tmp_path / f"task{number}/labelmap.txt", "\n".join(["background:0,0,0::", *lines]))
        (image := Image.fromarray(parts())).putpalette(bytes(3) + colours.tobytes())
        image.save(tmp_path / f"task{number}/p{number}.png")
    np.testing.assert_array_equal(read(tmp_path), [parts()] * 2)
    for label_map in tmp_path.glob("*/labelmap.txt"):
        label_map.unlink()
    with pytest.raises(UserError, match="one palette"):
        read(tmp_path)


def test_jpeg_noise_is_cut_from_an_object_and_refused_among_parts():
    def damaged(mask):
        Image.fromarray(mask).save(file := io.BytesIO(), "JPEG")
        return np.asarray(Image.open(file))

    assert pdisco_jax.score([damaged((parts() > 0) * np.uint8(255))], [parts() > 0])["photo_iou"] == 100
    with pytest.raises(UserError, match="hard edges"):
        pdisco_jax.score([parts()], [damaged(parts() * np.uint8(10))])
