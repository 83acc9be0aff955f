import json

import numpy as np
import pytest

from pdisco_jax.config.files import get_config
from pdisco_jax.data.benchmarks import part_imagenet
from pdisco_jax.data.sources import open_configured, open_dataset
from pdisco_jax.runtime.errors import UserError
from tests.layouts import jpeg, write, write_ood, write_seg

SQUARE = [2, 2, 2, 8, 8, 8, 8, 2]


def seg_of(root, annotations, names=("n01440764_0.JPEG",)):
    """Every image is stored at 80 x 60, and listed as 12 x 10."""
    defaults = {"image_id": 0, "area": 1, "iscrowd": 0, "bbox": [0, 0, 4, 3], "segmentation": [SQUARE]}
    coco = {
        "images": [
            {"id": n, "file_name": name, "width": 12.0, "height": 10.0} for n, name in enumerate(names)
        ],
        "annotations": [defaults | annotation for annotation in annotations],
        "categories": [{"id": category} for category in range(40)],
    }
    write(root / "annotations/test/test.json", json.dumps(coco))
    for name in names:
        write(root / "images/test" / name, jpeg())
    return open_dataset(str(root))


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ([{"category_id": 0}], 0),
        ([{"category_id": 7}, {"category_id": 3}], 3),
        ([{"category_id": 7}, {"category_id": 3}, {"category_id": 7}], 7),
        ([{"category_id": 7, "iscrowd": 1, "segmentation": {"counts": [120], "size": [10, 12]}}], 40),
        ([{"category_id": 7, "area": 0}], 40),
    ],
    ids=["from 0", "lowest on ties", "most annotations", "crowd", "zero area"],
)
def test_a_pixels_label(tmp_path, annotations, expected):
    dataset = seg_of(tmp_path, annotations)
    labels = dataset.test[0].part_labels()
    assert (labels.shape, dataset.num_part_labels) == ((10, 12), 41)
    assert (labels[5, 5], labels[0, 0]) == (expected, 40)


def test_a_polygon_of_two_points_becomes_its_box(tmp_path):
    labels = seg_of(tmp_path, [{"category_id": 1, "segmentation": [[5, 5, 6, 6]]}]).test[0].part_labels()
    assert np.argwhere(labels == 1).tolist() == [[y, x] for y in range(3) for x in range(4)]


def test_classes_are_ordered_by_imagenets_description(tmp_path):
    names = ["n01440764_0.JPEG", "n01443537_1.JPEG", "n02088094_2.JPEG"]  # tench, goldfish, Afghan hound
    dataset = seg_of(tmp_path, [{"category_id": 0, "image_id": n} for n in range(3)], names)
    assert dataset.class_names == ("n02088094", "n01443537", "n01440764")
    assert [example.label for example in dataset.test] == [2, 1, 0]


def test_the_seg_recipe_trains_on_train_and_val(tmp_path):
    dataset = open_configured(get_config("partimagenet_seg", {"data.dir": write_seg(tmp_path)}).data)
    assert [len(split) for split in (dataset.train, dataset.validation, dataset.test)] == [8, 0, 4]


def test_a_seg_image_in_two_splits_is_named(tmp_path):
    listing = write_seg(tmp_path) / "annotations/test/test.json"
    write(listing, listing.read_text().replace("n01443537_test3", "n01443537_val3"))
    write(tmp_path / "images/test/n01443537_val3.JPEG", jpeg())
    with pytest.raises(UserError, match=r"n01443537_val3.JPEG in both val and test"):
        open_dataset(str(tmp_path))


def test_ood_follows_the_split_list_and_drops_images_with_no_annotation(tmp_path):
    dataset = open_dataset(str(write_ood(tmp_path)))
    assert [example.name[-6] for example in dataset.train] == ["0", "2", "3"]
    assert [(example.name, example.label) for example in dataset.test] == [("n01443537_1.JPEG", 0)]


def test_the_real_ood_split_list(real_data, tmp_path, monkeypatch):
    listing = real_data / "annotations/partimagenet_ood/train_test_split_pimagenet_ood.txt"
    names = [line.split()[-1] for line in listing.read_text().splitlines()]
    coco = {
        "images": [{"id": name, "file_name": name, "width": 9, "height": 9} for name in names],
        "annotations": [{"image_id": name} for name in names],
        "categories": [{"id": 39}],
    }
    write(tmp_path / "train.json", json.dumps(coco))
    (tmp_path / "train/n04252225").mkdir(parents=True)
    monkeypatch.setattr(part_imagenet, "require_files", lambda *_: None)
    monkeypatch.setattr(part_imagenet.downloads, "fetch", lambda _: listing.parent)
    dataset = open_dataset(str(tmp_path))
    assert (len(dataset.class_names), len(dataset.train), len(dataset.test)) == (109, 14_881, 1_659)


def test_a_missing_image_or_a_foreign_json_is_named(tmp_path):
    write_ood(tmp_path)
    (tmp_path / "train/n01443537/n01443537_3.JPEG").unlink()
    with pytest.raises(UserError, match=r"train.json names .*n01443537_3.JPEG, which is missing"):
        open_dataset(str(tmp_path))
    write(tmp_path / "train.json", "[1]")
    with pytest.raises(UserError, match="not a COCO file"):
        open_dataset(str(tmp_path))
