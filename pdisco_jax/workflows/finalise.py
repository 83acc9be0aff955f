"""A run's last part: the model is calibrated and saved, and then scored and pictured."""

import logging
from collections.abc import Sequence

import numpy as np
from etils import epath

from pdisco_jax.config import Config
from pdisco_jax.data.dataset import Dataset, Example, across_classes
from pdisco_jax.data.views import View
from pdisco_jax.discovery import settings
from pdisco_jax.discovery.suggestions import select_for_labelling
from pdisco_jax.inference.evaluation import Evaluator
from pdisco_jax.methods.per_class import Match, nearest_patches
from pdisco_jax.metrics.activations import peak_of
from pdisco_jax.pipeline import programs
from pdisco_jax.pipeline.calibration import Calibration, fit_temperature
from pdisco_jax.pipeline.dataset_passes import locate, results_of
from pdisco_jax.pipeline.exemplars import EXEMPLARS_FILE, THUMBNAIL, Exemplar, Exemplars, encode_exemplars
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.runner import Runner
from pdisco_jax.report import overlays
from pdisco_jax.report.findings import Findings
from pdisco_jax.report.monitor import remove_training_pictures
from pdisco_jax.report.pages import REPORT_FILE, render_report
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.devices import one_blas_thread
from pdisco_jax.runtime.escaping import csv_bytes
from pdisco_jax.runtime.files import json_bytes
from pdisco_jax.runtime.hardware import CORES
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.runtime.threads import in_threads
from pdisco_jax.training.gradient_steps import picture_of, true_class_outputs
from pdisco_jax.training.run_folder import PICTURE_FILE, SUGGESTIONS_FILE
from pdisco_jax.weights import migrations
from pdisco_jax.weights.card import model_card
from pdisco_jax.weights.formats import CARD_FILE, METRICS_FILE, MODEL_FOLDER
from pdisco_jax.weights.model import save_model
from pdisco_jax.workflows.evaluate import open_evaluator

log = logging.getLogger(__name__)


def finalise(
    config: Config, runner: Runner, model: PartModel, dataset: Dataset, out: OutputFolder
) -> PartModel:
    """Calibrates and saves a newly trained model, and writes the run's results.

    Args:
      config: the run's.
      runner: of the model. Its own copy has kernels that are rounded for speed, and serves for scoring.
      model: with its parameters in float32. This one is saved.
      dataset: the run's.
      out: the run's folder.

    Returns:
      The runner's copy, calibrated.
    """
    evaluator = Evaluator(runner, dataset)
    calibration, suggested = _calibrate(evaluator)
    if hosts.is_leader():
        save_model(model.replace(calibration=calibration), out.path / MODEL_FOLDER)
    return _write_results(config, evaluator, runner.model.replace(calibration=calibration), suggested, out)


def finalise_again(config: Config, workdir: epath.Path, dataset: Dataset, out: OutputFolder) -> PartModel:
    """Scores a finished run's model as it lies on disk, whatever has become of the checkpoints."""
    log.info("This run has finished, so its model is scored again.")
    evaluator, _ = open_evaluator(
        workdir,
        dataset,
        num_devices=config.train.num_devices,
        precision=config.model.precision,
        attention=config.model.attention,
    )
    model = evaluator.runner.model
    suggested = _calibrate(evaluator)[1] if model.localizer else []
    return _write_results(config, evaluator, model, suggested, out)


@one_blas_thread
def _calibrate(evaluator: Evaluator) -> tuple[Calibration, list[Example]]:
    """The thresholds and the temperature that the run's photos give, and the photos most worth correcting."""
    dataset, runner, chosen = evaluator.dataset, evaluator.runner, settings.CALIBRATION
    taught_images = {id(example.image) for example in dataset.taught}
    taught = [x for x in dataset.train if id(x.image) in taught_images][: chosen.training_images]
    others = across_classes(
        [x for x in dataset.train if id(x.image) not in taught_images], chosen.training_images
    )

    # Only the keypoint error reads these photos' maps, and only a refiner makes them costly.
    skips_maps = runner.model.refiner is not None and dataset.train[0].keypoints is None
    program = programs.summarise if skips_maps else programs.segment
    results = results_of(runner, [*taught, *others], "Calibrating", program=program)
    train, mean_tokens, uncertainties = [], [], []
    for result in evaluator.note_training_landmarks(results):
        train.append(result.example)
        mean_tokens.append(np.array(result.main.summary.object))
        uncertainties.append(float(result.main.summary.uncertainty))

    temperature = 1.0
    if dataset.validation and runner.model.network.classifies:
        held_out = across_classes(dataset.validation, chosen.validation_images)
        results = results_of(runner, held_out, "Calibrating", program=program)
        logits = [np.array(result.main.outputs.logits) for result in results]
        temperature = fit_temperature(np.stack(logits), np.array([example.label for example in held_out]))

    objects = np.stack(mean_tokens)
    suggested = select_for_labelling(objects, len(taught)) if runner.model.localizer else []
    calibration = Calibration.fit(objects, np.array(uncertainties), temperature)
    return calibration, [train[index] for index in suggested]


def _write_results(
    config: Config, evaluator: Evaluator, model: PartModel, suggested: Sequence[Example], out: OutputFolder
) -> PartModel:
    """Writes the scores, the card, the pictures and the report. Returns the model with any exemplars."""
    runner, dataset = evaluator.runner, evaluator.dataset
    if not config.model.thumbnails:
        model = model.replace(exemplars=None)
        out.remove(EXEMPLARS_FILE)
        remove_training_pictures(out.path)
    elif model.network.head.parts_per_class:  # They stay in the run, and so out of a model that is shared.
        exemplars = model.exemplars or _find_exemplars(runner, dataset.train)
        model = model.replace(exemplars=exemplars)
        out.write(EXEMPLARS_FILE, encode_exemplars(exemplars))
    migrations.remove_exemplars_inside(out.path)

    examples = dataset.split(dataset.scored_split)
    findings = Findings(examples, model)
    metrics, errors, _ = evaluator.evaluate(dataset.scored_split, findings.observe)
    out.write(METRICS_FILE, json_bytes(metrics))
    card = f"{MODEL_FOLDER}/{CARD_FILE}"
    if out.is_ours(card) or not (out.path / card).exists():  # Users add to it.
        out.write(card, model_card(model, metrics).encode())
    out.write(PICTURE_FILE, overlays.encoded(picture_of(runner, examples), "PNG"))
    if suggested:
        out.write(SUGGESTIONS_FILE, csv_bytes([["path"], *([example.image.origin] for example in suggested)]))
    if suggested and config.model.thumbnails:
        findings.suggested = list(
            in_threads(findings.finding_of, results_of(runner, suggested, "Drawing"), CORES)
        )
    out.write(REPORT_FILE, render_report(out.path, out.path, metrics, errors, findings))

    for warning in findings.warnings():
        log.warning("%s", warning)
    log.info("The model is in %s. Open %s to see its parts.", out.path / MODEL_FOLDER, out.path / REPORT_FILE)
    return model


def _find_exemplars(runner: Runner, train: Sequence[Example]) -> Exemplars:
    """Pictures each prototype by its most similar patch among its own class's training images."""
    examples, view = locate(runner, train), View(THUMBNAIL, runner.model.network.framing)

    def pictured(match: Match) -> Exemplar:
        example = examples[match.image]
        return Exemplar.of(view.plain(example), example.name, peak_of(match.activation))

    nearest = nearest_patches(true_class_outputs(runner, examples))
    return dict(zip(nearest, in_threads(pictured, nearest.values(), CORES), strict=True))
