"""A whole evaluation: from a stored model and a data folder to scores and a report."""

import dataclasses
from typing import Any

from pdisco_jax import devices
from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.config import check_setting
from pdisco_jax.data import folders
from pdisco_jax.data.dataset import Dataset
from pdisco_jax.data.sources import open_dataset
from pdisco_jax.errors import UserError
from pdisco_jax.files import as_path
from pdisco_jax.report.curves import read_curves
from pdisco_jax.report.findings import Findings
from pdisco_jax.report.pages import write_report
from pdisco_jax.training import run_folder
from pdisco_jax.training.evaluation import Evaluator
from pdisco_jax.weights.loading import load_model


def evaluate(
    source: str,
    data: str,
    *,
    split: str | None = None,
    report: str | None = None,
    protocol: str = "default",
    seed: int = 0,
    enlargement: int | None = None,
    batch_size: int | None = None,
    num_devices: int = 0,
    precision: str = "auto",
    attention: str = "auto",
) -> dict[str, Any]:
    """Scores a run, a model folder, a PyTorch checkpoint or a Hugging Face id, and may write its `report`."""
    if report is not None and not report.lower().endswith((".html", ".htm")):
        raise UserError(f"A report is an HTML file. Name it {report}.html.")
    check_setting("seed", seed)
    check_setting("model.enlargement", enlargement or 1)
    mesh, dataset, model = devices.make_mesh(num_devices), open_dataset(data), load_model(source)
    dataset = _as_scored(dataset, model.trained_on)
    dataset.split(split := split or dataset.scored_split)
    dataset = dataset.with_classes(model.class_names or model.names_for(dataset.class_names))

    devices.keep_compiled_programs()
    spec = model.backbone
    network = model.network(choose_compute(precision, attention, tokens=spec.tokens, heads=spec.heads))
    if enlargement:
        network = network.with_enlargement(enlargement)
    evaluator = Evaluator(network, model.normalisation, mesh, batch_size, protocol=protocol, seed=seed)
    params = devices.place(network.cast_for_products(model.params), mesh)
    if report is None:
        return evaluator.evaluate(params, dataset, split)
    findings = Findings(dataset.split(split))
    scores = evaluator.evaluate(params, dataset, split, findings)
    run = run_folder.run_behind(as_path(source))
    title, curves = (run or as_path(source)).resolve().name, read_curves(run) if run else []
    write_report(as_path(report), title, scores, findings, dataset.class_names, curves)
    return scores


def _as_scored(dataset: Dataset, trained_on: frozenset[str]) -> Dataset:
    """Class folders with no splits are scored whole, less what the model was trained on."""
    divided = dataset.as_split_for(trained_on)
    if divided is dataset and dataset.layout == folders.LAYOUT and not (dataset.validation or dataset.test):
        return dataclasses.replace(dataset, train=(), test=dataset.train)
    return divided
