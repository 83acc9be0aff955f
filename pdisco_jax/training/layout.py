"""How a training batch is cut into microbatches and laid over the devices."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Self

import jax
from jax.sharding import Mesh, PartitionSpec
from ml_collections import ConfigDict

from pdisco_jax.data.batches import Batch
from pdisco_jax.methods.base import Method
from pdisco_jax.runtime import devices
from pdisco_jax.runtime.devices import BATCH_AXIS
from pdisco_jax.runtime.errors import UserError

# A batch is [microbatches, images of each, ...], and the devices share each microbatch.
BY_MICROBATCH = PartitionSpec(None, BATCH_AXIS)


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    """The microbatches' gradients are accumulated, so their number changes no result.

    Attributes:
      mesh: every host's devices.
      microbatches: in a batch.
      finer: the larger numbers of them that the run may take to save memory.
    """

    mesh: Mesh
    microbatches: int
    finer: tuple[int, ...] = ()

    @classmethod
    def of(cls, train: ConfigDict, mesh: Mesh | None = None) -> Self:
        """What a config's `train` section asks for. By default a device holds one group at a time."""
        mesh = mesh or devices.make_mesh(train.num_devices)
        batch, group = train.batch_size, train.group_size
        if batch % mesh.size:
            raise UserError(
                f"{mesh.size} devices cannot share a batch of {batch}. "
                "Change train.batch_size or train.num_devices."
            )
        possible = [n for n in range(1, batch + 1) if batch % (n * math.lcm(group, mesh.size)) == 0]
        if not train.accumulation_steps:
            one_group_each = max(n for n in possible if n == 1 or batch >= n * group * mesh.size)
            return cls(mesh, one_group_each, tuple(n for n in possible if n > one_group_each))
        if train.accumulation_steps not in possible:
            raise UserError(
                f"train.accumulation_steps is {train.accumulation_steps}, but a microbatch needs whole "
                f"groups of {group} that {mesh.size} devices can share. "
                f"Choose from {', '.join(map(str, possible))}."
            )
        return cls(mesh, train.accumulation_steps)

    def suited_to(self, method: Method, names: Iterable[str]) -> Self:
        """One microbatch, if the loss or a batch norm among these parameters spans the batch."""
        if not (method.spans_batch or method.trains_batch_norms(names)):
            return self
        if method.config.train.accumulation_steps > 1:
            raise UserError(
                "This recipe needs the whole batch at once, so train.accumulation_steps must be 0 or 1. "
                "To save memory, set train.remat."
            )
        return dataclasses.replace(self, microbatches=1, finer=())

    def place(self, batch: Batch) -> Batch:
        """This host's share of a batch, on the devices."""
        cut = jax.tree.map(lambda x: x.reshape(self.microbatches, -1, *x.shape[1:]), batch)
        return devices.place(cut, self.mesh, BY_MICROBATCH)
