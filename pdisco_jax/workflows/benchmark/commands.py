"""Times whole commands, each in a new process, from JPEG files to their outputs."""

import io
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from PIL import Image, ImageDraw

from pdisco_jax.backbones.vit import ViTSpec
from pdisco_jax.data.images.files import THREADS
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import write_json
from pdisco_jax.runtime.threads import in_threads
from pdisco_jax.weights.backbone import Backbone, rows_of, timm_config
from pdisco_jax.weights.formats import CONFIG_FILE
from pdisco_jax.weights.tensors import WEIGHTS_FILE, write_tensors

log = logging.getLogger(__name__)

_PHOTO_SIZE = (500, 375)  # CUB's commonest
_PHOTOS_IN_A_CLASS = 60


def drawn_jpeg(seed: int) -> bytes:
    """An oval on a textured ground, with the size and about the bytes of CUB's photos."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(256, size=(75, 100, 3), dtype=np.uint8))
    oval = np.add((25, 18, 75, 57), rng.integers(-10, 11, 4)).tolist()
    ImageDraw.Draw(coarse).ellipse(oval, (int(rng.integers(200, 256)), int(rng.integers(60)), 0))
    coarse.resize(_PHOTO_SIZE).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def time_commands(folder: Path, spec: ViTSpec, photos: int, flags: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Half of the photos train, and half are scored and predicted. `flags` are for the devices.

    Cold, the caches of features and of compiled programs are empty. Nothing here may start JAX's devices,
    whose memory the commands need.
    """
    data, backbone, half = folder / "photos", folder / "backbone", photos // 2
    _write_photos(data, half)
    _write_backbone(backbone, spec)
    settings = [f"--config.model.backbone={backbone}", f"--config.data.image_size={spec.image_size}"]
    settings += [flag.replace("--", "--config.model.") for flag in flags]
    model, test = folder / "cold/train", data / "test"
    jobs: dict[str, tuple[int, list[Any]]] = {
        "train": (2 * half, ["train", "--config=cub:fast", "--data", data, *settings, "--workdir"]),
        "evaluate": (half, ["evaluate", model, "--data", data, *flags]),
        "predict --table-only": (half, ["predict", model, test, "--table-only", *flags, "--out"]),
        "predict": (half, ["predict", model, test, *flags, "--out"]),
        "predict one": (1, ["predict", model, test / "0/0.jpg", *flags, "--out"]),
    }
    for name, (count, words) in jobs.items():
        row: dict[str, Any] = {"command": name, "photos": count}
        for state in ("cold", "warm"):
            output = [folder / state / name] * (name != "evaluate")
            row[f"{state}_seconds"] = _seconds([*words, *output], folder / "caches" / name)
        log.info("%s: %.1f s cold, %.1f s warm.", name, row["cold_seconds"], row["warm_seconds"])
        yield row | {"images_per_second": count / row["warm_seconds"]}


def _seconds(words: Sequence[Any], cache: Path) -> float:
    environment = {name: x for name, x in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    command, start = [sys.executable, "-m", "pdisco_jax", *map(str, words)], time.perf_counter()
    done = subprocess.run(
        command, env=environment | {"PDISCO_CACHE": str(cache)}, capture_output=True, text=True
    )
    if done.returncode:
        raise UserError(f"`pdisco {words[0]}` failed: {done.stderr.strip().rpartition(chr(10))[2]}")
    return time.perf_counter() - start


def _write_photos(folder: Path, in_a_split: int) -> None:
    classes = max(2 * in_a_split // _PHOTOS_IN_A_CLASS, 2)
    for seed, content in enumerate(in_threads(drawn_jpeg, range(2 * in_a_split), THREADS)):
        split, index = divmod(seed, in_a_split)
        path = folder / ("test", "train")[split] / str(index % classes) / f"{seed}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _write_backbone(folder: Path, spec: ViTSpec) -> None:
    rng = np.random.default_rng(0)
    params = {
        x.name: x.name.endswith("scale") + 0.02 * rng.standard_normal(x.shape, np.float32)
        for x in rows_of(spec)
    }
    write_tensors(epath.Path(folder / WEIGHTS_FILE), Backbone(spec, params).to_torch())
    write_json(epath.Path(folder / CONFIG_FILE), timm_config(spec))
