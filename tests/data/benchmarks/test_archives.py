"""Benchmarks as archives really unpack: too deep, in pieces, or without their lists."""

import shutil

import pytest

import pdisco_jax
from tests import layouts
from tests.helpers import DATA


def write_flowers(root):
    return shutil.copytree(DATA / "masks/flowers-102", root, dirs_exist_ok=True)


def contents(data):
    return [
        [(x.name, x.label, x.image.digest, x.box and tuple(x.box)) for x in y]
        for y in (data.train, data.test)
    ]


def move(root, moves):
    for source, destination in moves.items():
        aside = (root / source).rename(root / "aside")
        (root / destination).parent.mkdir(parents=True, exist_ok=True)
        aside.rename(root / destination)


@pytest.mark.parametrize(
    ("write", "moves"),
    [
        (layouts.write_cub, {"images": "images/images"}),
        (write_flowers, {"jpg": "102flowers/jpg"}),
        (
            layouts.write_cars,
            {
                "cars_train": "cars_train/cars_train",
                "cars_test": "cars_test/cars_test",
                "devkit": "car_devkit/devkit",
            },
        ),
        (
            layouts.write_dogs,
            {
                "Images": "images/Images",
                "Annotation": "annotations/Annotation",
                "train_list.mat": "lists/train_list.mat",
            },
        ),
    ],
)
def test_a_benchmark_is_found_under_wrappers(tmp_path, write, moves):
    expected = contents(pdisco_jax.dataset(root := write(tmp_path / "archive/inner")))
    assert contents(pdisco_jax.dataset(tmp_path)) == expected
    move(root, moves)
    assert (
        contents(pdisco_jax.dataset(root)) == contents(pdisco_jax.dataset(tmp_path / "archive")) == expected
    )


@pytest.mark.parametrize(
    ("write", "has_classes"),
    [(layouts.write_dogs, True), (write_flowers, False), (layouts.write_cars, False)],
)
def test_images_without_their_lists_are_plain_folders(tmp_path, write, has_classes):
    whole = pdisco_jax.dataset(root := write(tmp_path))
    for listing in root.rglob("*.mat"):
        listing.unlink()
    data = pdisco_jax.dataset(root)
    assert data.class_names == (tuple(sorted(whole.class_names)) if has_classes else ())
    assert len([*data.train, *data.test]) == len([*whole.train, *whole.validation, *whole.test])
