"""What convolutional backbones share: four stages that halve the grid, of which the last two can be read."""

import abc
import math
from typing import Self

import jax.numpy as jnp

from pdisco_jax.backbones.base import Grid, Grids, Params, Spec
from pdisco_jax.runtime import resampling


class StagedSpec(Spec):
    """`joined` enlarges the last stage to the grid of the one before, and sets them side by side."""

    outputs = ("final", "stage3", "joined", "joined_at_corners")
    depths: tuple[int, ...]  # blocks in each stage

    @abc.abstractmethod
    def stage_width(self, stage: int) -> int: ...

    @property
    def _read_stages(self) -> range:
        return range(len(self.depths))[-1 if self.output == "final" else -2 :]

    @property
    def width(self) -> int:
        return sum(map(self.stage_width, self._read_stages))

    @property
    def grid(self) -> int:
        return math.ceil(self.image_size / 2 ** (2 + self._read_stages[0]))

    @property
    def tokens(self) -> int:
        """As many as a ViT has that takes about as much memory."""
        return math.ceil(self.image_size / 14) ** 2

    def with_output(self, params: Params, output: str) -> tuple[Self, Params]:
        if output != "stage3":
            return super().with_output(params, output)
        kept = {name: x for name, x in params.items() if not name.startswith("backbone/stage_3_")}
        return self.replace(depths=self.depths[:3], output="final"), kept

    def read(self, before: Grid, last: Grid) -> Grids:
        """The chosen output, from the last two stages'."""
        x = last.astype(jnp.float32)
        if self.output != "final":
            enlarged = resampling.enlarge(x, self.grid, align_corners=self.output == "joined_at_corners")
            x = jnp.concatenate([enlarged, before], axis=-1)
        return Grids(x, x, x)
