import dataclasses
import sys

from pdisco_jax.data.sources import open_dataset
from tests.layouts import write_cub, write_tfds


def contents(examples):
    return sorted((example.label, example.image.digest) for example in examples)


def test_a_prepared_data_set_has_its_folders_images_without_tensorflow(tmp_path):
    folder = open_dataset(str(write_cub(tmp_path / "cub")))
    prepared = open_dataset(str(write_tfds(tmp_path / "tfds", folder)))
    assert prepared.class_names == folder.class_names
    assert (contents(prepared.train), contents(prepared.test)) == (
        contents(folder.train),
        contents(folder.test),
    )
    assert "tensorflow" not in sys.modules


def test_validation_stands_in_for_a_test_split_with_hidden_labels(tmp_path):
    folder = open_dataset(str(write_cub(tmp_path / "cub")))
    hidden = [dataclasses.replace(example, label=-1) for example in folder.train]
    source = dataclasses.replace(folder, validation=folder.test, test=hidden)
    prepared = open_dataset(str(write_tfds(tmp_path / "tfds", source)))
    assert (contents(prepared.test), prepared.validation) == (contents(folder.test), [])
