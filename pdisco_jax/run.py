"""A whole run: from a config to a model and its scores."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict
from PIL import Image

from pdisco_jax import devices, hosts
from pdisco_jax.config import check_config
from pdisco_jax.data.dataset import Dataset, Example, across_classes, with_small_classes_repeated
from pdisco_jax.data.sources import open_configured
from pdisco_jax.errors import UserError, some_of
from pdisco_jax.files import absolute, as_path, atomically, write_json
from pdisco_jax.methods import make_method
from pdisco_jax.methods.base import Method, Task
from pdisco_jax.methods.network import Params, within
from pdisco_jax.report import overlays
from pdisco_jax.report.curves import read_curves
from pdisco_jax.report.explanations import Explainer
from pdisco_jax.report.findings import Findings
from pdisco_jax.report.monitor import Monitor
from pdisco_jax.report.pages import REPORT_FILE, write_report
from pdisco_jax.training import nearest, run_folder
from pdisco_jax.training.checkpoints import Checkpoints
from pdisco_jax.training.evaluation import Evaluator
from pdisco_jax.training.forward import Forward
from pdisco_jax.training.loop import Trainer
from pdisco_jax.training.preparation import prepare
from pdisco_jax.training.step import BatchPlan, random_key
from pdisco_jax.weights.exemplars import EXEMPLARS_FILE, Exemplars, write_exemplars
from pdisco_jax.weights.loading import load_backbone
from pdisco_jax.weights.model import MODEL_FOLDER, Model, save_model

log = logging.getLogger(__name__)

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
    guide = load_backbone(config.model.guide).resized(config.data.image_size) if config.model.guide else None
    guiding = {name.replace("backbone/", "guide/"): x for name, x in guide.params.items()} if guide else {}
    with run_folder.claimed(workdir, config, backbone.params | guiding, dataset) as out:
        devices.keep_compiled_programs()
        spec, params = backbone.fitted_to(config)
        method = make_method(
            config, spec, Task(dataset.class_names, dataset.read_concepts, guide and guide.spec)
        )
        plan = plan.suited_to(method)
        classes = f"{len(dataset.class_names)} classes ({some_of(map(repr, dataset.class_names), 3)})"
        log.info("Training on %d images of %s.", len(dataset.train), classes)
        log.info("Devices: %s. Run folder: %s.", devices.describe(plan.mesh), workdir)
        with Checkpoints(workdir / "checkpoints") as checkpoints:
            return _run(method, params | guiding, dataset, plan, checkpoints, out)


def _run(
    method: Method,
    params: Params,
    dataset: Dataset,
    plan: BatchPlan,
    checkpoints: Checkpoints,
    out: epath.Path,
) -> dict[str, Any]:
    config, network = method.config, method.network
    params = params | method.random_start(random_key(config.seed, "head"))
    dataset, params = prepare(method, params, dataset, plan.mesh, resuming=checkpoints.exist())
    forward = Forward(network, plan.mesh)
    project = functools.partial(nearest.projected, forward, dataset.train)
    trainer = Trainer(method, params, _epoch(dataset, config), plan, checkpoints, project)
    _train(trainer, evaluator := Evaluator(forward, dataset), config, out)

    has_exemplars = network.head.parts_per_class and config.model.thumbnails
    exemplars = nearest.find_exemplars(forward, trainer.params, dataset.train) if has_exemplars else {}
    if (out / MODEL_FOLDER).exists():
        write_exemplars(out / MODEL_FOLDER, exemplars)  # model.thumbnails may have changed
    elif hosts.is_leader():
        _save(method, params | jax.device_get(trainer.trained), dataset, exemplars, out / MODEL_FOLDER)
    return _conclude(evaluator, trainer.params, Explainer(network.head, exemplars), out)


def _save(method: Method, params: Params, dataset: Dataset, exemplars: Exemplars, folder: epath.Path) -> None:
    network = method.network
    model = Model(
        method.config.method,
        network.backbone.spec,
        network.head,
        within("backbone", params) | within("head", params),
        dataset.class_names,
        network.normalisation,
        network.framing,
        exemplars,
        trained_on=frozenset(example.image.mark for example in dataset.train),
    )
    save_model(model, folder)
    if exemplars:
        log.info(
            "%s holds thumbnails of training photos. To remove them, run again with model.thumbnails=false.",
            folder / EXEMPLARS_FILE,
        )


def _check_data(dataset: Dataset, config: ConfigDict) -> None:
    if len({example.label for example in dataset.split("train")}) < 2:
        raise UserError("All the training images are of one class. Parts are learnt from two or more.")
    if not (dataset.validation or dataset.test):
        raise UserError(
            "No image is left to score. Use --config=folder or set data.validation_fraction, "
            "and give some class two images."
        )
    trains = config.train.epochs or config.train.first_epochs
    if trains and (images := len(_epoch(dataset, config))) < config.train.batch_size:
        raise UserError(
            f"train.batch_size is {config.train.batch_size}, but there are only {images} training images."
        )


def _epoch(dataset: Dataset, config: ConfigDict) -> Sequence[Example]:
    examples, passes = list(dataset.train), config.data.passes
    if config.data.repeat_small_classes:
        examples = with_small_classes_repeated(
            examples, at_least=-(-_FEWEST_STEPS * config.train.batch_size // passes)
        )
    return examples * passes


def _conclude(
    evaluator: Evaluator, params: Params, explainer: Explainer, workdir: epath.Path
) -> dict[str, Any]:
    dataset, forward = evaluator.dataset, evaluator.forward
    examples = dataset.split(dataset.scored_split)
    findings = Findings(examples, explainer, forward.network.framing)
    scores = evaluator.evaluate(params, dataset.scored_split, findings)
    write_json(workdir / "metrics.json", scores)
    with atomically(workdir / "parts.png") as draft:
        draft.write_bytes(overlays.encoded(_picture(forward, params, examples), "PNG"))
    title = absolute(workdir).name
    write_report(workdir / REPORT_FILE, title, scores, findings, dataset.class_names, read_curves(workdir))
    for warning in findings.warnings():
        log.warning("%s", warning)
    log.info("The model is in %s. Open %s to see its parts.", workdir / MODEL_FOLDER, workdir / REPORT_FILE)
    return scores


def _train(trainer: Trainer, evaluator: Evaluator, config: ConfigDict, workdir: epath.Path) -> None:
    steps, dataset = range(trainer.first_step, trainer.total_steps), evaluator.dataset
    if steps.start:
        log.info("Resuming after step %d of %d.", steps.start, steps.stop)
    with Monitor(workdir, steps, trainer.steps_per_epoch, config.train.batch_size) as monitor:
        for step, logged, for_review in trainer.run():
            monitor.step_done(step, logged)
            if for_review:
                pictured = dataset.validation or dataset.train
                monitor.picture(step, "parts", _picture(evaluator.forward, trainer.params, pictured))
            if for_review and dataset.validation:
                monitor.validated(step, evaluator.evaluate(trainer.params, "validation", brief=True))


def _picture(forward: Forward, params: Params, examples: Sequence[Example]) -> Image.Image:
    """The parts of a few examples from across the classes."""
    chosen = across_classes(examples, overlays.PICTURED)
    maps = np.stack([seen.predicted.maps for seen in forward.each(params, chosen)])
    return overlays.contact_sheet([overlays.tile_of(x, forward.network.framing) for x in chosen], maps)
