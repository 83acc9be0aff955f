"""Fits the training step into the devices' memory, by more microbatches and then by recomputation."""

import dataclasses
import logging

import jax
import numpy as np
from jax.sharding import NamedSharding

from pdisco_jax.backbones.base import Params
from pdisco_jax.methods.base import Method
from pdisco_jax.runtime import devices, hosts
from pdisco_jax.runtime.batching import Row
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.training.layout import BY_MICROBATCH, BatchLayout
from pdisco_jax.training.step import TrainState, make_step

log = logging.getLogger(__name__)

_USABLE_SHARE = 0.9  # of the pool. Queued batches, the encoder's weights and fragmentation take the rest


def compile_steps(
    method: Method, layout: BatchLayout, state: TrainState, frozen: Params, row: Row, steps_per_epoch: int
) -> tuple[BatchLayout, dict[int, jax.stages.Compiled]]:
    """Compiles each stage's step in the quickest form that fits. Every form gives the same gradients.

    It asks the compiler and not a formula, so it holds for any method. If it comes to recomputation, that
    is switched on in `method.network`.

    Args:
      method: with its stages.
      layout: the first to try.
      state: on the devices. Only shapes are read, here and in the next two.
      frozen: the parameters that do not train.
      row: one training example.
      steps_per_epoch: for the schedule.

    Returns:
      The layout that fits, and the step of each stage that has any, by the stage's index.
    """
    pool, compute = devices.memory_pool(layout.mesh), method.network.backbone.compute
    counts = [layout.microbatches, *layout.finer]
    forms = [(remat, count) for remat in sorted({compute.remat, True}) for count in counts]
    for attempt, (remat, microbatches) in enumerate(forms):
        if attempt:
            log.info(
                "The step does not fit. Trying %d microbatches, with train.remat=%s.", microbatches, remat
            )
        method.network = method.network.with_compute(dataclasses.replace(compute, remat=remat))
        layout = dataclasses.replace(layout, microbatches=microbatches)
        batch = _batch_shapes(row, layout, method.config.train.batch_size)
        try:
            steps = {
                index: make_step(method, stage, steps_per_epoch, layout.mesh)
                .lower(state, frozen, batch)
                .compile()
                for index, stage in enumerate(method.stages())
                if stage.epochs
            }
            fits = pool is None or all(bytes_needed(step) <= _USABLE_SHARE * pool for step in steps.values())
        except Exception as error:
            if not devices.is_out_of_memory(error):  # which a TPU's compiler, or a GPU's tuner, raises
                raise
            steps, fits = {}, False
        if hosts.everywhere(fits):
            return layout, steps
    if hosts.everywhere(bool(steps)):  # The margin may be too careful, and the smallest form can still try.
        return layout, steps
    raise UserError("The training step does not fit a device. Lower data.image_size, or use more devices.")


def bytes_needed(program: jax.stages.Compiled) -> int:
    """What a compiled program takes on one device."""
    memory = program.memory_analysis()
    assert memory is not None
    inputs_and_outputs = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    )
    return inputs_and_outputs + memory.temp_size_in_bytes


def _batch_shapes(row: Row, layout: BatchLayout, batch_size: int) -> Row:
    leading = layout.microbatches, batch_size // layout.microbatches
    sharding = NamedSharding(layout.mesh, BY_MICROBATCH)
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*leading, *np.shape(x)), x.dtype, sharding=sharding), row
    )
