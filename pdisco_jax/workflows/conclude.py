"""A run's last part: the scores, the pictures and the report of the model that it holds."""

import logging
from collections.abc import Sequence

import numpy as np
from PIL import Image

from pdisco_jax.backbones.base import Params
from pdisco_jax.config import Config
from pdisco_jax.data.dataset import Dataset, Example, across_classes
from pdisco_jax.inference.evaluation import Evaluator
from pdisco_jax.inference.exemplars import find_exemplars
from pdisco_jax.inference.forward import Forward
from pdisco_jax.inference.predictor import Predictor
from pdisco_jax.report import overlays
from pdisco_jax.report.explanations import Explainer
from pdisco_jax.report.findings import Findings
from pdisco_jax.report.monitor import remove_training_pictures
from pdisco_jax.report.pages import REPORT_FILE, render_report
from pdisco_jax.runtime.files import json_bytes
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.training.run_folder import PICTURE_FILE
from pdisco_jax.weights.exemplars import EXEMPLARS_FILE, encode_exemplars
from pdisco_jax.weights.model import METRICS_FILE, MODEL_FOLDER
from pdisco_jax.workflows.evaluate import Scorer

log = logging.getLogger(__name__)


def conclude(
    config: Config, evaluator: Evaluator, params: Params, model: Predictor, out: OutputFolder
) -> None:
    dataset, forward = evaluator.dataset, evaluator.forward
    _keep_thumbnails(config.model.thumbnails, evaluator, params, model, out)
    examples = dataset.split(dataset.scored_split)
    findings = Findings(examples, model.explainer, forward.network.framing)
    scores = evaluator.whole_photos(params, model, dataset.scored_split)
    scores |= evaluator.evaluate(params, dataset.scored_split, findings)
    out.write(METRICS_FILE, json_bytes(scores))
    out.write(PICTURE_FILE, overlays.encoded(picture_of(forward, params, examples), "PNG"))
    out.write(REPORT_FILE, render_report(out.path, scores, findings, dataset.class_names))
    for warning in findings.warnings():
        log.warning("%s", warning)
    log.info("The model is in %s. Open %s to see its parts.", out.path / MODEL_FOLDER, out.path / REPORT_FILE)


def conclude_again(config: Config, run: str, dataset: Dataset, out: OutputFolder) -> Predictor:
    """Scores a finished run's model as it lies on disk, whatever has become of the checkpoints."""
    log.info("This run has finished, so its model is scored again.")
    compute = {"precision": config.model.precision, "attention": config.model.attention}
    scorer = Scorer(run, dataset, num_devices=config.train.num_devices, **compute)
    if config.model.thumbnails and scorer.model.stored.head.parts_per_class:
        scorer.locate("train")
    conclude(config, Evaluator(scorer.forward, scorer.dataset), scorer.params, scorer.model, out)
    return scorer.model


def picture_of(forward: Forward, params: Params, examples: Sequence[Example]) -> Image.Image:
    """The parts of a few examples from across the classes."""
    chosen = across_classes(examples, overlays.PICTURED)
    maps = np.stack([outputs.predicted.maps for outputs in forward.each(params, chosen)])
    return overlays.contact_sheet([overlays.tile_of(x, forward.network.framing) for x in chosen], maps)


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
    model.explainer = Explainer(head, exemplars)
