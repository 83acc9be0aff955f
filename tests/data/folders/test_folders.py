import collections
import io
import itertools
import logging
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import pdisco_jax
from pdisco_jax.config.files import get_config
from pdisco_jax.data.dataset import with_small_classes_repeated
from pdisco_jax.data.sources import open_configured, open_dataset
from pdisco_jax.runtime.errors import UserError
from tests.layouts import jpeg, write, write_photos


def read(root, *names):
    return open_dataset(str(write_photos(root, names)))


def listing(examples):
    return [(example.name, example.label) for example in examples]


def test_hidden_and_other_files_are_passed_over_and_the_others_are_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pdisco_jax"), "propagate", True)
    caplog.set_level(logging.INFO, "pdisco_jax")
    hidden = ("owl/._1.jpg", "owl/.DS_Store", "__MACOSX/owl/1.jpg", ".thumbnails/1.jpg")
    others = ("owl/notes.txt", "owl/1.NEF", "docs/images.txt", "loose.jpg", "$RECYCLE.BIN/S-1/$R1.jpg")
    dataset = read(tmp_path, "owl/1.JPG", "owl/2026/2.heic", "jay/1.png", *hidden, *others)
    assert listing(dataset.train) == [("jay/1.png", 0), ("owl/1.JPG", 1), ("owl/2026/2.heic", 1)]
    assert "1.NEF, images.txt, notes.txt" in caplog.text
    assert "loose.jpg" in caplog.text


def test_splits_share_one_label_map_however_accents_are_spelt(tmp_path):
    names = ("Train/m\u00e9sange/1.jpg", "Train/owl/1.jpg", "valid/me\u0301sange/2.jpg", "test/owl/3.jpg")
    dataset = open_configured(get_config("folder", {"data.dir": write_photos(tmp_path, names)}).data)
    assert dataset.class_names == ("m\u00e9sange", "owl")
    assert [[x.label for x in split] for split in (dataset.train, dataset.validation, dataset.test)] == [
        [0, 1],
        [0],
        [1],
    ]


def test_the_parent_folder_works_and_a_class_may_be_called_train(tmp_path):
    assert read(tmp_path, "photos/bus/1.jpg", "photos/train/1.jpg").class_names == ("bus", "train")


def test_other_names_for_splits_and_a_test_split_alone(tmp_path):
    dataset = read(
        tmp_path / "kaggle", "training_set/cat/1.jpg", "training_set/dog/1.jpg", "seg-test/dog/2.jpg"
    )
    assert (dataset.class_names, listing(dataset.test)) == (("cat", "dog"), [("seg-test/dog/2.jpg", 1)])
    assert len(read(tmp_path / "alone", "test/cat/1.jpg", "test/dog/1.jpg").test) == 2


def test_a_loop_of_links_is_read_once(tmp_path):
    write_photos(tmp_path, ["jay/1.jpg", "owl/1.jpg"])
    (tmp_path / "owl/again").symlink_to(tmp_path)
    assert len(open_dataset(str(tmp_path)).train) == 2


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/Owl/1.jpg", "test/owl/1.jpg"], r"lack: 'owl' \('Owl'\?\)"),
        (["Owl/1.jpg", "owl /1.jpg"], "the classes 'Owl', 'owl '"),
        (["train/owl/1.jpg", "train/jay/1.jpg", "test/0/1.jpg", "test/1/1.jpg"], "lack: '0', '1'"),
        (
            [f"{x} train/{y}/1.jpg" for x in ("freight", "passenger") for y in (2023, 2024)],
            "freight train, pass",
        ),
        (
            [f"{x}/owl/1.jpg" for x in ("train", "train_crop", "test_full", "test_crop")],
            "test_crop, test_full, train, train_crop",
        ),
        ([f"{x}/{y}/1.jpg" for x in ("colour", "grey") for y in ("jay", "owl")], "repeat the names jay, owl"),
        (["1.jpg", "2.jpg", "3.jpg", "rejects/4.jpg"], "Most photos lie beside the folders rejects"),
        (["jay/1.jpg", "owl/1.jpg", "owl/test/2.jpg"], "folders named test would be trained on"),
        (["train/owl/1.jpg", "test/owl/2.jpg", "extra/1.jpg"], "extra, test, train are.*--layout train="),
        (["train/owl/1.jpg", "extra/owl/1.jpg"], "extra, train are.*--layout classes"),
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


def test_each_doubt_is_settled_by_the_layout_that_its_error_names(tmp_path):
    write_photos(tmp_path, [f"site{n}/{name}/1.jpg" for n in (1, 2, 3) for name in ("jay", "owl")])
    assert pdisco_jax.dataset(tmp_path, layout="classes").class_names == ("site1", "site2", "site3")
    assert pdisco_jax.dataset(tmp_path, layout="unlabelled").class_names == ()
    data = pdisco_jax.dataset(tmp_path, layout="train=site*,test=site3")
    assert (data.class_names, len(data.train), len(data.test)) == (("jay", "owl"), 4, 2)
    with pytest.raises(UserError, match="must name a split and a folder of photos: site1, site2, site3"):
        pdisco_jax.dataset(tmp_path, layout="train=site4")


def mask_file(kind="PNG", size=(80, 60)):
    Image.fromarray(np.pad(np.full((size[1] - 32, size[0] - 48), 255, np.uint8), [[16], [24]])).save(
        file := io.BytesIO(), kind
    )
    return file.getvalue()


@pytest.mark.parametrize("name", ["annotations/{}.png", "images/{}_mask.png", "truth/gt{}.jpg"])
def test_masks_are_neither_photos_nor_a_class(tmp_path, name):
    write_photos(tmp_path, [f"images/{n}.jpg" for n in range(4)])
    for n in range(4):
        write(tmp_path / name.format(n), mask_file("PNG" if name.endswith("png") else "JPEG"))
    assert listing(pdisco_jax.dataset(tmp_path).train) == [(f"images/{n}.jpg", 0) for n in range(4)]


def test_a_folder_of_unmatched_masks_or_of_copies_is_refused(tmp_path):
    names = [f"{name}/{n}.jpg" for name in ("jay", "owl") for n in range(3)]
    for name in "abc":
        write(write_photos(tmp_path / "a", names) / f"outlines/{name}.png", mask_file(size=(90, 70)))
    with pytest.raises(UserError, match="in outlines look like masks"):
        pdisco_jax.dataset(tmp_path / "a")
    for n in (0, 4):
        write(write_photos(tmp_path / "b", names) / f"best/{n}.jpg", jpeg(n, (160, 120)))
    with pytest.raises(UserError, match="in best have copies in other folders"):
        pdisco_jax.dataset(tmp_path / "b")


SPELLINGS = [
    ("train", "val", "test"),
    ("Training", "Validation", "Testing"),
    ("TrainingData", "ValData", "TestData"),
    ("trainset", "devset", "eval_set"),
    ("train2017", "val2017", "test2017"),
    ("birds_train", "birds_valid", "birds_test"),
    ("1 - Train images", "2 - eval images", "3 - Holdout images"),
]
SHAPES = [
    "{split}/{name}",
    "{split}/{split}/{name}",
    "{split}/images/{name}",
    "{name}/{split}",
    "{split}/{name}/2024",
]


@settings(max_examples=120)
@given(
    spelling=st.sampled_from(SPELLINGS),
    splits=st.sampled_from([(0,), (0, 2), (0, 1), (0, 1, 2), None]),
    shape=st.sampled_from(SHAPES),
    classes=st.lists(
        st.sampled_from(["owl", "Blue jay", "m\u00e9sange", "0", "1", "test tube", "train"]),
        min_size=2,
        max_size=4,
        unique=True,
    ),
    wrapper=st.sampled_from(["", "archive/", "archive/data/", "test_run/"]),
    test_folder=st.sampled_from([None, None, "", "unknown"]),
    strays=st.sets(
        st.sampled_from(["preview.jpg", "notes.txt", "$RECYCLE.BIN/1.jpg", "__MACOSX/a/1.jpg", "masks"])
    ),
    has_copy=st.booleans(),
)
def test_a_generated_layout_is_read_right_or_refused(
    spelling, splits, shape, classes, wrapper, test_folder, strays, has_copy
):
    seeds, truth, is_unlabelled = (
        itertools.count(),
        {},
        test_folder is not None and shape.startswith("{split}"),
    )
    with tempfile.TemporaryDirectory() as root:
        for split, name, _ in itertools.product(splits or [0], classes, range(3)):
            shown = test_folder if split == 2 and is_unlabelled else name
            folder = shape.format(split=spelling[split], name=shown) if splits else name
            seed = next(seeds)
            write(Path(root, wrapper + "photos/" * ("masks" in strays), folder, f"{seed}.jpg"), jpeg(seed))
            if "masks" in strays:
                write(Path(root, wrapper, "masks", folder, f"{seed}.png"), mask_file())
            if has_copy and seed == 0:
                write(
                    Path(root, wrapper + "photos/" * ("masks" in strays), folder, "0.jpeg"),
                    jpeg(0, (160, 120)),
                )
            if shown == name:
                truth[f"{seed}"] = (split, name)
        for seed, stray in enumerate(sorted(strays - {"masks"}), start=1000):
            write(Path(root, wrapper, stray), jpeg(seed))
        try:
            data = pdisco_jax.dataset(root)
        except UserError as error:
            assert "--layout" in str(error)  # noqa: PT017
            assert {"train", "test tube"} & set(classes) or (is_unlabelled and "2024" in shape)
            return
        held = data.with_held_out(0.5)
    examples = enumerate([data.train, data.validation, data.test])
    assert {
        Path(x.name).stem: (n, data.class_names[x.label]) for n, split in examples for x in split
    } == truth
    assert not {Path(x.name).stem for x in held.train} & {Path(x.name).stem for x in held.validation}


@pytest.mark.parametrize(
    "names",
    [["train/{}", "test/{}"], ["train/train/{}", "test/test/{}"], ["train/images/{}", "valid/images/{}"]],
)
def test_splits_with_no_classes(tmp_path, names):
    data = read(tmp_path, *(name.format(f"{n}.jpg") for name in names for n in range(2)))
    assert (len(data.class_names) < 2, len(data.train), len(data.split(data.scored_split))) == (True, 2, 2)


def test_a_file_is_no_data_folder(tmp_path):
    write(tmp_path / "x.csv", "")
    with pytest.raises(UserError, match=r"x.csv is a file.*--labels"):
        pdisco_jax.dataset(tmp_path / "x.csv")
