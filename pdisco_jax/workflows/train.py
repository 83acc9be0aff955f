"""A whole run: from a config to a model, its scores and its report."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from pdisco_jax.backbones.base import Params
from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.config import Config
from pdisco_jax.config.files import as_config, get_config
from pdisco_jax.config.registry import import_method
from pdisco_jax.data.annotations.taught_masks import default_name, with_lessons, without_lessons_in_scores
from pdisco_jax.data.annotations.true_masks import require_fitting_masks
from pdisco_jax.data.dataset import SPLITS, Dataset, Example, with_small_classes_repeated
from pdisco_jax.data.images.scans import require_readable
from pdisco_jax.data.in_memory import as_dataset
from pdisco_jax.data.sources import open_configured
from pdisco_jax.inference.evaluation import Evaluator
from pdisco_jax.inference.forward import Forward
from pdisco_jax.inference.predictor import Predictor, load
from pdisco_jax.methods.base import Method, Task
from pdisco_jax.methods.network import within
from pdisco_jax.metrics.trust import Trust
from pdisco_jax.report.monitor import Monitor
from pdisco_jax.runtime import devices, hosts
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import absolute, as_path
from pdisco_jax.runtime.progress import show_log_by_default
from pdisco_jax.training import fine_tuning, run_folder
from pdisco_jax.training.checkpoints import Checkpoints
from pdisco_jax.training.loop import Trainer
from pdisco_jax.training.preparation import prepare
from pdisco_jax.training.step import BatchPlan
from pdisco_jax.training.unused import unused_settings
from pdisco_jax.weights.backbone import Backbone
from pdisco_jax.weights.loading import load_model, load_weights
from pdisco_jax.weights.model import MODEL_FOLDER, Model, save_model
from pdisco_jax.workflows.conclude import appraise, conclude, conclude_again, picture_of

log = logging.getLogger(__name__)

_FEW_LESSONS = 24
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
    dataset = _open_data(config, data, workdir, parent)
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
    _set_parts(method, dataset, parent)
    _check_data(dataset, method)
    plan, unused = plan.suited_to(method, params), functools.partial(unused_settings, method, params | extra)
    config.refuse_unused(unused(config.chosen()))

    with run_folder.claimed(workdir, config, (parent or pretrained).params | extra, dataset, unused) as out:
        devices.keep_compiled_programs()
        if (workdir / MODEL_FOLDER).exists():
            return conclude_again(config, str(absolute(workdir)), dataset, out)
        compute = choose_compute(spec, config.model.precision, config.model.attention, config.train.remat)
        method.network = method.network.with_compute(compute)
        dataset.log_summary()
        log.info("Devices: %s. Run folder: %s.", devices.describe(plan.mesh), workdir)
        with Checkpoints(workdir / "checkpoints") as checkpoints:
            resuming = checkpoints.exist()
            dataset, params, recompute = prepare(method, params | extra, dataset, plan.mesh, resuming, parent)
            network = method.network.with_enlargement(config.model.enlargement)
            forward, epoch = Forward(network, plan.mesh, recompute=recompute), _epoch(dataset, config)
            outputs_of = functools.partial(forward.of_own_classes, dataset.train)
            trainer = Trainer(method, params, epoch, plan, checkpoints, outputs_of, recompute)
            _run_steps(
                trainer,
                evaluator := Evaluator(forward, dataset),
                config,
                _given_names(dataset, parent),
                out.path,
            )
        trust, suggested = appraise(evaluator, trainer.params)
        model = _trained_model(config, evaluator, params | jax.device_get(trainer.trained), parent, trust)
        if hosts.is_leader():
            save_model(model, workdir / MODEL_FOLDER)
        predictor = Predictor(model, compute, config.train.num_devices, str(absolute(workdir)))
        conclude(config, evaluator, trainer.params, predictor, suggested, out)
    return predictor


def _open_data(config: Config, data: Any, workdir: epath.Path, parent: Model | None) -> Dataset:
    """The data, with nothing in a scored split that this run or its parent trains on."""
    given = None if data is None else as_dataset(data)
    dataset = open_configured(config.data, given, run_folder.earlier_split(workdir))
    require_readable([example.image for split in SPLITS for example in getattr(dataset, split)])
    if len(dataset.class_names) == 1:
        log.info(
            "All photos are of one class, %r, so the model finds parts and has no classifier.",
            *dataset.class_names,
        )
        dataset = dataset.without_labels()
    if parent:
        dataset = dataset.as_split_for(parent.trained_on | dataset.training_marks())
    dataset = with_lessons(dataset, config.data.teach.splitlines(), parent.part_names if parent else ())
    if count := len(dataset.taught_parts):
        if "model.num_parts" in config.chosen() and config.model.num_parts != count:
            raise UserError(
                f"model.num_parts is {config.model.num_parts}, and the masks have {count}. Leave it out."
            )
        config.adopt({"model.num_parts": count})
    if parent and count and len(dataset.lessons) > _FEW_LESSONS:
        dataset = _corrected_only(dataset, load(config.model.init_from, config.model.precision))
    dataset = without_lessons_in_scores(dataset)
    return dataset.without_copies_of(
        dataset.training_marks() | (parent.trained_on if parent else frozenset())
    )


def _corrected_only(dataset: Dataset, parent: Predictor) -> Dataset:
    """Leaves out the masks that the parent predicts as they are, which an annotation tool exports too."""
    found = parent.outputs([example.image for example in dataset.lessons], whole=True)
    pairs = zip(dataset.lessons, found, strict=True)
    corrected = [x for x, photo in pairs if x.taught and np.mean(x.taught() != photo.mask()) > 2e-4]
    return dataclasses.replace(dataset, lessons=corrected or dataset.lessons)


def _set_parts(method: Method, dataset: Dataset, parent: Model | None) -> None:
    """Tells the network whether its parts are taught, or merged as the parent's are."""
    if dataset.taught_parts and type(method).taught_head is Method.taught_head:
        raise UserError(f"{method.config.method} can be taught objects, and not parts. Use --config=folder.")
    keeps_parts = parent is not None and not dataset.taught_parts
    keeps_outline = keeps_parts and not dataset.lessons and method.network.second_look
    is_taught = bool(dataset.taught_parts or (parent and keeps_outline and parent.taught_parts))
    follows_edges = bool(parent and is_taught and parent.follows_edges)
    merged = parent.merged if parent and keeps_parts else ()
    method.network = dataclasses.replace(
        method.network, taught_parts=is_taught, follows_edges=follows_edges, merged=merged
    )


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
            "and give some class two images. If distinct photos were taken for copies, give --exact-copies."
        )
    require_fitting_masks(dataset.split(dataset.scored_split))
    images, batch = len(_epoch(dataset, method.config)), method.config.train.batch_size
    if images < batch and any(stage.epochs for stage in method.stages()):
        raise UserError(f"train.batch_size is {batch}, but there are only {images} training images.")


def _epoch(dataset: Dataset, config: ConfigDict) -> Sequence[Example]:
    examples, passes = list(dataset.train), config.data.passes
    if config.data.repeat_small_classes:
        at_least = -(-_FEWEST_STEPS * config.train.batch_size // passes)
        examples = with_small_classes_repeated(examples, at_least)
    return examples * passes


def _run_steps(
    trainer: Trainer, evaluator: Evaluator, config: ConfigDict, names: Sequence[str], workdir: epath.Path
) -> None:
    steps, dataset = range(trainer.first_step, trainer.total_steps), evaluator.dataset
    if steps.start:
        log.info("Resuming after step %d of %d.", steps.start, steps.stop)
    with Monitor(workdir, steps, trainer.steps_per_epoch, config.train.batch_size) as monitor:
        for step, logged, for_review in trainer.run():
            monitor.step_done(step, logged)
            if for_review and (dataset.validation or config.model.thumbnails):
                picture = picture_of(
                    evaluator.forward, trainer.params, dataset.validation or dataset.train, names
                )
                monitor.picture(step, picture, of_training=not dataset.validation)
            if for_review and dataset.validation:
                monitor.validated(step, evaluator.evaluate(trainer.params, "validation"))


def _trained_model(
    config: Config, evaluator: Evaluator, params: Params, parent: Model | None, trust: Trust
) -> Model:
    network, dataset = evaluator.forward.network, evaluator.dataset
    return Model(
        config.method,
        network.backbone.spec,
        network.head,
        within("backbone", params) | within("foreground", params) | within("head", params),
        dataset.class_names or None,
        network.normalisation,
        network.framing,
        trained_on=dataset.training_marks() | (parent.trained_on if parent else frozenset()),
        second_look=network.second_look,
        taught_parts=network.taught_parts,
        follows_edges=network.follows_edges,
        merged=network.merged,
        given_names=_given_names(dataset, parent),
        trust=trust,
    )


def _given_names(dataset: Dataset, parent: Model | None) -> tuple[str, ...]:
    taught = tuple(
        "" if name == default_name(n) else name for n, name in enumerate(dataset.taught_parts, start=1)
    )
    return taught or (parent.given_names if parent else ())
