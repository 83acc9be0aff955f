import numpy as np
import pytest
from PIL import Image

from pdisco_jax import UserError, dataset
from tests.layouts import write_photos

IMAGES = np.random.default_rng(0).integers(256, size=(3, 9, 12, 3), dtype=np.uint8)


def test_a_path_an_image_and_an_array_give_the_same_pixels(tmp_path):
    Image.fromarray(IMAGES[0]).save(path := tmp_path / "a.png")
    for example in dataset([path, Image.open(path), IMAGES[0]]).train:
        np.testing.assert_array_equal(example.image.decode(), IMAGES[0])


@pytest.mark.parametrize(
    ("labels", "names"), [(np.array([10, 2, 10]), ("2", "10")), (["\u00e9", "a", "e\u0301"], ("a", "\u00e9"))]
)
def test_labels_are_names_or_numbers(labels, names):
    data = dataset(IMAGES, labels)
    assert (data.class_names, [example.label for example in data.train]) == (names, [1, 0, 1])


@pytest.mark.parametrize(
    ("names", "sizes"), [(["1.jpg", "2.jpg"], (2, 0)), (["train/1.jpg", "train/2.jpg", "test/3.jpg"], (2, 1))]
)
def test_a_folder_with_no_classes_has_no_labels(tmp_path, names, sizes):
    data = dataset(write_photos(tmp_path, names))
    assert (data.class_names, data.train[0].label, len(data.train), len(data.test)) == ((), None, *sizes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([IMAGES / 255], "uint8 arrays"),
        ([IMAGES.transpose(0, 3, 1, 2)], r"shape \[height, width, 3\]"),
        ([IMAGES[0]], "is one image"),
        ([[]], "no images"),
        ([["absent.jpg"]], "no photo absent.jpg"),
        ([IMAGES, [1, 2]], "3 images and 2 labels"),
        ([IMAGES, np.eye(3)], "Give each image a name"),
        ([IMAGES, ["a", None, "b"]], "A label is None"),
        ([IMAGES, None, np.zeros((2, 9, 12))], "3 images and 2 masks"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        dataset(*arguments)
