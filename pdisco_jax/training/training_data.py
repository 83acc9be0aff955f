"""Opens a run's splits and taught masks, with nothing scored that it or its parent learns from."""

import dataclasses
import logging
import math

import numpy as np
from etils import epath

from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.config import Config
from pdisco_jax.data.annotations.part_names import KnownParts
from pdisco_jax.data.annotations.taught_masks import with_taught_masks, without_taught_in_scores
from pdisco_jax.data.annotations.true_masks import require_fitting_masks
from pdisco_jax.data.dataset import SPLITS, Dataset, Example, with_small_classes_repeated
from pdisco_jax.data.images.intensity import wider
from pdisco_jax.data.images.scans import require_readable
from pdisco_jax.data.sources import open_configured
from pdisco_jax.methods.base import Method
from pdisco_jax.pipeline.dataset_passes import results_of
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.runner import Runner
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.training.kept_masks import with_earlier_masks
from pdisco_jax.training.run_folder import run_behind
from pdisco_jax.weights import migrations

log = logging.getLogger(__name__)

_FEW_MASKS = 24  # More are probably an annotation tool's whole export.
_LEAST_CORRECTION = 2e-4  # of a mask's pixels. Less is rounding on another machine
_FEWEST_STEPS = 8  # in an epoch whose small classes are repeated


def open_training_data(
    config: Config, given: Dataset | None, workdir: epath.Path, parent: PartModel | None
) -> Dataset:
    """The `given` data or else the config's. Masks of parts also set the config's `model.num_parts`."""
    dataset = open_configured(config.data, given, migrations.earlier_split(workdir))
    require_readable([example.image for split in SPLITS for example in getattr(dataset, split)])
    intensity = wider(parent.intensity if parent else None, dataset.measure_scale())
    dataset = dataset.with_intensity(migrations.earlier_intensity(workdir) or intensity)
    if len(dataset.class_names) == 1:
        log.info(
            "All photos are of one class, %r, so the model finds parts and has no classifier.",
            *dataset.class_names,
        )
        dataset = dataset.without_labels()
    inherited = parent.trained_on if parent else frozenset()
    if parent:
        dataset = dataset.as_split_for(inherited | dataset.training_fingerprints())

    dataset = with_taught_masks(
        dataset, config.data.teach.splitlines(), known_parts(parent) if parent else None
    )
    if count := len(dataset.taught_parts):
        if "model.num_parts" in config.chosen() and config.model.num_parts != count:
            raise UserError(
                f"model.num_parts is {config.model.num_parts}, and the masks have {count}. Leave it out."
            )
        config.adopt({"model.num_parts": count})
    if parent and dataset.taught_parts and len(dataset.taught) > _FEW_MASKS:
        dataset = _corrected_only(dataset, parent, config)
    if parent:
        dataset = with_earlier_masks(dataset, parent, run_behind(config.model.init_from))
    dataset = without_taught_in_scores(dataset)
    return dataset.without_copies_of(dataset.training_fingerprints() | inherited)


def known_parts(model: PartModel) -> KnownParts:
    merged = model.parts.merged or tuple(range(1, model.num_parts + 1))
    are_taught = model.refiner is not None and model.refiner.probe is None and not model.parts.merged
    return KnownParts(model.part_names, merged, are_taught)


def check_training_data(dataset: Dataset, method: Method) -> None:
    """Refuses data that the run could not finish with."""
    if len({example.label for example in dataset.split("train")}) < 2 and dataset.class_names:
        raise UserError("All the training images are of one class. Give two or more, or no labels at all.")
    if not (dataset.validation or dataset.test):
        raise UserError(
            "No image is left to score. Use --config=folder or set data.validation_fraction, "
            "and give some class two images. To score near copies of training photos, give --exact-copies."
        )
    require_fitting_masks(dataset.split(dataset.scored_split))
    images, batch = len(one_epoch(dataset, method)), method.config.train.batch_size
    if images < batch and any(stage.epochs for stage in method.stages()):
        raise UserError(f"train.batch_size is {batch}, but there are only {images} training images.")


def one_epoch(dataset: Dataset, method: Method) -> list[Example]:
    """The training examples, each as often as an epoch shows it."""
    config, examples = method.config, list(dataset.train)
    if config.data.repeat_small_classes:
        at_least = math.ceil(_FEWEST_STEPS * config.train.batch_size / config.data.passes)
        examples = with_small_classes_repeated(examples, at_least)
    return examples * config.data.passes


def _corrected_only(dataset: Dataset, parent: PartModel, config: Config) -> Dataset:
    """Leaves out the masks that the parent predicts as they are, which an annotation tool exports too."""
    compute = choose_compute(parent.network.spec, config.model.precision)
    runner = Runner(parent.with_compute(compute), devices.make_mesh(config.train.num_devices, local=True))
    unboxed = [dataclasses.replace(example, box=None) for example in dataset.taught]  # as `predict` sees them
    corrected = []
    for example, result in zip(
        dataset.taught, results_of(runner, unboxed, "Comparing masks", whole=True), strict=True
    ):
        assert example.taught_mask
        predicted = np.asarray(result.mask(example.image.decode()))
        if np.mean(example.taught_mask() != predicted) > _LEAST_CORRECTION:
            corrected.append(example)
    if not corrected:
        raise UserError(
            "No mask was changed: all are as the model to start from predicts them. Correct some first."
        )
    return dataclasses.replace(dataset, taught=corrected)
