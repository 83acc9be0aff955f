"""`predict` in ONNX Runtime: labels and masks from an exported model. `compare_with_torch.py` runs it."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image


def run(model: Path, photos: Path, out: Path) -> dict[str, float]:
    providers = {"CUDAExecutionProvider", "CPUExecutionProvider"}
    session = onnxruntime.InferenceSession(
        model, providers=[x for x in onnxruntime.get_available_providers() if x in providers]
    )
    out.mkdir(exist_ok=True)

    def is_right(path: Path) -> bool:
        pixels = np.asarray(Image.open(path).convert("RGB"))[None]
        masks, probabilities = session.run(["masks", "probabilities"], {"pixels": pixels})
        Image.fromarray(masks[0]).save(out / f"{path.name}.png", compress_level=2)
        return names[probabilities.argmax()] == path.parent.name

    names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
    with ThreadPoolExecutor(2) as pool:  # One reads or writes while the other runs the model.
        return {"top1": 100 * float(np.mean(list(pool.map(is_right, sorted(photos.glob("*/*.jpg"))))))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="from `pdisco export`")
    parser.add_argument("photos", type=Path, help="with a folder of JPEGs for each class")
    parser.add_argument("out", type=Path)
    print(json.dumps(run(**vars(parser.parse_args()))))
