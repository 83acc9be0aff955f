"""A whole evaluation: from a stored model and a data folder to scores and a report."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from etils import epath

from pdisco_jax import devices
from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.config import check_setting
from pdisco_jax.data import folders
from pdisco_jax.data.dataset import Dataset, Example, across_classes
from pdisco_jax.data.sources import open_dataset
from pdisco_jax.errors import UserError
from pdisco_jax.files import absolute, as_path
from pdisco_jax.metrics.names import TITLES
from pdisco_jax.report import overlays
from pdisco_jax.report.curves import read_curves
from pdisco_jax.report.explanations import Explainer
from pdisco_jax.report.findings import Findings
from pdisco_jax.report.pages import write_page, write_report
from pdisco_jax.training import run_folder
from pdisco_jax.training.evaluation import Evaluator
from pdisco_jax.training.forward import Forward
from pdisco_jax.weights.loading import load_model


@dataclasses.dataclass(frozen=True)
class Options:
    """What is left out is the model's own, or suits the data and the machine."""

    split: str | None = None
    protocol: str = "default"
    seed: int = 0
    enlargement: int | None = None
    framing: str | None = None
    batch_size: int | None = None
    num_devices: int = 0
    precision: str = "auto"
    attention: str = "auto"


class Scorer:
    """A run, a model folder, a PyTorch checkpoint or a Hugging Face id, ready to be scored on a data set."""

    def __init__(self, source: str, dataset: Dataset, options: Options) -> None:
        check_setting("seed", options.seed)
        check_setting("model.enlargement", options.enlargement or 1)
        mesh, model = devices.make_mesh(options.num_devices), load_model(source)
        dataset = _as_scored(dataset, model.trained_on)
        dataset.split(split := options.split or dataset.scored_split)
        dataset = dataset.with_classes(model.class_names or model.names_for(dataset.class_names))

        devices.keep_compiled_programs()
        network = model.network(choose_compute(model.backbone, options.precision, options.attention))
        network = network.with_enlargement(options.enlargement or model.head.enlargement)
        network = dataclasses.replace(network, framing=options.framing or model.framing)
        self.forward = Forward(network, mesh, options.batch_size, options.protocol, options.seed)
        self.params = devices.place(network.cast_for_products(model.params), mesh)
        self.model, self.dataset, self.split = model, dataset, split
        self.run = run_folder.run_behind(as_path(source))
        self.name = absolute(self.run or as_path(source)).name

    def scores(self, findings: Findings | None = None) -> dict[str, Any]:
        return Evaluator(self.forward, self.dataset).evaluate(self.params, self.split, findings)


def evaluate(source: str, data: str, **options: Any) -> dict[str, Any]:
    return Scorer(source, open_dataset(data), Options(**options)).scores()


def report(sources: Sequence[str], data: str, out: str, **options: Any) -> None:
    """One model's whole report, or several models on the same images."""
    if not out.lower().endswith((".html", ".htm")):
        raise UserError(f"A report is an HTML file. Name it {out}.html.")
    dataset = open_dataset(data)
    scorers = (Scorer(source, dataset, Options(**options)) for source in sources)
    if sources[1:]:
        _report_side_by_side(scorers, sources, as_path(out))
        return
    (scorer,) = scorers
    explainer, names = Explainer(scorer.model.head, scorer.model.exemplars), scorer.dataset.class_names
    findings = Findings(scorer.dataset.split(scorer.split), explainer, scorer.forward.network.framing)
    curves = read_curves(scorer.run) if scorer.run else []
    write_report(as_path(out), scorer.name, scorer.scores(findings), findings, names, curves)


def _report_side_by_side(scorers: Iterable[Scorer], names: Sequence[str], out: epath.Path) -> None:
    models, chosen = list[dict[str, Any]](), list[Example]()
    for scorer, name in zip(scorers, names, strict=True):
        chosen = chosen or across_classes(scorer.dataset.split(scorer.split), overlays.PICTURED)
        maps = (np.asarray(seen.predicted.maps) for seen in scorer.forward.each(scorer.params, chosen))
        models.append(
            {
                "name": name,
                "method": scorer.model.method,
                "num_parts": scorer.model.head.num_parts,
                "scores": scorer.scores(),
                "tiles": [overlays.tile_of(example, scorer.forward.network.framing) for example in chosen],
                "masks": [overlays.part_mask(x, (overlays.TILE,) * 2) for x in maps],
            }
        )
    keys = [key for key in TITLES if key != "map_entropy" and any(key in model["scores"] for model in models)]
    write_page(out, "models.html", 0, title=f"{len(models)} models side by side", models=models, keys=keys)


def _as_scored(dataset: Dataset, trained_on: frozenset[str]) -> Dataset:
    """Class folders with no splits are scored whole, less what the model was trained on."""
    divided = dataset.as_split_for(trained_on)
    if divided is dataset and dataset.layout == folders.LAYOUT and not (dataset.validation or dataset.test):
        return dataclasses.replace(dataset, train=(), test=dataset.train)
    return divided
