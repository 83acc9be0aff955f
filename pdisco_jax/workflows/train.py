"""A whole run: from a config to a model, its scores and its report."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict
from PIL import Image

from pdisco_jax.backbones.base import Params
from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.config import Config
from pdisco_jax.config.files import as_config, get_config
from pdisco_jax.config.registry import import_method
from pdisco_jax.data.dataset import Dataset, Example, across_classes, with_small_classes_repeated
from pdisco_jax.data.in_memory import as_dataset
from pdisco_jax.data.sources import open_configured
from pdisco_jax.inference.evaluation import Evaluator
from pdisco_jax.inference.exemplars import find_exemplars
from pdisco_jax.inference.forward import Forward
from pdisco_jax.inference.predictor import Predictor
from pdisco_jax.methods.base import Method, Task
from pdisco_jax.methods.network import within
from pdisco_jax.report import overlays
from pdisco_jax.report.findings import Findings
from pdisco_jax.report.monitor import Monitor
from pdisco_jax.report.pages import REPORT_FILE, write_report
from pdisco_jax.runtime import devices, hosts
from pdisco_jax.runtime.errors import UserError, some_of
from pdisco_jax.runtime.files import absolute, as_path, atomically, write_json
from pdisco_jax.runtime.progress import show_log_by_default
from pdisco_jax.training import fine_tuning, run_folder
from pdisco_jax.training.checkpoints import Checkpoints
from pdisco_jax.training.loop import Trainer
from pdisco_jax.training.preparation import prepare
from pdisco_jax.training.step import BatchPlan
from pdisco_jax.training.unused import unused_settings
from pdisco_jax.weights.backbone import Backbone
from pdisco_jax.weights.exemplars import EXEMPLARS_FILE, write_exemplars
from pdisco_jax.weights.loading import load_model, load_weights
from pdisco_jax.weights.model import METRICS_FILE, MODEL_FOLDER, Model, save_model

log = logging.getLogger(__name__)

_FEWEST_STEPS = 8  # in an epoch whose small classes are repeated


def train(
    config: ConfigDict | Mapping[str, Any] | str,
    workdir: epath.PathLike,
    data: Any = None,
    init_from: Predictor | epath.PathLike | None = None,
) -> Predictor:
    """Trains a model, or resumes its run, and returns what `load` would.

    Args:
      config: from `get_config`, or a name for it.
      workdir: the run's folder. It ends with `model/`, `metrics.json`, `report.html` and `parts.png`.
      data: from `dataset`, or a folder. By default it is the config's.
      init_from: a trained model to fine-tune, on its own classes or on others.
    """
    show_log_by_default()
    config, workdir = get_config(config) if isinstance(config, str) else as_config(config), as_path(workdir)
    if init_from is not None:
        config.model.init_from = init_from.source if isinstance(init_from, Predictor) else str(init_from)
    run_folder.keep_earlier_recipe(workdir, config)
    parent = load_model(config.model.init_from) if config.check().model.init_from else None
    if parent:
        fine_tuning.follow(config, parent)
    plan = BatchPlan.of(config.train)
    dataset = open_configured(config.data, None if data is None else as_dataset(data))
    if parent:  # What it was trained on stays out of validation.
        dataset = dataset.as_split_for(parent.trained_on | dataset.training_hashes())

    backbones = {
        scope: parent.without_head() if parent and scope == "backbone" else _backbone(scope, source, workdir)
        for scope, source in config.backbones().items()
    }
    pretrained = backbones.pop("backbone")
    spec, params = pretrained.fitted_to(config)
    others = {scope: backbone.resized(config.data.image_size) for scope, backbone in backbones.items()}
    extra = {x.replace("backbone", scope, 1): y for scope in others for x, y in others[scope].params.items()}
    task = Task(dataset.class_names, dataset.read_concepts, {scope: x.spec for scope, x in others.items()})
    method = import_method(config.method)(config, spec, task)
    _check_data(dataset, method)
    plan, unused = plan.suited_to(method, params), functools.partial(unused_settings, method, params | extra)
    config.refuse_unused(unused(config.chosen()))

    with run_folder.claimed(workdir, config, (parent or pretrained).params | extra, dataset, unused) as out:
        devices.keep_compiled_programs()
        compute = choose_compute(
            spec, config.model.precision, config.model.attention, config.train.remat, config.model.second_look
        )
        method.network = method.network.with_compute(compute)
        names = dataset.class_names
        classes = f"of {len(names)} classes ({some_of(map(repr, names), 3)})" if names else "with no labels"
        log.info("Training on %d images %s.", len(dataset.train), classes)
        log.info("Devices: %s. Run folder: %s.", devices.describe(plan.mesh), workdir)
        with Checkpoints(workdir / "checkpoints") as checkpoints:
            resuming, network = checkpoints.exist(), method.network.with_enlargement(config.model.enlargement)
            dataset, params, recompute = prepare(method, params | extra, dataset, plan.mesh, resuming, parent)
            forward, epoch = Forward(network, plan.mesh, recompute=recompute), _epoch(dataset, config)
            outputs_of = functools.partial(forward.of_own_classes, dataset.train)
            trainer = Trainer(method, params, epoch, plan, checkpoints, outputs_of, recompute)
            _run_steps(trainer, evaluator := Evaluator(forward, dataset), config, out)
            model = _save(config, evaluator, trainer, params, parent, out / MODEL_FOLDER)
            predictor = Predictor(model, compute, config.train.num_devices, str(absolute(workdir)))
            _conclude(evaluator, trainer.params, predictor, out)
    return predictor


def _backbone(scope: str, source: str, workdir: epath.Path) -> Backbone:
    if isinstance(weights := load_weights(source), Backbone):
        return weights
    if not run_folder.has_results(workdir):  # A run that began that way can still finish.
        raise UserError(
            f"model.{scope} is {source}, a trained model whose head would be dropped. To fine-tune it, give "
            "it as --from. For its backbone alone, run `pdisco convert MODEL DEST --to backbone` first."
        )
    return weights.without_head()


def _check_data(dataset: Dataset, method: Method) -> None:
    if len({example.label for example in dataset.split("train")}) < 2 and dataset.class_names:
        raise UserError("All the training images are of one class. Give two or more, or no labels at all.")
    if not (dataset.validation or dataset.test):
        raise UserError(
            "No image is left to score. Use --config=folder or set data.validation_fraction, "
            "and give some class two images."
        )
    for example in dataset.split(
        dataset.scored_split
    ):  # A wrong mask should not wait until training has ended.
        if example.mask and (size := example.mask().shape[::-1]) != example.image.size():
            raise UserError(f"{example.name} is {example.image.size()} pixels, and its mask is {size}.")
    images, batch = len(_epoch(dataset, method.config)), method.config.train.batch_size
    if images < batch and any(stage.epochs for stage in method.stages()):
        raise UserError(f"train.batch_size is {batch}, but there are only {images} training images.")


def _epoch(dataset: Dataset, config: ConfigDict) -> Sequence[Example]:
    examples, passes = list(dataset.train), config.data.passes
    if config.data.repeat_small_classes:
        at_least = -(-_FEWEST_STEPS * config.train.batch_size // passes)
        examples = with_small_classes_repeated(examples, at_least)
    return examples * passes


def _run_steps(trainer: Trainer, evaluator: Evaluator, config: ConfigDict, workdir: epath.Path) -> None:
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


def _save(
    config: Config,
    evaluator: Evaluator,
    trainer: Trainer,
    initial: Params,
    parent: Model | None,
    to: epath.Path,
) -> Model:
    forward, dataset, params = evaluator.forward, evaluator.dataset, initial | jax.device_get(trainer.trained)
    network, has_exemplars = forward.network, config.model.get("thumbnails")
    model = Model(
        config.method,
        network.backbone.spec,
        network.head,
        within("backbone", params) | within("foreground", params) | within("head", params),
        dataset.class_names or None,
        network.normalisation,
        network.framing,
        find_exemplars(forward, trainer.params, dataset.train) if has_exemplars else {},
        trained_on=dataset.training_hashes() | (parent.trained_on if parent else frozenset()),
        second_look=network.second_look,
    )
    if to.exists():
        write_exemplars(to, model.exemplars)  # model.thumbnails may have changed
    elif hosts.is_leader():
        save_model(model, to)
    if model.exemplars:
        cure = "To remove them, run again with model.thumbnails=false."
        log.info("%s holds thumbnails of training photos. %s", to / EXEMPLARS_FILE, cure)
    return model


def _conclude(evaluator: Evaluator, params: Params, model: Predictor, workdir: epath.Path) -> None:
    dataset, forward = evaluator.dataset, evaluator.forward
    examples = dataset.split(dataset.scored_split)
    findings = Findings(examples, model.explainer, forward.network.framing)
    scores = evaluator.whole_photos(params, model, dataset.scored_split)
    scores |= evaluator.evaluate(params, dataset.scored_split, findings)
    write_json(workdir / METRICS_FILE, scores)
    with atomically(workdir / "parts.png") as draft:
        draft.write_bytes(overlays.encoded(_picture(forward, params, examples), "PNG"))
    write_report(workdir / REPORT_FILE, workdir, scores, findings, dataset.class_names)
    for warning in findings.warnings():
        log.warning("%s", warning)
    log.info("The model is in %s. Open %s to see its parts.", workdir / MODEL_FOLDER, workdir / REPORT_FILE)


def _picture(forward: Forward, params: Params, examples: Sequence[Example]) -> Image.Image:
    """The parts of a few examples from across the classes."""
    chosen = across_classes(examples, overlays.PICTURED)
    maps = np.stack([outputs.predicted.maps for outputs in forward.each(params, chosen)])
    return overlays.contact_sheet([overlays.tile_of(x, forward.network.framing) for x in chosen], maps)
