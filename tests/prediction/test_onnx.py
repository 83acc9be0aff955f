import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pdisco_jax
from tests.helpers import DATA, assert_close

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("jax2onnx")
EXAMPLE = re.search(
    r"```python\n(import [^`]*onnxruntime[^`]*)```",
    (Path(__file__).parents[2] / "docs/checkpoints.md").read_text(),
)[1]


def exported(model, folder):
    """In a process of its own, since the converter patches JAX."""
    subprocess.run([sys.executable, "-m", "pdisco_jax", "export", model, folder / "model.onnx"], check=True)
    return onnxruntime.InferenceSession(folder / "model.onnx")


@pytest.mark.parametrize("stored", ["format_1", "format_2"])
def test_onnx_runtime_gives_what_predict_does_at_any_batch_and_size(stored, tmp_path):
    session, model = (
        exported(DATA / stored / "model", tmp_path),
        pdisco_jax.load(DATA / stored / "model", "float32"),
    )
    photos = [Image.open(x).convert("RGB") for x in sorted((DATA / stored).glob("photos/**/*.png"))[:3]]
    for count, size in ((1, (90, 90)), (3, (120, 120) if stored == "format_1" else (130, 100))):
        pixels = np.stack([photo.resize(size) for photo in photos[:count]])
        masks, probabilities = session.run(["masks", "probabilities"], {"pixels": pixels})
        expected = model.predict(pixels, masks=True)
        assert_close(probabilities, expected.probabilities, 0.02)
        assert np.mean(masks == np.stack(expected.masks)) > 0.98
    assert json.loads(session.get_modelmeta().custom_metadata_map["part_names"]) == list(model.part_names)

    photos[0].save(tmp_path / "photo.jpg")
    code = f"import sys; sys.modules['jax'] = sys.modules['pdisco_jax'] = None\n{EXAMPLE}"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (model.predict(tmp_path / "photo.jpg").labels[0], "")
