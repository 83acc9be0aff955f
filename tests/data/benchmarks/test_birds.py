import os
import random
import shutil

import numpy as np
import pytest
from PIL import Image

from pdisco_jax.data.benchmarks import birds
from pdisco_jax.data.sources import open_dataset
from pdisco_jax.data.views import View
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path
from tests.layouts import jpeg, write, write_cub


@pytest.fixture
def cub(tmp_path):
    return write_cub(tmp_path / "CUB_200_2011", classes=(2, 9, 10))


def first_test_view(root):
    example = open_dataset(str(root)).test[0]
    frame = View(30).frame(example)
    view = {
        "image": View(30).plain(example),
        "keypoints": frame.keypoints(example.keypoints),
        "box": frame.box(example.box),
    }
    return view | ({"foreground": frame.mask(example.foreground())} if example.foreground else {})


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_a_subset_is_numbered_by_ascending_label_from_the_folder_or_its_parent(cub):
    for folder in (cub, cub.parent):
        dataset = open_dataset(str(folder))
        assert dataset.class_names == ("002.Bird_2", "009.Bird_9", "010.Bird_10")
        assert [(example.label, example.name[-6:]) for example in dataset.train[:3]] == [
            (0, "21.jpg"),
            (0, "23.jpg"),
            (1, "91.jpg"),
        ]


def test_a_class_missing_from_one_split_keeps_its_label(cub):
    for image in (20, 22):
        edit(cub / "train_test_split.txt", f"{image} 0", f"{image} 1")
    assert [example.label for example in open_dataset(str(cub)).test] == [1, 1, 2, 2]


def test_greyscale_jpegs_become_rgb(cub):
    write(cub / "images/002.Bird_2/20.jpg", jpeg(mode="L"))
    assert first_test_view(cub)["image"].shape == (30, 30, 3)


def test_exif_orientation_is_ignored(cub):
    path, exif = cub / "images/002.Bird_2/20.jpg", Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (80, 60)).save(path, exif=exif)
    assert open_dataset(str(cub)).test[0].image.decode().size == (80, 60)


def test_a_box_keeps_its_overshoot_and_a_keypoint_outside_is_invisible(cub):
    edit(cub / "bounding_boxes.txt", "20 12.0 6.0 50.0 40.0", "20 2.0 6.0 200.0 40.0")
    edit(cub / "parts/part_locs.txt", "20 1 26.0 12.0 1", "20 1 26.0 61.0 1")
    edit(cub / "parts/part_locs.txt", "20 2 41.0 24.0 1", "20 2 41.0 24.0 0")
    view = first_test_view(cub)  # halved, with 5 columns cut from the left
    assert view["box"].tolist() == [0, 3, 100, 20]
    assert view["keypoints"].tolist() == [[8, 30.5, 0], [15.5, 12, 0], [23, 18, 1]]


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_masks_beside_the_folder_count_the_brightest_greys(cub, mode):
    greys = np.repeat(np.array([0, 153, 204, 255], np.uint8), 15)[:, None].repeat(80, axis=1)
    for image in (cub / "images").glob("*/*.jpg"):
        path = cub.parent / "segmentations" / image.parent.name / f"{image.stem}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(greys).convert(mode).save(path)
    assert first_test_view(cub)["foreground"][:, 0].tolist() == [False] * 15 + [True] * 15


def test_tables_as_editors_save_them_give_the_same_data(cub):
    clean, view = open_dataset(str(cub)), first_test_view(cub)
    for table in cub.rglob("*.txt"):
        rows = [row.replace(" ", "\t") + " " for row in table.read_text().splitlines()]
        random.Random(0).shuffle(rows)
        table.write_bytes(("\r\n\r\n".join(rows)).encode("utf-8-sig"))
    assert open_dataset(str(cub)).fingerprint() == clean.fingerprint()
    np.testing.assert_equal(first_test_view(cub), view)


@pytest.mark.parametrize(
    ("table", "old", "new", "message"),
    [
        ("images.txt", "20.jpg", "absent.jpg", r"images.txt names .*absent.jpg, which is missing"),
        ("images.txt", "21.jpg", "20.jpg", "20.jpg twice, so it may be in both splits"),
        ("train_test_split.txt", "21 1", "20 1", "line 2: id 20 is there twice"),
        ("train_test_split.txt", "21 1", "21 yes", "line 2: cannot read"),
        ("bounding_boxes.txt", "21 12.0", "21 nan", "line 2: cannot read"),
        ("image_class_labels.txt", "21 2\n", "", "no row for id 21"),
    ],
)
def test_a_damaged_table_is_named(cub, table, old, new, message):
    edit(cub / table, old, new)
    with pytest.raises(UserError, match=message):
        open_dataset(str(cub))


def test_a_table_past_the_limit_is_refused_unread(cub):
    os.truncate(cub / "images.txt", 10**11)  # sparse
    with pytest.raises(UserError, match="100,000 MB, and the limit is 200"):
        open_dataset(str(cub))


def test_the_real_cub_subset(real_data):
    dataset = open_dataset(str(real_data / "cub10"))
    assert (len(dataset.class_names), len(dataset.train), len(dataset.test)) == (10, 300, 291)
    assert dataset.train[0].keypoints.shape == (15, 3)


def test_the_real_nabirds_lists(real_data, monkeypatch):
    monkeypatch.setattr(birds, "require_files", lambda *_: None)  # the lists come without their images
    dataset = birds.read(as_path(real_data / "annotations/nabirds"))
    assert (len(dataset.class_names), len(dataset.train), len(dataset.test)) == (555, 23_929, 24_633)
    assert dataset.class_names[0] == "Common Eider (Adult male)"
    assert {example.label for example in dataset.test} == set(range(555))


def test_nabirds_has_uuids_inner_classes_and_parts_from_0(tmp_path):
    ids = ["0b00-aa", "0a00-ff"]
    tables = {
        "classes.txt": "0 Birds\n295 Common Eider (Adult male)\n1010 House Sparrow\n",
        "images.txt": "".join(f"{image} 0295/{image}.jpg\n" for image in ids),
        "image_class_labels.txt": "0b00-aa 295\n0a00-ff 1010\n",
        "train_test_split.txt": "0b00-aa 1\n0a00-ff 0\n",
        "bounding_boxes.txt": "".join(f"{image} 1 2 3 4\n" for image in ids),
        "parts/part_locs.txt": "".join(f"{image} {n} {n} 5 1\n" for image in ids for n in range(11)),
    }
    for name, text in tables.items():
        write(tmp_path / name, text)
    for image in ids:
        write(tmp_path / f"images/0295/{image}.jpg", jpeg())
    dataset = open_dataset(str(tmp_path))
    assert dataset.class_names == ("Common Eider (Adult male)", "House Sparrow")
    assert dataset.test[0].label == 1
    assert dataset.test[0].keypoints[:, 0].tolist() == list(range(11))


def test_a_folder_of_two_data_sets_or_none_is_refused(cub):
    with pytest.raises(UserError, match="no data set in a known layout"):
        open_dataset(str(cub / "parts"))
    shutil.copytree(cub, cub.with_name("copy"))
    with pytest.raises(UserError, match="several data sets"):
        open_dataset(str(cub.parent))
