"""Small trained models to start from, with drawn photos and masks of their objects and parts."""

import functools

import numpy as np
import pytest
from etils import epath
from PIL import Image

import pdisco_jax
from pdisco_jax.weights.editing import edited
from pdisco_jax.weights.loading import load_model
from pdisco_jax.weights.model import save_model
from tests.helpers import DATA, TINY, TINY_RESNET

SMALL = {"train.num_devices": 1, "model.precision": "float32", "data.near_copies": False}


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    """`classes/` and `unlabelled/` hold the same 12 photos.

    `objects/` and `parts/` hold masks of the first 4. The parts are the top and bottom half of each object.
    """
    folder = tmp_path_factory.mktemp("scene")
    for name in ("classes/green", "classes/red", "unlabelled", "objects", "parts"):
        (folder / name).mkdir(parents=True)
    for number in range(12):
        kind = ("green", "red")[number % 2]
        source = f"{kind}/{number // 2 % 3}.png"
        turn = Image.Transpose.ROTATE_90 if number >= 6 else Image.Transpose.FLIP_LEFT_RIGHT
        photo, mask = (
            Image.open(DATA / f"format_2/{x}" / source).transpose(turn) for x in ("photos", "masks")
        )
        photo.save(folder / f"classes/{kind}/{number}.png")
        photo.save(folder / f"unlabelled/{number}.png")
        if number < 4:
            is_object = np.asarray(mask) > 0
            rows = np.arange(len(is_object))[:, None]
            is_bottom = rows > np.nonzero(is_object)[0].mean()
            Image.fromarray(is_object.astype(np.uint8)).save(folder / f"objects/{number}.png")
            Image.fromarray((is_object * (1 + is_bottom)).astype(np.uint8)).save(
                folder / f"parts/{number}.png"
            )
    return folder


@pytest.fixture(scope="session")
def train(scene, tmp_path_factory):
    """Trains a short run on the scene, or on another folder, and returns the run's folder."""

    def run(parent=None, photos="classes", masks=None, config="folder", settings=None, workdir=None):
        chosen = pdisco_jax.get_config(
            config, SMALL | {"data.teach": scene / masks if masks else ""} | (settings or {})
        )
        chosen.adopt({"train.epochs": 1, "train.batch_size": 8})
        workdir = workdir or tmp_path_factory.mktemp("run")
        pdisco_jax.train(chosen, workdir, scene / photos, init_from=parent)
        return workdir

    return run


@pytest.fixture(scope="session")
def parent_of(train, tmp_path_factory):
    """Gives a model of each kind, by name."""

    @functools.cache
    def parent(kind):
        found = DATA / "format_2/model"
        if kind == "found, no classifier":
            return train(found, "unlabelled")
        if kind == "taught, no classifier":
            return train(found, "unlabelled", "parts")
        if kind == "edited":
            folder = epath.Path(tmp_path_factory.mktemp("edited") / "model")
            save_model(edited(load_model(str(found)), drops=["2"]), folder)
            return folder
        return {
            "none": None,
            "found": found,
            "taught and edited": DATA / "format_3/model",
            "converted": TINY,
            "resnet": TINY_RESNET,
            "prototypes": DATA / "format_1/prototypes",
        }[kind]

    return parent
