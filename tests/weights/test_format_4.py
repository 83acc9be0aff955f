"""A model of format 4, with a scale for deep images, must open in every later release."""

import shutil

import imagecodecs
import numpy as np
from PIL import Image

import pdisco_jax
from tests.helpers import DATA, assert_close
from tests.layouts import write


def test_it_gives_for_12_bits_what_its_weights_gave_for_8(tmp_path):
    folder = shutil.copytree(DATA / "format_3/model", tmp_path / "model")
    shutil.copy(DATA / "format_4/config.json", folder)
    for number, photo in enumerate(sorted(DATA.glob("format_2/photos/*/0.png"))):
        values = np.asarray(Image.open(photo).convert("RGB")) * np.uint16(16)
        write(tmp_path / f"{number}.png", imagecodecs.png_encode(values))
    model, expected = pdisco_jax.load(folder, "float32"), np.load(DATA / "format_3/predictions.npz")
    assert model.model.intensity == (0, 4096, False)
    assert_close(model.predict(sorted(tmp_path.glob("*.png"))).probabilities, expected["probabilities"], 1e-3)
