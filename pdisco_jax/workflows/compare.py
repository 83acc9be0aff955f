"""Trains one recipe at several K, and sets the runs side by side with scores that need no annotations."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict
from PIL import Image

from pdisco_jax.data.dataset import across_classes
from pdisco_jax.data.sources import open_configured
from pdisco_jax.data.views import View
from pdisco_jax.inference.predictor import Predictor
from pdisco_jax.masks.pixels import photo_mask
from pdisco_jax.methods.pdiscoformer import losses
from pdisco_jax.methods.pdiscoformer.warp import SHIFT, draw_warp, warp_back, warp_image
from pdisco_jax.report import overlays
from pdisco_jax.report.curves import read_history
from pdisco_jax.report.pages import REPORT_FILE, render_page
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path, json_bytes
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.runtime.rng import random_key
from pdisco_jax.training.run_folder import earlier_split
from pdisco_jax.weights.model import CONFIG_FILE, is_ours
from pdisco_jax.workflows.train import train

log = logging.getLogger(__name__)

_TABLE_FILE = "comparison.json"
_SCORED = 48


def train_and_compare(configs: Sequence[ConfigDict], workdir: epath.PathLike) -> list[dict[str, Any]]:
    """Each run goes in `workdir`/kK. The comparison is `report.html` and `comparison.json` beside them."""
    if hosts.are_several():
        raise UserError("Several K are compared on one host. Give one model.num_parts.")
    workdir, first = as_path(workdir), configs[0]
    out, results = OutputFolder(workdir, "--workdir"), (_TABLE_FILE, REPORT_FILE)
    if is_ours(workdir / CONFIG_FILE):
        raise UserError(f"{workdir} holds one run or model, and not several. Choose another --workdir.")
    if (workdir / _TABLE_FILE).exists() and any(workdir.glob(f"k*/{CONFIG_FILE}")):
        out.adopt(results)
    out.require_replaceable(results)
    dataset = open_configured(first.data, trained_on=earlier_split(workdir / f"k{first.model.num_parts}"))
    split = "validation" if dataset.validation else "train"  # K is a setting, so test images stay out of it
    size = first.data.image_size
    examples = across_classes(dataset.split(split), _SCORED)
    photos: Any = [example.image for example in examples]
    images = framed = np.stack(list(map(View(size, first.data.framing).plain, examples)))
    pictured = range(0, len(images), -(-len(images) // overlays.PICTURED))

    if split == "train" and not first.model.thumbnails:
        pictured = range(0)
    runs: list[dict[str, Any]] = []
    accuracy = f"{split}/top1"
    for config in configs:
        folder = workdir / f"k{config.model.num_parts}"
        model = train(config, folder, dataset)
        images = model.preprocess(photos) if config.model.second_look else framed
        maps = model.maps_of(images)
        usage = np.eye(maps.shape[-1], dtype=bool)[maps.argmax(-1)].any(axis=(1, 2))[:, :-1].mean(axis=0)
        scores = {
            "num_parts": config.model.num_parts,
            **{f"{split}_top1": row[accuracy] for row in read_history(folder) if accuracy in row},  # the last
            "equivariance": 100 * _equivariance(model, images, maps),
            "mean_usage": 100 * float(usage.mean()),
            "least_usage": 100 * float(usage.min()),
        }
        masks = [photo_mask(maps[index], (overlays.TILE,) * 2) for index in pictured]
        runs.append(
            {
                "scores": scores,
                "masks": masks,
                "part_names": model.part_names,
                "report": f"{folder.name}/{REPORT_FILE}",
            }
        )

    table = [run["scores"] for run in runs]
    out.write(_TABLE_FILE, json_bytes(table))
    tiles = [overlays.as_tile(Image.fromarray(images[index])) for index in pictured]
    values = {"runs": runs, "tiles": tiles, "images": len(images), "split": split}
    out.write(
        REPORT_FILE,
        render_page(
            "comparison.html",
            max(len(x["part_names"]) for x in runs),
            title=f"{workdir.name}: choosing K",
            **values,
        ),
    )
    log.info("The comparison is in %s.", workdir / REPORT_FILE)
    return table


def _equivariance(model: Predictor, pixels: np.ndarray, maps: np.ndarray) -> float:
    """One minus the paper's loss. Every model meets the same warps."""
    keys, size = jax.random.split(random_key(0, "evaluation"), len(pixels)), model.image_size
    warps = jax.vmap(lambda key: draw_warp(key, SHIFT * size))(keys)
    grey = np.float32(115)  # about where normalised pixels are 0, which is what the loss fills with
    warped = jax.jit(jax.vmap(warp_image))(pixels - grey, warps) + grey
    moved = model.maps_of(np.asarray(warped).round().astype(np.uint8))
    back = jax.jit(jax.vmap(lambda maps, warp: warp_back(maps, warp, size)))(moved, warps)
    return 1 - float(jax.jit(losses.equivariance)(maps, back))
