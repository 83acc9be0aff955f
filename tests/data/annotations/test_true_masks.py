"""Users' masks as PNG, COCO and LabelMe, through `pdisco score`."""

import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from pdisco_jax import UserError, cli
from pdisco_jax.data.annotations.mask_files import MaskSet
from tests.layouts import write

NAMES = ("owl/1", "jay/1", "jay/m\u00e9sange")
BOXES = {"body": (2, 2, 14, 10), "eye": (4, 4, 6, 6)}  # left, top, right, bottom


def drawn(shift):
    mask = np.zeros((12, 20), np.uint8)
    for value, (left, top, right, bottom) in enumerate(BOXES.values(), 1):
        mask[top:bottom, left + shift : right + shift] = value
    return mask


def corners(name, shift):
    left, top, right, bottom = BOXES[name]
    return [[x + shift, y] for x, y in ((left, top), (right, top), (right, bottom), (left, bottom))]


def write_png(folder, masks=None):
    for shift, name in enumerate(NAMES):
        (path := folder / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(masks[shift] if masks else drawn(shift)).save(path)
    return folder


def write_coco(folder, as_runs=False):
    def segmentation(name, shift):
        polygon = [np.ravel(corners(name, shift)).tolist()]
        runs = coco_mask.frPyObjects(polygon, 12, 20)[0]
        return runs | {"counts": runs["counts"].decode()} if as_runs else polygon

    coco = {
        "images": [
            {"id": n, "file_name": f"{x}.JPG", "height": 12, "width": 20} for n, x in enumerate(NAMES)
        ],
        "categories": [{"id": 0, "name": "body"}, {"id": 900, "name": "eye"}],
        "annotations": [  # The eye comes first, and must still lie on top.
            {"image_id": n, "category_id": category, "segmentation": segmentation(name, n)}
            for n in range(3)
            for category, name in ((900, "eye"), (0, "body"))
        ],
    }
    write(
        folder / "all.json",
        json.dumps(coco, ensure_ascii=False, indent=1).replace("\n", "\r\n").encode("utf-8-sig"),
    )
    return folder / "all.json"


def write_labelme(folder):
    for shift, name in enumerate(("OWL/1", "jay/1", "jay/me\u0301sange")):
        shapes = [
            {"label": "body", "shape_type": "polygon", "points": corners("body", shift)},
            {"label": "eye", "shape_type": "rectangle", "points": corners("eye", shift)[::-2]},
        ]
        content = {"shapes": shapes, "imagePath": "..\\x.jpg", "imageHeight": 12, "imageWidth": 20}
        write(folder / f"{name}.json", json.dumps(content).encode())
    return folder


@pytest.mark.parametrize("writer", [write_png, write_coco, lambda x: write_coco(x, True), write_labelme])
def test_every_format_gives_the_same_masks(writer, tmp_path, pdisco):
    truth = writer(tmp_path / "truth")
    masks = MaskSet([truth]).matched([f"{name}.jpg" for name in NAMES])
    np.testing.assert_array_equal([read() for read in masks], [drawn(n) for n in range(3)])

    found = write_png(tmp_path / "found", [drawn(0), drawn(1), drawn(2) * 0])
    scores = json.loads(pdisco("score", found, truth, "--json"))
    assert (scores["photo_iou"], scores["photos_lost"]) == pytest.approx((200 / 3, 100 / 3), abs=0.01)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("writer", [write_coco, lambda x: write_coco(x, True), write_labelme])
def test_files_as_windows_saves_them_give_the_same_masks(writer, encoding, tmp_path):
    truth = writer(tmp_path)
    for path in tmp_path.rglob("*.json"):
        text = json.dumps(json.loads(path.read_bytes(), parse_int=float), ensure_ascii=False, indent=1)
        text = text.replace("jay/", "jay\\\\").replace("body", "K\u00f6rper").replace("\n", "\r\n")
        path.write_bytes(text.encode(encoding))
    masks = MaskSet([truth]).matched([f"{name}.jpg" for name in NAMES])
    np.testing.assert_array_equal([read() for read in masks], [drawn(n) for n in range(3)])


def test_a_photo_without_a_mask_has_none_and_one_mask_never_serves_two(tmp_path):
    Image.fromarray(drawn(0)).save(tmp_path / "1.png")
    assert [bool(x) for x in MaskSet([tmp_path]).matched(["owl/1.jpg", "owl/2.jpg"])] == [True, False]
    with pytest.raises(UserError, match="Cannot tell which mask"):
        MaskSet([tmp_path]).matched(["owl/1.jpg", "jay/1.jpg"])


def test_mistakes_end_in_one_line(tmp_path, capsys):
    found = write_png(tmp_path / "found")
    write(tmp_path / "cut.json", b'{"annotations": []}')
    Image.fromarray(drawn(0)).save(tmp_path / "other.png")
    colours = [np.dstack([drawn(0), 0 * drawn(0), drawn(1)])] * 3
    for truth, message in (
        (tmp_path / "absent", "no file or folder"),
        (tmp_path / "cut.json", "not a whole COCO file"),
        (tmp_path / "other.png", "is named after a photo"),
        (write_png(tmp_path / "colours", colours), "no colours"),
        (write_png(tmp_path / "turned", [drawn(0).T] * 3), "axes swapped"),
    ):
        assert cli.main(["score", str(found), str(truth)]) == 1
        _, error = capsys.readouterr().err.split("error: ")  # The log of what was matched may come before.
        assert (message in error, len(error.splitlines())) == (True, 1)
