"""A whole run: from a config to a model, its scores and its report."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from pdisco_jax.backbones.base import Params, Spec
from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.config import Config
from pdisco_jax.config.files import as_config, get_config
from pdisco_jax.config.registry import import_method
from pdisco_jax.data.dataset import Dataset
from pdisco_jax.data.in_memory import Data, as_dataset
from pdisco_jax.inference.predictor import Predictor
from pdisco_jax.methods.base import Method, Task
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.runner import Runner
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import absolute, as_path
from pdisco_jax.runtime.progress import show_log_by_default
from pdisco_jax.training import run_folder
from pdisco_jax.training.checkpoints import Checkpoints
from pdisco_jax.training.fine_tuning import adopt_parent_settings
from pdisco_jax.training.fitting import fit_start
from pdisco_jax.training.gradient_steps import take_steps
from pdisco_jax.training.kept_masks import keep_masks
from pdisco_jax.training.layout import BatchLayout
from pdisco_jax.training.plan import make_plan
from pdisco_jax.training.training_data import check_training_data, open_training_data
from pdisco_jax.training.unused import unused_settings
from pdisco_jax.weights import migrations
from pdisco_jax.weights.backbone import Backbone
from pdisco_jax.weights.formats import MODEL_FOLDER
from pdisco_jax.weights.loading import load_model, load_weights
from pdisco_jax.weights.model import all_weights, backbone_of
from pdisco_jax.workflows.finalise import finalise, finalise_again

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
    method, backbones, source_weights = _build_method(config, dataset, parent, workdir)
    plan = make_plan(method, dataset, parent)
    check_training_data(dataset, method)
    layout = layout.suited_to(method, backbones)
    unused = functools.partial(unused_settings, method, backbones)
    config.refuse_unused(unused(config.chosen()))

    with run_folder.claimed(workdir, config, source_weights, dataset, unused) as out:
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
            model = take_steps(method, start, layout, own_devices, checkpoints, out)
        runner = Runner(model, own_devices, features=start.features)
        model = finalise(config, runner, model, start.dataset, out)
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
    source_weights = all_weights(parent) if parent else pretrained.params
    return (
        import_method(config.method)(config, spec, task),
        params | other_params,
        source_weights | other_params,
    )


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
