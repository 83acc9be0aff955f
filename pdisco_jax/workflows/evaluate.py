"""A whole evaluation: from a model and data to scores and a report."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from etils import epath

from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.config.settings import check_setting
from pdisco_jax.data.dataset import Dataset, Example, across_classes
from pdisco_jax.data.in_memory import as_dataset
from pdisco_jax.inference.evaluation import Evaluator
from pdisco_jax.inference.forward import Forward
from pdisco_jax.inference.predictor import Predictor
from pdisco_jax.masks.pixels import photo_mask
from pdisco_jax.metrics.names import TITLES
from pdisco_jax.report import overlays
from pdisco_jax.report.findings import Findings
from pdisco_jax.report.pages import write_page, write_report
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path
from pdisco_jax.runtime.progress import progress_bar
from pdisco_jax.training import run_folder
from pdisco_jax.weights.loading import load_model


def evaluate(model: Predictor | epath.PathLike, data: Any, **options: Any) -> dict[str, Any]:
    """Every score that the data's annotations allow, as in `metrics.json`.

    Args:
      model: from `load` or `train`, or anything that `load` takes.
      data: from `dataset`, or a folder. Photos that the model was trained on are left out of data that has
        no test split.
      **options: those of `pdisco evaluate`, such as `split`, `protocol` and `batch_size`.
    """
    return Scorer(model, as_dataset(data), **options).scores()


class Scorer:
    """A model, ready to be scored on one split. What is left out is the model's own, or suits the machine."""

    def __init__(
        self,
        model: Predictor | epath.PathLike,
        dataset: Dataset,
        split: str | None = None,
        protocol: str = "default",
        seed: int = 0,
        enlargement: int | None = None,
        framing: str | None = None,
        batch_size: int | None = None,
        num_devices: int = 0,
        method: str | None = None,
        **compute: Any,
    ) -> None:
        given = {"seed": seed, "model.enlargement": enlargement or 1, "data.framing": framing or "centre"}
        for key, value in given.items():
            check_setting(key, value)
        mesh = devices.make_mesh(num_devices)
        loaded = model if isinstance(model, Predictor) and not compute else None  # else its file is read
        source = model.source if isinstance(model, Predictor) else os.fspath(model)
        stored = loaded.stored if loaded else load_model(source, method)
        dataset = dataset.as_scored_for(stored.trained_on)
        dataset.split(split := split or dataset.scored_split)  # refuses an empty one
        if stored.classifies:
            dataset = dataset.with_classes(stored.class_names or stored.names_for(dataset.class_names))

        if enlargement and stored.second_look:
            raise UserError("This model's outline sets its maps' resolution. Leave out the enlargement.")
        head = stored.head.clone(enlargement=enlargement or stored.head.enlargement)
        chosen = (
            loaded.network.backbone.compute
            if loaded
            else choose_compute(stored.backbone, **compute, fast=stored.second_look)
        )
        stored = dataclasses.replace(stored, head=head, framing=framing or stored.framing)
        self.model, self.dataset, self.split = Predictor(stored, chosen, num_devices, source), dataset, split
        self.forward = Forward(self.model.network, mesh, batch_size, protocol, seed)
        if stored.second_look:  # The keypoint error is fitted on the training images.
            for name in {split, *["train"] * (dataset.split(split)[0].keypoints is not None)}:
                self.dataset = _located(self.dataset, name, self.model)
        self.examples = self.dataset.split(split)
        self.params = devices.place(self.model.params, mesh)

    def scores(self, findings: Findings | None = None) -> dict[str, Any]:
        evaluator = Evaluator(self.forward, self.dataset)
        return evaluator.whole_photos(self.params, self.model, self.split) | evaluator.evaluate(
            self.params, self.split, findings
        )


def _located(dataset: Dataset, split: str, model: Predictor) -> Dataset:
    examples = getattr(dataset, split)
    regions = model.regions(
        progress_bar((x.image for x in examples), "Locating", len(examples), "photo", leave=False)
    )
    located: Any = {split: [dataclasses.replace(x, region=y) for x, y in zip(examples, regions, strict=True)]}
    return dataclasses.replace(dataset, **located)


def report(sources: Sequence[str], data: Any, out: str, **options: Any) -> None:
    """Writes one model's whole report, or several models on the same images."""
    if not out.lower().endswith((".html", ".htm")):
        raise UserError(f"A report is an HTML file. Name it {out}.html.")
    dataset = as_dataset(data)
    scorers = (Scorer(source, dataset, **options) for source in sources)
    if sources[1:]:
        _report_side_by_side(scorers, as_path(out))
        return
    (scorer,), run = scorers, run_folder.run_behind(as_path(sources[0])) or as_path(sources[0])
    findings = Findings(scorer.examples, scorer.model.explainer, scorer.model.stored.framing)
    write_report(as_path(out), run, scorer.scores(findings), findings, scorer.dataset.class_names)


def _report_side_by_side(scorers: Iterable[Scorer], out: epath.Path) -> None:
    models, chosen = list[dict[str, Any]](), list[Example]()
    for scorer in scorers:
        chosen = chosen or across_classes(scorer.examples, overlays.PICTURED)
        regions = scorer.model.regions(x.image for x in chosen) if scorer.model.stored.second_look else ()
        chosen = [dataclasses.replace(x, region=y) for x, y in itertools.zip_longest(chosen, regions)]
        maps = (np.asarray(outputs.predicted.maps) for outputs in scorer.forward.each(scorer.params, chosen))
        model = {"name": scorer.model.source, "method": scorer.model.stored.method, "scores": scorer.scores()}
        tiles = [overlays.tile_of(example, scorer.model.stored.framing) for example in chosen]
        masks = [photo_mask(x, (overlays.TILE,) * 2) for x in maps]
        models.append(model | {"num_parts": scorer.model.num_parts, "tiles": tiles, "masks": masks})
    keys = [key for key in TITLES if key != "map_entropy" and any(key in model["scores"] for model in models)]
    write_page(out, "models.html", 0, title=f"{len(models)} models side by side", models=models, keys=keys)
