import collections
import logging

import pytest

from pdisco_jax.config.files import get_config
from pdisco_jax.data.dataset import with_small_classes_repeated
from pdisco_jax.data.sources import open_configured, open_dataset
from pdisco_jax.runtime.errors import UserError
from tests.layouts import write_photos


def read(root, *names):
    return open_dataset(str(write_photos(root, names)))


def listing(examples):
    return [(example.name, example.label) for example in examples]


def test_hidden_and_other_files_are_passed_over_and_the_others_are_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pdisco_jax"), "propagate", True)
    caplog.set_level(logging.INFO, "pdisco_jax")
    hidden = ("owl/._1.jpg", "owl/.DS_Store", "__MACOSX/owl/1.jpg", ".thumbnails/1.jpg")
    others = ("owl/notes.txt", "owl/1.NEF", "docs/images.txt", "loose.jpg")
    dataset = read(tmp_path, "owl/1.JPG", "owl/2026/2.heic", "jay/1.png", *hidden, *others)
    assert listing(dataset.train) == [("jay/1.png", 0), ("owl/1.JPG", 1), ("owl/2026/2.heic", 1)]
    assert "1.NEF, images.txt, notes.txt" in caplog.text
    assert "loose.jpg" in caplog.text


def test_splits_share_one_label_map_however_accents_are_spelt(tmp_path):
    names = ("Train/m\u00e9sange/1.jpg", "Train/owl/1.jpg", "valid/me\u0301sange/2.jpg", "test/jay/3.jpg")
    dataset = open_configured(get_config("folder", {"data.dir": write_photos(tmp_path, names)}).data)
    assert dataset.class_names == ("jay", "m\u00e9sange", "owl")
    assert [[x.label for x in split] for split in (dataset.train, dataset.validation, dataset.test)] == [
        [1, 2],
        [1],
        [0],
    ]


def test_the_parent_folder_works_and_a_class_may_be_called_train(tmp_path):
    assert read(tmp_path, "photos/bus/1.jpg", "photos/train/1.jpg").class_names == ("bus", "train")


def test_other_names_for_splits_and_a_test_split_alone(tmp_path):
    dataset = read(
        tmp_path / "kaggle", "training_set/cat/1.jpg", "training_set/dog/1.jpg", "seg-test/dog/2.jpg"
    )
    assert (dataset.class_names, listing(dataset.test)) == (("cat", "dog"), [("seg-test/dog/2.jpg", 1)])
    assert len(read(tmp_path / "alone", "test/cat/1.jpg", "test/dog/1.jpg").test) == 2


def test_a_photo_in_two_splits_is_refused(tmp_path):
    write_photos(tmp_path, ["train/owl/1.jpg"])
    with pytest.raises(UserError, match=r"test/owl/copy.jpg is a copy of train/owl/1.jpg"):
        read(tmp_path, "test/owl/copy.jpg")


def test_a_loop_of_links_is_read_once(tmp_path):
    write_photos(tmp_path, ["jay/1.jpg", "owl/1.jpg"])
    (tmp_path / "owl/again").symlink_to(tmp_path)
    assert len(open_dataset(str(tmp_path)).train) == 2


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/Owl/1.jpg", "test/owl/1.jpg"], "the classes 'Owl', 'owl'"),
        (["train/owl/1.jpg", "test/owl/2.jpg", "extra/1.jpg"], "has extra beside its splits"),
        (["train/owl/1.jpg", "extra/owl/1.jpg"], "train may be a class or a split"),
        (["notes.txt"], "holds no photos"),
    ],
)
def test_an_ambiguous_folder_is_refused(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, *names)


def test_small_classes_are_repeated_and_large_ones_stay_whole(tmp_path):
    train = read(tmp_path, "jay/0.jpg", "jay/1.jpg", *(f"owl/{n}.jpg" for n in range(10))).train
    for at_least, sizes in ((0, {0: 6, 1: 10}), (40, {0: 20, 1: 20})):
        epoch = with_small_classes_repeated(train, at_least)
        assert collections.Counter(example.label for example in epoch) == sizes
        assert set(listing(epoch)) == set(listing(train))
