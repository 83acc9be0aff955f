import shutil

import pytest

from pdisco_jax.data.sources import open_dataset
from pdisco_jax.runtime.errors import UserError
from tests.layouts import jpeg, write, write_cars, write_cars_annotations

TEST_LABELS = "cars_test_annos_withlabels.mat"


@pytest.fixture
def cars(tmp_path):
    return write_cars(tmp_path / "stanford_cars")


def test_a_subset_counts_labels_and_boxes_from_zero(cars):
    dataset = open_dataset(str(cars.parent))
    assert dataset.class_names == ("Car 2 Sedan 2012", "Car 3 Sedan 2012", "Car 5 Sedan 2012")
    assert [example.label for example in dataset.train] == [0, 1, 2]
    last = dataset.test[2]
    assert (last.name, last.box, last.image.read()) == ("cars_test/00005.jpg", (10, 5, 55, 40), jpeg(51))


def test_the_real_devkit(real_data, tmp_path):
    shutil.copytree(real_data / "annotations/stanford_cars/devkit", tmp_path / "devkit")
    write(tmp_path / "cars_test/00001.jpg", b"")
    for number in range(1, 8145):
        write(tmp_path / f"cars_train/{number:05}.jpg", b"")
    write_cars_annotations(tmp_path / TEST_LABELS, [("00001.jpg", 30, 52, 246, 147, 181)])
    dataset = open_dataset(str(tmp_path))
    assert (len(dataset.train), len(dataset.class_names)) == (8144, 196)
    first = dataset.train[0]
    assert (dataset.class_names[first.label], first.box) == ("Audi TTS Coupe 2012", (38, 115, 531, 260))


def test_the_test_labels_may_be_in_the_devkit(cars):
    (cars / TEST_LABELS).rename(cars / "devkit" / TEST_LABELS)
    assert len(open_dataset(str(cars)).test) == 3


@pytest.mark.parametrize("name", [TEST_LABELS, "devkit/cars_meta.mat", "cars_test/00003.jpg"])
def test_a_missing_file_is_named(cars, name):
    (cars / name).unlink()
    with pytest.raises(UserError, match=f"{name.removeprefix('devkit/')}.* is missing"):
        open_dataset(str(cars))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("00002.jpg", 1, 1, 9, 9)], "has no labels"),
        ([("00002.jpg", 1, 1, 9, 9, 6)], "has class 6"),
        ([("00002.jpg", 1, 1, 9, 9, 2)] * 2, "names cars_test/00002.jpg twice"),
        ([("00002.jpg", "left", 1, 9, 9, 2)], r"\(invalid literal"),
    ],
)
def test_wrong_annotations_are_named(cars, rows, message):
    write_cars_annotations(cars / TEST_LABELS, rows)
    with pytest.raises(UserError, match=f"{TEST_LABELS} {message}"):
        open_dataset(str(cars))
