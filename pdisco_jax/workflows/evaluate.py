"""A whole evaluation: from a model and data to scores and a report."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from etils import epath

from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.config.settings import check_setting
from pdisco_jax.data.dataset import Dataset, Example, Marks, across_classes
from pdisco_jax.data.images.scans import require_readable
from pdisco_jax.data.in_memory import as_dataset
from pdisco_jax.inference.evaluation import Evaluator
from pdisco_jax.inference.forward import Forward
from pdisco_jax.inference.predictor import Predictor
from pdisco_jax.masks.pixels import photo_mask
from pdisco_jax.methods.head import Outputs
from pdisco_jax.metrics.class_order import mending_order
from pdisco_jax.metrics.names import TITLES
from pdisco_jax.report import overlays
from pdisco_jax.report.findings import Findings
from pdisco_jax.report.pages import render_page, render_report
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import as_path
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.training import run_folder
from pdisco_jax.weights.loading import load_model

log = logging.getLogger(__name__)


def evaluate(model: Predictor | epath.PathLike, data: Any, **options: Any) -> dict[str, Any]:
    """Every score that the data's annotations allow, as in `metrics.json`.

    Args:
      model: from `load` or `train`, or anything that `load` takes.
      data: from `dataset`, or a folder. Photos that the model was trained on, and their copies, are left out.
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
        left_out: Marks = frozenset(),  # other models' training images
        **compute: Any,
    ) -> None:
        given = {"seed": seed, "model.enlargement": enlargement or 1, "data.framing": framing or "centre"}
        for key, value in given.items():
            check_setting(key, value)
        mesh = devices.make_mesh(num_devices)
        loaded = model if isinstance(model, Predictor) and not compute else None  # else its file is read
        source = model.source if isinstance(model, Predictor) else os.fspath(model)
        stored = loaded.stored if loaded else load_model(source, method)
        seen = stored.trained_on | left_out
        if protocol == "published":  # The published splits hold a few near copies.
            dataset = dataclasses.replace(dataset, near_copies=False)
        elif not stored.trained_on and dataset.is_split and dataset.layout == "folder":
            # A converted model is taken to know the training split. A benchmark keeps all its photos.
            dataset = dataset.without_copies_of(dataset.training_marks())
        dataset = dataset.as_scored_for(seen)
        dataset.split(split := split or dataset.scored_split)  # refuses an empty one
        if stored.classifies:
            dataset = dataset.with_classes(stored.class_names or stored.names_for(dataset.class_names))

        if enlargement and stored.second_look:
            raise UserError("This model's outline sets its maps' resolution. Leave out the enlargement.")
        head = stored.head.clone(enlargement=enlargement or stored.head.enlargement)
        chosen = loaded.network.backbone.compute if loaded else choose_compute(stored.backbone, **compute)
        stored = dataclasses.replace(stored, head=head, framing=framing or stored.framing)
        self.model, self.dataset, self.split = Predictor(stored, chosen, num_devices, source), dataset, split
        self.forward = Forward(self.model.network, mesh, batch_size, protocol, seed)
        self.params, self._located = devices.place(self.model.params, mesh), set[str]()
        require_readable([example.image for example in dataset.split(split)])
        dataset.log_summary([split])
        if stored.classifies and not stored.class_names and dataset.split(split)[0].label is not None:
            log.warning("The model has no class names, so their order is assumed to be the one above.")
        self.locate(split)
        if dataset.split(split)[0].keypoints is not None:
            self.locate("train")  # on which the keypoint error is fitted
        self.examples = self.dataset.split(split)

    def locate(self, split: str) -> None:
        """Gives a split's examples their objects' regions, if the model takes a second look."""
        if self.model.stored.second_look and split not in self._located:
            self._located.add(split)
            located: Any = {split: self.forward.located(self.params, getattr(self.dataset, split))}
            self.dataset = dataclasses.replace(self.dataset, **located)

    def scores(self, findings: Findings | None = None) -> dict[str, Any]:
        evaluator, predicted = Evaluator(self.forward, self.dataset), list[int]()
        self.errors = evaluator.errors

        def watch(outputs: Outputs) -> None:
            predicted.extend(() if outputs.logits is None else outputs.logits.argmax(axis=-1))
            if findings:
                findings(outputs)

        is_converted = not self.model.stored.trained_on
        scores = evaluator.evaluate(self.params, self.split, watch if is_converted else findings, self.model)
        if is_converted and "top1" in scores:
            self._refuse_another_order(predicted[: len(self.examples)], scores["top1"])
        return scores

    def _refuse_another_order(self, predicted: list[int], top1: float) -> None:
        names, labels = self.dataset.class_names, np.array([example.label for example in self.examples])
        if (order := mending_order(np.array(predicted), labels, len(names))) is not None:
            raise UserError(
                f"Top-1 is {top1:.0f}%, and {np.mean(order[predicted] == labels):.0%} if the model's "
                f"classes are in another order, which starts {', '.join(names[n] for n in order[:4])}. List "
                "them in the order that it was trained with, for `pdisco convert MODEL DEST --class-names "
                "FILE`."
            )


def report(sources: Sequence[str], data: Any, out: str, **options: Any) -> None:
    """Writes one model's whole report, or several models on the same images."""
    if not out.lower().endswith((".html", ".htm")):
        raise UserError(f"A report is an HTML file. Name it {out}.html.")
    folder, name = OutputFolder(as_path(out).parent), as_path(out).name
    folder.require_replaceable([name])
    dataset = as_dataset(data)
    if sources[1:]:
        seen = frozenset().union(*(load_model(x, options.get("method")).trained_on for x in sources))
        folder.write(name, _side_by_side(Scorer(x, dataset, left_out=seen, **options) for x in sources))
        return
    scorer, run = Scorer(sources[0], dataset, **options), run_folder.run_behind(as_path(sources[0]))
    scores, source = (
        scorer.scores(findings := findings_for(scorer.model, scorer.examples)),
        as_path(sources[0]),
    )
    if scorer.model.stored.second_look:
        findings.suggest()
    folder.write(name, render_report(source, run or source, scores, scorer.errors, findings))


def findings_for(model: Predictor, examples: Sequence[Example]) -> Findings:
    return Findings(examples, model.explainer, model.stored.trust, model.network.view)


def _side_by_side(scorers: Iterable[Scorer]) -> bytes:
    models, chosen = list[dict[str, Any]](), list[Example]()
    for scorer in scorers:
        chosen = chosen or across_classes(scorer.examples, overlays.PICTURED)
        chosen = scorer.forward.located(scorer.params, [dataclasses.replace(x, region=None) for x in chosen])
        maps = (np.asarray(outputs.predicted.maps) for outputs in scorer.forward.each(scorer.params, chosen))
        model = {"name": scorer.model.source, "method": scorer.model.stored.method, "scores": scorer.scores()}
        tiles = [overlays.tile_of(example, scorer.model.stored.framing) for example in chosen]
        masks = [photo_mask(x, (overlays.TILE,) * 2) for x in maps]
        models.append(model | {"part_names": scorer.model.part_names, "tiles": tiles, "masks": masks})
    keys = [key for key in TITLES if key != "map_entropy" and any(key in model["scores"] for model in models)]
    return render_page(
        "models.html",
        max(len(x["part_names"]) for x in models),
        title=f"{len(models)} models side by side",
        models=models,
        keys=keys,
    )
