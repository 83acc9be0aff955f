"""Trains one recipe at several K, and sets the runs side by side with scores that need no annotations."""

import logging
from collections.abc import Sequence

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from pdisco_jax.data.dataset import across_classes
from pdisco_jax.data.sources import open_configured
from pdisco_jax.methods.pdiscoformer import losses
from pdisco_jax.methods.pdiscoformer.warp import SHIFT, draw_warp, warp_back, warp_image
from pdisco_jax.metrics.state import Scores
from pdisco_jax.pipeline import programs
from pdisco_jax.pipeline.dataset_passes import results_of
from pdisco_jax.pipeline.results import PhotoResult
from pdisco_jax.pipeline.runner import Runner
from pdisco_jax.report import overlays
from pdisco_jax.report.curves import read_history
from pdisco_jax.report.pages import REPORT_FILE, render_page
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path, json_bytes
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.runtime.rng import random_key
from pdisco_jax.weights.formats import CONFIG_FILE, is_ours
from pdisco_jax.weights.migrations import earlier_split
from pdisco_jax.workflows.train import train

log = logging.getLogger(__name__)

_TABLE_FILE = "comparison.json"
_SCORED = 48


def train_and_compare(configs: Sequence[ConfigDict], workdir: epath.PathLike) -> list[Scores]:
    """Each run goes in `workdir`/kK. The comparison is `report.html` and `comparison.json` beside them."""
    if hosts.are_several():
        raise UserError("Several K are compared on one host. Give one model.num_parts.")
    workdir, first = as_path(workdir), configs[0]
    out, results = OutputFolder(workdir, "--workdir"), (_TABLE_FILE, REPORT_FILE)
    if is_ours(workdir / CONFIG_FILE):
        raise UserError(f"{workdir} holds one run or model, and not several. Choose another --workdir.")
    out.require_replaceable(results)
    dataset = open_configured(first.data, trained_on=earlier_split(workdir / f"k{first.model.num_parts}"))
    split = "validation" if dataset.validation else "train"  # K is a setting, so test images stay out of it
    shows_photos = split != "train" or first.model.thumbnails

    table, runs = [], []
    for config in configs:
        folder = workdir / f"k{config.model.num_parts}"
        model = train(config, folder, dataset)
        examples = across_classes(dataset.with_intensity(model.model.intensity).split(split), _SCORED)
        stride = -(-len(examples) // overlays.PICTURED)
        scored = list(results_of(model.runner, examples, "Comparing"))
        usage = np.mean([result.main.areas[:-1] > 0 for result in scored], axis=0)
        accuracies = [row[f"{split}/top1"] for row in read_history(folder) if f"{split}/top1" in row]
        scores = {
            "num_parts": config.model.num_parts,
            **({f"{split}_top1": accuracies[-1]} if accuracies else {}),
            "equivariance": 100 * _equivariance(model.runner, scored),
            "mean_usage": 100 * float(usage.mean()),
            "least_usage": 100 * float(usage.min()),
        }
        tiles = [overlays.tile_of(result) for result in scored[::stride]] if shows_photos else []
        table.append(scores)
        runs.append(
            {
                "scores": scores,
                "masks": [tile.mask for tile in tiles],
                "part_names": model.part_names,
                "report": f"{folder.name}/{REPORT_FILE}",
            }
        )

    out.write(_TABLE_FILE, json_bytes(table))
    page = render_page(
        "comparison.html",
        max(config.model.num_parts for config in configs),
        title=f"{workdir.name}: choosing K",
        runs=runs,
        tiles=[tile.image for tile in tiles],  # Every K has the same localiser, and so the same crops.
        images=len(examples),
        split=split,
    )
    out.write(REPORT_FILE, page)
    log.info("The comparison is in %s.", workdir / REPORT_FILE)
    return table


def _equivariance(runner: Runner, results: Sequence[PhotoResult]) -> float:
    """One minus the paper's loss. Every model meets the same warps."""
    pixels = np.stack([np.asarray(result.square()) for result in results])
    maps = np.stack([result.main.maps[0] for result in results])
    keys, size = jax.random.split(random_key(0, "evaluation"), len(pixels)), pixels.shape[1]
    warps = jax.vmap(lambda key: draw_warp(key, SHIFT * size))(keys)
    grey = np.float32(115)  # about where normalised pixels are 0, which is what the loss fills with
    warped = jax.jit(jax.vmap(warp_image))(pixels - grey, warps) + grey
    rows = [{"image": image} for image in np.asarray(warped).round().astype(np.uint8)]
    moved = np.stack([x.maps for x in runner.batcher.run(programs.segment, runner.weights, rows)])
    back = jax.jit(jax.vmap(lambda maps, warp: warp_back(maps, warp, size)))(moved, warps)
    return 1 - float(jax.jit(losses.equivariance)(maps, back))
