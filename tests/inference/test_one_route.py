"""Both exports, `evaluate` and the report take `predict`'s route, on photos of any shape."""

import base64
import json
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import pdisco_jax
from pdisco_jax.inference.traced_route import predict_photos
from tests.helpers import DATA, TINY, assert_close
from tests.layouts import write_photos

SIZES = [(150, 150), (210, 140), (140, 210), (490, 140), (120, 700)]
EXAMPLE = re.search(
    r"```python\n(import [^`]*onnxruntime[^`]*)```",
    (Path(__file__).parents[2] / "docs/checkpoints.md").read_text(),
)[1]


@pytest.fixture(
    scope="module",
    params=[
        "format_1/model",
        pytest.param("format_1/prototypes", marks=pytest.mark.slow),
        "format_2/model",
        pytest.param("format_3/model", marks=pytest.mark.slow),
    ],
)
def stored(request):
    """Models that see the centre square, the whole photo, an object's crop, and a taught object's."""
    return DATA / request.param


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Two drawn objects in each of a square, a 3:2, a 2:3, a long and a tall photo, with no class folders."""
    folder = tmp_path_factory.mktemp("photos")
    for size in SIZES:
        for number, name in enumerate(["green/0.png", "red/1.png"]):
            drawing = Image.open(DATA / "format_2/photos" / name).convert("RGB").resize((min(size),) * 2)
            photo = Image.new("RGB", size, drawing.getpixel((0, 0)))
            photo.paste(drawing, tuple((side - min(size)) * (1 + 2 * number) // 4 for side in size))
            photo.save(folder / f"{size[0]}x{size[1]}_{number}.png")
    return folder


@pytest.fixture(scope="module")
def predicted(stored, photos):
    """For each size, its photos' paths and pixels, and what `predict` gives for them."""
    model = pdisco_jax.load(stored, "float32", num_devices=1)
    by_size = [sorted(photos.glob(f"{width}x{height}_*")) for width, height in SIZES]
    return [
        (paths, np.stack([Image.open(x) for x in paths]), model.predict(paths, masks=True))
        for paths in by_size
    ]


def assert_masks_agree(masks, expected, share=0.99):
    for mask, other in zip(map(np.asarray, masks), map(np.asarray, expected), strict=True):
        on_object = (mask > 0) | (other > 0)
        assert on_object.any()
        assert np.mean(mask[on_object] == other[on_object]) >= share


def assert_export_agrees(outputs, expected):
    assert_masks_agree(outputs["masks"], expected.masks)
    assert_close(outputs["boxes"], expected.boxes, 1e-2)
    assert_close(outputs["probabilities"], expected.probabilities, 0.01)
    assert np.mean(np.argmax(outputs["part_maps"], -1) == expected.part_maps.argmax(-1)) >= 0.99


def test_stablehlo_gives_predicts_masks_and_holds_no_path(stored, predicted, tmp_path, pdisco):
    pdisco("export", stored, file := tmp_path / "model.stablehlo")
    exported = jax.export.deserialize(bytearray(file.read_bytes()))
    assert not re.search(rb"\w\.py\b|site-packages", file.read_bytes())
    for _, pixels, expected in predicted:
        assert_export_agrees(exported.call(pixels), expected)


def test_an_export_enlarges_a_large_photos_mask_as_predict_does():
    model = pdisco_jax.load(DATA / "format_1/model", "float32", num_devices=1)
    pixels = np.asarray(Image.open(DATA / "format_2/photos/red/1.png").convert("RGB").resize((3000, 1000)))
    masks = jax.jit(predict_photos)(model.runner.weights, pixels[None])["masks"]
    assert_masks_agree(masks, model.predict(pixels, masks=True).masks, share=0.999)


def test_onnx_gives_predicts_masks_and_the_manuals_example_runs(stored, predicted, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("jax2onnx")
    # In a process of its own, since the converter patches JAX.
    subprocess.run(
        [sys.executable, "-m", "pdisco_jax", "export", stored, tmp_path / "model.onnx"], check=True
    )
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    names = [output.name for output in session.get_outputs()]
    for _, pixels, expected in predicted:
        assert_export_agrees(dict(zip(names, session.run(names, {"pixels": pixels}), strict=True)), expected)
    assert json.loads(session.get_modelmeta().custom_metadata_map["part_names"]) == list(expected.part_names)

    shutil.copy(predicted[-1][0][0], tmp_path / "photo.jpg")
    code = f"import sys; sys.modules['jax'] = sys.modules['pdisco_jax'] = None\n{EXAMPLE}"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (expected.labels[0], "")


def test_evaluate_and_the_report_have_predicts_masks(stored, predicted, photos, tmp_path, pdisco):
    masks = {
        path.name: mask
        for paths, _, result in predicted
        for path, mask in zip(paths, result.masks, strict=True)
    }
    (tmp_path / "masks").mkdir()
    for name, mask in masks.items():
        mask.save(tmp_path / "masks" / name)
    words = [stored, "--data", photos, "--precision=float32", "--num-devices=1", "--exact-copies"]
    scores = json.loads(pdisco("evaluate", *words, "--masks", tmp_path / "masks", "--json"))
    assert (scores["masks"], min(scores["photo_iou"], scores.get("part_iou", 100)) >= 99) == (
        len(masks),
        True,
    )

    pdisco("report", *words, "--out", page := tmp_path / "report.html")
    shown = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page.read_text(), re.S)[1])["photos"]
    assert len(shown) == len(masks)
    for photo in shown:
        expected = masks[photo["name"]]
        mask = Image.new("L", expected.size)
        corner = np.round(np.multiply(photo["maskRegion"][:2], expected.size)).astype(int).tolist()
        mask.paste(
            Image.frombytes("L", photo["maskSize"], zlib.decompress(base64.b64decode(photo["mask"]))), corner
        )
        assert_masks_agree([mask], [expected])


WITHOUT_THE_PACKAGE = """
import pathlib, sys
sys.modules["pdisco_jax"] = sys.modules["flax"] = None
import jax, numpy as np
model = jax.export.deserialize(bytearray(pathlib.Path("model.stablehlo").read_bytes()))
assert model.platforms == ("cpu", "cuda", "tpu")
pixels = np.load("pixels.npy")
assert model.call(pixels[:1])["probabilities"].shape == (1, 5)
np.savez("outputs.npz", **model.call(pixels))
"""


def test_the_exported_model_matches_predict_without_this_package(tmp_path, pdisco, refusal):
    pdisco("export", DATA / "format_1/model", tmp_path / "model.stablehlo")
    model, photos = (
        pdisco_jax.load(DATA / "format_1/model", "float32"),
        sorted(write_photos(tmp_path / "p", "abc").iterdir()),
    )
    np.save(tmp_path / "pixels.npy", model.preprocess(photos))
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE], cwd=tmp_path, check=True)
    exported, expected = np.load(tmp_path / "outputs.npz"), model.predict(photos)
    for name in ("probabilities", "part_maps", "part_logits"):
        assert_close(exported[name], getattr(expected, name), 1e-4)
    assert json.loads((tmp_path / "model.stablehlo.json").read_text())["class_names"] == list(
        model.class_names
    )
    assert "exists already" in refusal("export", TINY, tmp_path / "model.stablehlo")
