import shutil
from unittest import mock

import numpy as np
import pytest

from pdisco_jax.data.benchmarks import dogs as reader
from pdisco_jax.data.sources import open_dataset
from pdisco_jax.runtime.errors import UserError
from tests.layouts import dogs_xml, jpeg, write, write_dogs, write_dogs_list

FIRST = "n00000002-Dog_2/n00000002_0"


@pytest.fixture
def dogs(tmp_path):
    return write_dogs(tmp_path / "stanford_dogs")


def test_a_subset_is_in_label_order(dogs):
    dataset = open_dataset(str(dogs.parent))
    assert dataset.class_names == ("n00000002-Dog_2", "n00000007-Dog_7", "n00000120-Dog_120")
    assert [example.label for example in dataset.train] == [0, 1, 2]
    assert (tuple(dataset.test[1].box), dataset.test[1].image.read()) == ((10, 0, 50, 40), jpeg(71))


def test_several_dogs_share_one_box(dogs):
    write(dogs / "Annotation" / FIRST, dogs_xml((30, 2, 70, 20), (9, 10, 40, 50)))
    assert np.asarray(open_dataset(str(dogs)).train[0].box).tolist() == [9, 2, 62, 49]


@pytest.mark.parametrize("xml", ["<annotation>", dogs_xml(), dogs_xml((1, 2, "", 4))])
def test_a_box_is_read_only_when_it_is_used(dogs, xml):
    write(dogs / "Annotation" / FIRST, xml)
    box = open_dataset(str(dogs)).train[0].box
    with pytest.raises(UserError, match=f"Cannot read a box from .*{FIRST}"):
        tuple(box)


def test_without_annotations_there_are_no_boxes(dogs):
    shutil.rmtree(dogs / "Annotation")
    with mock.patch.object(reader.log, "warning") as warning:
        assert open_dataset(str(dogs)).train[0].box is None
    warning.assert_called_once()


@pytest.mark.parametrize("name", ["test_list.mat", f"Images/{FIRST}.jpg", f"Annotation/{FIRST}"])
def test_a_missing_file_is_named(dogs, name):
    (dogs / name).unlink()
    with pytest.raises(UserError, match=f"{name}.* is missing"):
        open_dataset(str(dogs))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({f"{FIRST}.jpg": 2}, f"{FIRST}.jpg twice, so it may be in both splits"),
        ({"n00000002-Dog_2/n00000002_1.jpg": 7}, "do not match the folders"),
    ],
)
def test_lists_that_disagree_are_refused(dogs, labels, message):
    write_dogs_list(dogs / "test_list.mat", labels)
    with pytest.raises(UserError, match=message):
        open_dataset(str(dogs))
