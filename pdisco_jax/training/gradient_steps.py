"""A run's middle part: the loop takes its steps, and the run logs, pictures and validates them."""

import logging
from collections.abc import Iterator, Sequence

import jax
from jax.sharding import Mesh
from PIL import Image

from pdisco_jax.backbones.base import Params, within
from pdisco_jax.data.dataset import Example, across_classes
from pdisco_jax.inference.evaluation import Evaluator
from pdisco_jax.methods.base import Method
from pdisco_jax.methods.head import Outputs
from pdisco_jax.pipeline.dataset_passes import results_of
from pdisco_jax.pipeline.model import PartModel
from pdisco_jax.pipeline.runner import Runner
from pdisco_jax.report import overlays
from pdisco_jax.report.monitor import Monitor
from pdisco_jax.runtime.outputs import OutputFolder
from pdisco_jax.training.checkpoints import Checkpoints
from pdisco_jax.training.fitting import Start
from pdisco_jax.training.layout import BatchLayout
from pdisco_jax.training.loop import Trainer
from pdisco_jax.training.training_data import one_epoch

log = logging.getLogger(__name__)


def take_steps(
    method: Method,
    start: Start,
    layout: BatchLayout,
    own_devices: Mesh,
    checkpoints: Checkpoints,
    out: OutputFolder,
) -> PartModel:
    """Trains by gradients from the latest checkpoint, and reviews the model now and then.

    Args:
      method: with its config.
      start: from `fit_start`.
      layout: of a batch, over all hosts' devices.
      own_devices: this host's, for the reviews.
      checkpoints: of this run.
      out: the run's folder, for the log and the pictures.

    Returns:
      The model with its trained parameters, on the host.
    """
    config, dataset = method.config, start.dataset

    def runner_for(params: Params) -> Runner:
        return Runner(start.model.replace(params=params), own_devices, features=start.features)

    def outputs_of(params: Params) -> Iterator[tuple[int, Outputs]]:
        return true_class_outputs(runner_for(params), dataset.train)

    trainer = Trainer(
        method,
        start.training_params,
        one_epoch(dataset, method),
        layout,
        checkpoints,
        outputs_of,
        start.recompute,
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


def picture_of(runner: Runner, examples: Sequence[Example]) -> Image.Image:
    """The parts of a few examples from across the classes."""
    results = results_of(runner, across_classes(examples, overlays.PICTURED), "Drawing")
    return overlays.contact_sheet([overlays.tile_of(result) for result in results], runner.model.part_names)


def true_class_outputs(runner: Runner, examples: Sequence[Example]) -> Iterator[tuple[int, Outputs]]:
    """Each example's label, and its outputs for that class."""
    for result in results_of(runner, examples, "Finding patches"):
        assert result.example.label is not None
        yield result.example.label, result.main.outputs.of_true_class or result.main.outputs
