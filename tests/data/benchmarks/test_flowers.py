import shutil

import numpy as np
import pytest
import scipy.ndimage
from PIL import Image

from pdisco_jax.data.sources import open_dataset
from pdisco_jax.runtime.errors import UserError
from tests.helpers import DATA


@pytest.fixture
def flowers(tmp_path):
    return shutil.copytree(DATA / "masks/flowers-102", tmp_path / "flowers-102")


def test_the_real_subset_is_in_label_order(real_data):
    dataset = open_dataset(str(real_data / "flowers10"))
    assert dataset.class_names == tuple(str(label) for label in range(1, 11))
    assert [len(split) for split in (dataset.train, dataset.validation, dataset.test)] == [100, 100, 322]
    assert {example.name: example.label for example in dataset.train}["image_06765.jpg"] == 0
    assert dataset.test[0].foreground is None


def test_a_mask_is_the_median_of_what_is_not_blue(flowers):
    is_flower = np.random.default_rng(0).random((40, 50)) < 0.5
    colours = np.where(is_flower[..., None], [2, 1, 250], [0, 0, 254]).astype(np.uint8)
    Image.fromarray(colours).save(flowers / "segmim/segmim_00001.jpg", "PNG")  # losslessly
    expected = scipy.ndimage.median_filter(is_flower.astype(np.uint8), 5, mode="nearest")
    np.testing.assert_array_equal(open_dataset(str(flowers)).test[0].foreground(), expected)


@pytest.mark.parametrize(("colour", "expected"), [((0, 0, 254), False), ((200, 30, 30), True)])
def test_a_constant_mask(flowers, colour, expected):
    Image.new("RGB", (40, 30), colour).save(flowers / "segmim/segmim_00001.jpg")
    assert np.all(open_dataset(str(flowers)).test[0].foreground() == expected)


@pytest.mark.parametrize("name", ["jpg/image_00002.jpg", "segmim/segmim_00002.jpg", "imagelabels.mat"])
def test_a_missing_file_is_named(flowers, name):
    (flowers / name).unlink()
    with pytest.raises(UserError, match=name):
        open_dataset(str(flowers))


def test_a_truncated_list_is_named(flowers):
    (flowers / "setid.mat").write_bytes((flowers / "setid.mat").read_bytes()[:150])
    with pytest.raises(UserError, match=r"Cannot read .*setid.mat"):
        open_dataset(str(flowers))
