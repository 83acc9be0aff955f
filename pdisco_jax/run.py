"""A whole run: from a config to a model and its scores."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict
from PIL import Image

from pdisco_jax import devices, hosts
from pdisco_jax.config import check_config
from pdisco_jax.data.dataset import Dataset, Example, across_classes, with_small_classes_repeated
from pdisco_jax.data.sources import open_configured
from pdisco_jax.data.transforms import Normalisation
from pdisco_jax.errors import UserError, some_of
from pdisco_jax.files import as_path, atomically, write_json
from pdisco_jax.methods import make_method
from pdisco_jax.methods.base import Params
from pdisco_jax.report import overlays
from pdisco_jax.report.curves import read_curves
from pdisco_jax.report.findings import Findings
from pdisco_jax.report.monitor import Monitor
from pdisco_jax.report.pages import REPORT_FILE, write_report
from pdisco_jax.training import run_folder
from pdisco_jax.training.checkpoints import Checkpoints
from pdisco_jax.training.evaluation import Evaluator
from pdisco_jax.training.loop import Trainer
from pdisco_jax.training.preparation import prepare
from pdisco_jax.training.step import BatchPlan, random_key
from pdisco_jax.weights import dinov2
from pdisco_jax.weights.loading import Backbone, load_backbone
from pdisco_jax.weights.model import MODEL_FOLDER, Model, save_model

log = logging.getLogger(__name__)

_PICTURED = 8
_FEWEST_STEPS = 8  # in an epoch whose small classes are repeated


def train_and_evaluate(
    config: ConfigDict, workdir: epath.PathLike, dataset: Dataset | None = None
) -> dict[str, Any]:
    """Trains, or resumes, in `workdir`, on the config's data unless `dataset` is given.

    Ends by writing `model/`, `metrics.json`, `report.html` and `parts.png`.
    """
    workdir = as_path(workdir)
    check_config(config)
    plan = BatchPlan.of(config.train)
    dataset = dataset or open_configured(config.data)
    _check_data(dataset, config)
    backbone = load_backbone(config.model.backbone)
    with run_folder.claimed(workdir, config, backbone.params, dataset) as out:
        classes = f"{len(dataset.class_names)} classes ({some_of(map(repr, dataset.class_names), 3)})"
        log.info("Training on %d images of %s.", len(dataset.train), classes)
        log.info("Devices: %s. Run folder: %s.", devices.describe(plan.mesh), workdir)
        with Checkpoints(workdir / "checkpoints") as checkpoints:
            return _run(config, plan, dataset, backbone, checkpoints, out)


def _run(
    config: ConfigDict,
    plan: BatchPlan,
    dataset: Dataset,
    backbone: Backbone,
    checkpoints: Checkpoints,
    out: epath.Path,
) -> dict[str, Any]:
    devices.keep_compiled_programs()
    spec, params = dinov2.resize(*backbone, config.data.image_size)
    method = make_method(config, spec, len(dataset.class_names))
    params |= method.network.init_head(random_key(config.seed, "head"))
    evaluator = Evaluator(method.network, Normalisation(), plan.mesh)
    dataset, params = prepare(method, params, dataset, plan.mesh, resuming=checkpoints.exist())
    trainer = Trainer(method, params, _epoch(dataset, config), plan, checkpoints)
    _train(trainer, evaluator, dataset, config, out)

    if hosts.is_leader() and not (out / MODEL_FOLDER).exists():
        params |= jax.device_get(trainer.trained)
        marks = frozenset(example.image.mark for example in dataset.train)
        model = Model(config.method, spec, method.network.head, params, dataset.class_names, trained_on=marks)
        save_model(model, out / MODEL_FOLDER)
    return _conclude(evaluator, trainer.params, dataset, out)


def _check_data(dataset: Dataset, config: ConfigDict) -> None:
    if len({example.label for example in dataset.split("train")}) < 2:
        raise UserError("All the training images are of one class. Parts are learnt from two or more.")
    if not (dataset.validation or dataset.test):
        raise UserError(
            "No image is left to score. Use --config=folder or set data.validation_fraction, "
            "and give some class two images."
        )
    if (images := len(_epoch(dataset, config))) < config.train.batch_size:
        raise UserError(
            f"train.batch_size is {config.train.batch_size}, but there are only {images} training images."
        )


def _epoch(dataset: Dataset, config: ConfigDict) -> Sequence[Example]:
    if not config.data.repeat_small_classes:
        return dataset.train
    return with_small_classes_repeated(dataset.train, at_least=_FEWEST_STEPS * config.train.batch_size)


def _conclude(evaluator: Evaluator, params: Params, dataset: Dataset, workdir: epath.Path) -> dict[str, Any]:
    findings = Findings(examples := dataset.split(dataset.scored_split))
    scores = evaluator.evaluate(params, dataset, dataset.scored_split, findings)
    write_json(workdir / "metrics.json", scores)
    with atomically(workdir / "parts.png") as draft:
        draft.write_bytes(overlays.encoded(_picture(evaluator, params, examples), "PNG"))
    title = workdir.resolve().name
    write_report(workdir / REPORT_FILE, title, scores, findings, dataset.class_names, read_curves(workdir))
    for warning in findings.warnings():
        log.warning("%s", warning)
    log.info("The model is in %s. Open %s to see its parts.", workdir / MODEL_FOLDER, workdir / REPORT_FILE)
    return scores


def _train(
    trainer: Trainer, evaluator: Evaluator, dataset: Dataset, config: ConfigDict, workdir: epath.Path
) -> None:
    steps = range(trainer.first_step, trainer.total_steps)
    if steps.start:
        log.info("Resuming after step %d of %d.", steps.start, steps.stop)
    with Monitor(workdir, steps, trainer.steps_per_epoch, config.train.batch_size) as monitor:
        for step, logged, for_review in trainer.run():
            monitor.step_done(step, logged)
            if for_review:
                pictured = dataset.validation or dataset.train
                monitor.picture(step, "parts", _picture(evaluator, trainer.params, pictured))
            if for_review and dataset.validation:
                # Keypoint error needs a pass over the training images, so it waits for the end.
                without_training = dataclasses.replace(dataset, train=())
                monitor.validated(step, evaluator.evaluate(trainer.params, without_training, "validation"))


def _picture(evaluator: Evaluator, params: Params, examples: Sequence[Example]) -> Image.Image:
    """The parts of a few examples from across the classes."""
    chosen = across_classes(examples, _PICTURED)
    return overlays.contact_sheet([overlays.tile_of(x.image) for x in chosen], evaluator.maps(params, chosen))
