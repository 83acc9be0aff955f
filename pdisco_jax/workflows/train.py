"""A whole run: from a config to a model, its scores and its report."""

import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from pdisco_jax.backbones.base import Params, Spec, within
from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.config import Config
from pdisco_jax.config.files import as_config, get_config
from pdisco_jax.config.registry import import_method
from pdisco_jax.data.annotations.part_names import default_name
from pdisco_jax.data.dataset import Dataset
from pdisco_jax.data.in_memory import Data, as_dataset
from pdisco_jax.inference.evaluation import Evaluator
from pdisco_jax.inference.predictor import Predictor
from pdisco_jax.methods.base import Method, Task
from pdisco_jax.methods.head import Outputs
from pdisco_jax.pipeline.model import PartModel, Parts
from pdisco_jax.pipeline.runner import Runner
from pdisco_jax.report.monitor import Monitor
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import absolute, as_path
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.runtime.progress import show_log_by_default
from pdisco_jax.training import run_folder
from pdisco_jax.training.checkpoints import Checkpoints
from pdisco_jax.training.fine_tuning import adopt_parent_settings
from pdisco_jax.training.fitting import Start, fit_start
from pdisco_jax.training.kept_masks import keep_masks
from pdisco_jax.training.layout import BatchLayout
from pdisco_jax.training.loop import Trainer
from pdisco_jax.training.plan import make_plan
from pdisco_jax.training.training_data import check_training_data, one_epoch, open_training_data
from pdisco_jax.training.unused import unused_settings
from pdisco_jax.weights import migrations
from pdisco_jax.weights.backbone import Backbone
from pdisco_jax.weights.formats import MODEL_FOLDER
from pdisco_jax.weights.loading import load_model, load_weights
from pdisco_jax.weights.model import all_weights, backbone_of
from pdisco_jax.workflows.finalise import finalise, finalise_again, picture_of, true_class_outputs

log = logging.getLogger(__name__)


def train(
    config: ConfigDict | Mapping[str, Any] | str,
    workdir: epath.PathLike,
    data: Data | None = None,
    init_from: Predictor | epath.PathLike | None = None,
) -> Predictor:
    """Trains a model, or resumes its run.

    Args:
      config: from `get_config`, or a name for it.
      workdir: the run's folder. It ends with `model/`, `metrics.json`, `report.html` and `parts.png`.
      data: from `dataset`, or a folder. By default it is the config's.
      init_from: a trained model to fine-tune, on its own classes or on others.

    Returns:
      What `load` would give for the run.
    """
    show_log_by_default()
    config = get_config(config) if isinstance(config, str) else as_config(config)
    workdir = as_path(workdir)
    if init_from is not None:
        config.model.init_from = init_from.source if isinstance(init_from, Predictor) else str(init_from)
    migrations.keep_earlier_recipe(workdir, config)
    config.check()

    # Whatever can be refused is refused here, before any work.
    parent = load_model(config.model.init_from) if config.model.init_from else None
    if parent:
        adopt_parent_settings(config, parent)
    layout = BatchLayout.of(config.train)
    dataset = open_training_data(config, None if data is None else as_dataset(data), workdir, parent)
    method, backbones, origin = _build_method(config, dataset, parent, workdir)
    plan = make_plan(method, dataset, parent)
    check_training_data(dataset, method)
    layout = layout.suited_to(method, backbones)
    unused = functools.partial(unused_settings, method, backbones)
    config.refuse_unused(unused(config.chosen()))

    with run_folder.claimed(workdir, config, origin, dataset, unused) as out:
        devices.keep_compiled_programs()
        if (workdir / MODEL_FOLDER).exists():
            model = finalise_again(config, workdir, dataset, out)
            return Predictor(model, config.train.num_devices, str(absolute(workdir)))
        compute = choose_compute(
            method.network.spec, config.model.precision, config.model.attention, config.train.remat
        )
        method.network = method.network.with_compute(compute)
        dataset.log_summary()
        log.info("Devices: %s. Run folder: %s.", devices.describe(layout.mesh), workdir)
        keep_masks(out, dataset, parent, run_folder.run_behind(config.model.init_from) if parent else None)

        with Checkpoints(workdir / "checkpoints") as checkpoints:
            own_devices = devices.make_mesh(config.train.num_devices, local=True)
            start = fit_start(plan, method, backbones, dataset, parent, own_devices, checkpoints.exist())
            start = start._replace(model=_with_names(start.model, config, dataset, parent))
            model = _take_steps(method, start, layout, own_devices, checkpoints, out)
        model = finalise(
            config, Runner(model, own_devices, features=start.features), model, start.dataset, out
        )
    return Predictor(model, config.train.num_devices, str(absolute(workdir)))


def _build_method(
    config: Config, dataset: Dataset, parent: PartModel | None, workdir: epath.Path
) -> tuple[Method, Params, Params]:
    """The method, its backbones' parameters, and the weights that those came from, which identify the run."""
    sources = config.backbones()
    main_source = sources.pop("backbone", "")
    pretrained = backbone_of(parent) if parent else _load_backbone("backbone", main_source, workdir)
    spec, params = pretrained.fitted_to(config)

    other_specs: dict[str, Spec] = {}
    other_params: Params = {}
    for scope, source in sources.items():
        other = _load_backbone(scope, source, workdir).resized(config.data.image_size)
        other_specs[scope] = other.spec
        other_params |= {name.replace("backbone", scope, 1): x for name, x in other.params.items()}

    merged = parent.parts.merged if parent and not dataset.taught_parts else ()
    dropped = tuple(index for index, part in enumerate(merged) if part == 0)
    task = Task(dataset.class_names, dataset.read_concepts, other_specs, dropped)
    origin = all_weights(parent) if parent else pretrained.params
    return import_method(config.method)(config, spec, task), params | other_params, origin | other_params


def _load_backbone(scope: str, source: str, workdir: epath.Path) -> Backbone:
    weights = load_weights(source)
    if isinstance(weights, Backbone):
        return weights
    if migrations.may_take_a_model_as_backbone(workdir):
        return backbone_of(weights)
    raise UserError(
        f"model.{scope} is {source}, a trained model whose head would be dropped. To fine-tune it, give "
        "it as --from. For its backbone alone, run `pdisco convert MODEL DEST --to backbone` first."
    )


def _with_names(model: PartModel, config: Config, dataset: Dataset, parent: PartModel | None) -> PartModel:
    """The model with its parts' and classes' names, and with the record of how it was made."""
    parts = parent.parts if parent else Parts()
    if dataset.taught_parts:
        names = enumerate(dataset.taught_parts, start=1)
        parts = Parts(tuple("" if name == default_name(number) else name for number, name in names))
    return model.replace(
        parts=parts,
        method=config.method,
        class_names=dataset.class_names or None,
        trained_on=dataset.training_fingerprints() | (parent.trained_on if parent else frozenset()),
    )


def _take_steps(
    method: Method,
    start: Start,
    layout: BatchLayout,
    own_devices: Mesh,
    checkpoints: Checkpoints,
    out: OutputFolder,
) -> PartModel:
    """Trains by gradients, with a review now and then, and returns the trained model."""
    config, dataset = method.config, start.dataset

    def runner_for(params: Params) -> Runner:
        return Runner(start.model.replace(params=params), own_devices, features=start.features)

    def outputs_of(params: Params) -> Iterator[tuple[int, Outputs]]:
        return true_class_outputs(runner_for(params), dataset.train)

    trainer = Trainer(
        method, start.params, one_epoch(dataset, method), layout, checkpoints, outputs_of, start.recompute
    )
    steps = range(trainer.first_step, trainer.total_steps)
    if steps.start:
        log.info("Resuming after step %d of %d.", steps.start, steps.stop)
    with Monitor(out.path, steps, trainer.steps_per_epoch, config.train.batch_size) as monitor:
        for step, logged, for_review in trainer.run():
            monitor.step_done(step, logged)
            if for_review and dataset.validation:
                runner = runner_for(trainer.params)
                monitor.picture(step, picture_of(runner, dataset.validation), of_training=False)
                monitor.validated(step, Evaluator(runner, dataset).evaluate("validation", brief=True).metrics)
            elif for_review and config.model.thumbnails:
                monitor.picture(step, picture_of(runner_for(trainer.params), dataset.train), of_training=True)
    trained = jax.device_get(trainer.trained)
    return start.model.replace(
        params=start.model.params | within("backbone", trained) | within("head", trained)
    )
