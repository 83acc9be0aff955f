"""A whole evaluation: from a model and data to scores and a report."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.config.settings import check_setting
from pdisco_jax.data.dataset import Dataset, Fingerprints, across_classes
from pdisco_jax.data.images.scans import require_readable
from pdisco_jax.data.in_memory import Data, as_dataset
from pdisco_jax.inference.evaluation import Evaluation, Evaluator, Observer
from pdisco_jax.inference.predictor import Predictor
from pdisco_jax.metrics.class_order import mending_order
from pdisco_jax.metrics.names import TITLES
from pdisco_jax.metrics.state import Metrics
from pdisco_jax.pipeline.dataset_passes import results_of
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.runner import Runner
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


def evaluate(model: Predictor | epath.PathLike, data: Data, **options: Any) -> Metrics:
    """Scores a model.

    Args:
      model: from `load` or `train`, or anything that `load` takes.
      data: from `dataset`, or a folder. Photos that the model was trained on, and their copies, are left out.
      **options: those of `pdisco evaluate`, such as `split`, `protocol` and `batch_size`.

    Returns:
      Every score that the data's annotations allow, as in `metrics.json`.
    """
    return _score(*open_evaluator(model, as_dataset(data), **options)).metrics


def report(sources: Sequence[str], data: Data, out: str, **options: Any) -> None:
    """Writes one model's whole report, or several models on the same images. `options` are `evaluate`'s."""
    if not out.lower().endswith((".html", ".htm")):
        raise UserError(f"A report is an HTML file. Name it {out}.html.")
    folder, name = OutputFolder(as_path(out).parent), as_path(out).name
    folder.require_replaceable([name])
    if len(sources) > 1:
        folder.write(name, _side_by_side(sources, as_dataset(data), options))
        return
    source = as_path(sources[0])
    evaluator, split = open_evaluator(sources[0], as_dataset(data), **options)
    findings = Findings(evaluator.dataset.split(split), evaluator.runner.model)
    metrics, errors, _ = _score(evaluator, split, findings.observe)
    if evaluator.runner.model.localizer:
        findings.suggest_from_shown()
    folder.write(
        name, render_report(source, run_folder.run_behind(source) or source, metrics, errors, findings)
    )


def open_evaluator(
    source: Predictor | epath.PathLike,
    dataset: Dataset,
    split: str | None = None,
    protocol: str = "default",
    seed: int = 0,
    enlargement: int | None = None,
    framing: str | None = None,
    batch_size: int | None = None,
    num_devices: int = 0,
    method: str | None = None,
    left_out: Fingerprints = frozenset(),
    **compute: Any,
) -> tuple[Evaluator, str]:
    """An evaluator for a model, and the name of the split to score.

    The options are those of `pdisco evaluate`, and one that is left out is the model's own or suits the
    machine. `left_out` are other models' training images, and `compute` is `precision` and `attention`.
    """
    check_setting("seed", seed)
    check_setting("model.enlargement", enlargement or 1)
    check_setting("data.framing", framing or "centre")
    mesh = devices.make_mesh(num_devices, local=True)
    is_ready = isinstance(source, Predictor) and not compute  # Another precision needs the stored weights.
    if isinstance(source, Predictor):
        model = source.model if is_ready else load_model(source.source, method)
    else:
        model = load_model(os.fspath(source), method)
    dataset = dataset.with_intensity(model.intensity or dataset.measure_scale())
    dataset = _unseen_by(model, dataset, protocol, left_out)
    split = split or dataset.scored_split
    examples = dataset.split(split)
    if model.network.classifies:
        dataset = dataset.with_classes(model.class_names or model.names_for(dataset.class_names))
    if enlargement and model.refiner:
        raise UserError("This model's outline sets its maps' resolution. Leave out the enlargement.")

    devices.keep_compiled_programs()
    network = model.network.with_enlargement(enlargement or model.network.head.enlargement)
    model = model.replace(network=dataclasses.replace(network, framing=framing or network.framing))
    if not is_ready:
        model = model.with_compute(choose_compute(network.spec, **compute))
    evaluator = Evaluator(Runner(model, mesh, batch_size), dataset, protocol, seed)
    require_readable([example.image for example in examples])
    dataset.log_summary([split])
    if network.classifies and not model.class_names and examples[0].label is not None:
        log.warning("The model has no class names, so their order is assumed to be the one above.")
    return evaluator, split


def _unseen_by(model: PartModel, dataset: Dataset, protocol: str, left_out: Fingerprints) -> Dataset:
    """The data, with none of the model's training photos in a split that is scored."""
    if protocol == "published":  # The published splits hold a few near copies.
        dataset = dataclasses.replace(dataset, near_copies=False)
    elif not model.trained_on and dataset.is_split and dataset.layout == "folder":
        # A converted model is taken to know the training split. A benchmark keeps all its photos.
        dataset = dataset.without_copies_of(dataset.training_fingerprints())
    return dataset.as_scored_for(model.trained_on | left_out)


def _score(evaluator: Evaluator, split: str, observer: Observer | None = None) -> Evaluation:
    """Evaluates, and refuses a converted model's top-1 if another order of its classes plainly mends it."""
    evaluation = evaluator.evaluate(split, observer)
    if evaluator.runner.model.trained_on or "top1" not in evaluation.metrics:
        return evaluation
    names, predicted = evaluator.dataset.class_names, np.array(evaluation.predicted)
    labels = np.array([example.label for example in evaluator.dataset.split(split)])
    order = mending_order(predicted, labels, len(names))
    if order is not None:
        first = ", ".join(names[index] for index in order[:4])
        raise UserError(
            f"Top-1 is {evaluation.metrics['top1']:.0f}%, and {np.mean(order[predicted] == labels):.0%} if "
            f"the model's classes are in another order, which starts {first}. List them in the order that it "
            "was trained with, for `pdisco convert MODEL DEST --class-names FILE`."
        )
    return evaluation


def _side_by_side(sources: Sequence[str], dataset: Dataset, options: dict[str, Any]) -> bytes:
    """A page of several models' scores and parts, on the photos that none of them was trained on."""
    seen = frozenset().union(*(load_model(source, options.get("method")).trained_on for source in sources))
    columns, scored, most_parts, pictured = [], set[str](), 0, None
    for source in sources:
        evaluator, split = open_evaluator(source, dataset, left_out=seen, **options)
        model, metrics = evaluator.runner.model, _score(evaluator, split).metrics
        pictured = pictured or across_classes(evaluator.dataset.split(split), overlays.PICTURED)
        unlabelled = [dataclasses.replace(example, label=None) for example in pictured]
        tiles = [overlays.tile_of(result) for result in results_of(evaluator.runner, unlabelled, "Drawing")]
        columns.append(
            {
                "name": source,
                "method": model.method,
                "scores": metrics,
                "part_names": model.part_names,
                "tiles": [tile.image for tile in tiles],
                "masks": [tile.mask for tile in tiles],
            }
        )
        scored.update(metrics)
        most_parts = max(most_parts, model.num_parts)
    keys = [key for key in TITLES if key in scored and key != "map_entropy"]
    return render_page(
        "models.html", most_parts, title=f"{len(columns)} models side by side", models=columns, keys=keys
    )
