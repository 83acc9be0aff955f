"""A run's last part: the scores, the pictures and the report of the model that it holds."""

import dataclasses
import logging
from collections.abc import Sequence

import jax
import numpy as np
from PIL import Image

from pdisco_jax.backbones.base import Params
from pdisco_jax.config import Config
from pdisco_jax.data.annotations.taught_masks import default_name
from pdisco_jax.data.dataset import Dataset, Example, across_classes
from pdisco_jax.discovery.suggestions import worth_correcting
from pdisco_jax.inference.evaluation import Evaluator
from pdisco_jax.inference.exemplars import find_exemplars
from pdisco_jax.inference.forward import Forward
from pdisco_jax.inference.predictor import Predictor
from pdisco_jax.metrics.trust import Trust, fit_temperature
from pdisco_jax.report import overlays
from pdisco_jax.report.monitor import remove_training_pictures
from pdisco_jax.report.pages import REPORT_FILE, render_report
from pdisco_jax.runtime.escaping import csv_bytes
from pdisco_jax.runtime.files import json_bytes
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.training.run_folder import PICTURE_FILE, SUGGESTIONS_FILE
from pdisco_jax.weights.card import model_card
from pdisco_jax.weights.exemplars import EXEMPLARS_FILE, encode_exemplars
from pdisco_jax.weights.model import CARD_FILE, METRICS_FILE, MODEL_FOLDER
from pdisco_jax.workflows.evaluate import Scorer, findings_for

log = logging.getLogger(__name__)

_APPRAISED = 512  # training photos, and four times as many for validation


def appraise(evaluator: Evaluator, params: Params) -> tuple[Trust, list[Example]]:
    """The limits and the temperature that the run's photos give, and the photos most worth correcting."""
    dataset, forward, temperature = evaluator.dataset, evaluator.forward, 1.0
    taught = {id(example.image) for example in dataset.lessons}
    first = [example for example in dataset.train if id(example.image) in taught][:_APPRAISED]
    train = first + across_classes([x for x in dataset.train if id(x.image) not in taught], _APPRAISED)
    held = across_classes(dataset.validation, 4 * _APPRAISED) if forward.network.classifies else []
    outputs = forward.summaries(params, [*train, *held])
    if held:
        temperature = fit_temperature(
            np.asarray(outputs.logits[len(train) :]), np.array([x.label for x in held])
        )
    summary = jax.tree.map(lambda x: x[: len(train)], outputs.summary)
    suggested = worth_correcting(summary.object, len(first)) if forward.network.second_look else []
    return Trust.fitted(summary.object, summary.doubt, temperature), [train[n] for n in suggested]


def conclude(
    config: Config,
    evaluator: Evaluator,
    params: Params,
    model: Predictor,
    suggested: Sequence[Example],
    out: OutputFolder,
) -> None:
    dataset, forward = evaluator.dataset, evaluator.forward
    _keep_thumbnails(config.model.thumbnails, evaluator, params, model, out)
    examples = dataset.split(dataset.scored_split)
    findings = findings_for(model, examples)
    scores = evaluator.evaluate(params, dataset.scored_split, findings, model)
    out.write(METRICS_FILE, json_bytes(scores))
    card = f"{MODEL_FOLDER}/{CARD_FILE}"
    if out.is_ours(card) or not (out.path / card).exists():  # Users add to it.
        out.write(card, model_card(model.stored, scores).encode())
    out.write(PICTURE_FILE, overlays.encoded(picture_of(forward, params, examples, model.part_names), "PNG"))
    if suggested:
        out.write(SUGGESTIONS_FILE, csv_bytes([["path"], *([example.image.origin] for example in suggested)]))
    if suggested and config.model.thumbnails:
        outputs = forward.each(params, suggested)
        findings.suggested = [findings.of(x, y.predicted) for x, y in zip(suggested, outputs, strict=True)]
    out.write(REPORT_FILE, render_report(out.path, out.path, scores, evaluator.errors, findings))
    for warning in findings.warnings():
        log.warning("%s", warning)
    log.info("The model is in %s. Open %s to see its parts.", out.path / MODEL_FOLDER, out.path / REPORT_FILE)


def conclude_again(config: Config, run: str, dataset: Dataset, out: OutputFolder) -> Predictor:
    """Scores a finished run's model as it lies on disk, whatever has become of the checkpoints."""
    log.info("This run has finished, so its model is scored again.")
    compute = {"precision": config.model.precision, "attention": config.model.attention}
    scorer = Scorer(run, dataset, num_devices=config.train.num_devices, **compute)
    scorer.locate("train")
    evaluator = Evaluator(scorer.forward, scorer.dataset)
    only_training = Evaluator(scorer.forward, dataclasses.replace(scorer.dataset, validation=()))
    suggested = appraise(only_training, scorer.params)[1] if scorer.model.stored.second_look else []
    conclude(config, evaluator, scorer.params, scorer.model, suggested, out)
    return scorer.model


def picture_of(
    forward: Forward, params: Params, examples: Sequence[Example], names: Sequence[str]
) -> Image.Image:
    """The parts of a few examples from across the classes."""
    chosen = across_classes(examples, overlays.PICTURED)
    maps = np.stack([outputs.predicted.maps for outputs in forward.each(params, chosen)])
    names = [
        name or default_name(n) for n, name in enumerate(names or [""] * forward.network.num_parts, start=1)
    ]
    return overlays.contact_sheet([overlays.tile_of(x, forward.network.framing) for x in chosen], maps, names)


def _keep_thumbnails(
    wanted: bool, evaluator: Evaluator, params: Params, model: Predictor, out: OutputFolder
) -> None:
    """Keeps the prototypes' training photos in the run, and so out of a model that is shared."""
    head, exemplars = model.stored.head, model.stored.exemplars if wanted else {}
    if wanted and head.parts_per_class:
        exemplars = exemplars or find_exemplars(evaluator.forward, params, evaluator.dataset.train)
        out.write(EXEMPLARS_FILE, encode_exemplars(exemplars))
    elif not wanted:
        out.remove(EXEMPLARS_FILE)
        remove_training_pictures(out.path)
    (out.path / MODEL_FOLDER / EXEMPLARS_FILE).unlink(missing_ok=True)  # where they lay before format 3
    model.explainer = dataclasses.replace(model.explainer, exemplars=exemplars)
