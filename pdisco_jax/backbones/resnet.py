"""The ResNet of torchvision and timm."""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from pdisco_jax.backbones.base import Grid, Grids, Module, Params, batch_norm
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.backbones.matmul import precision_for
from pdisco_jax.backbones.stages import StagedSpec


@dataclasses.dataclass(frozen=True)
class ResNetSpec(StagedSpec):
    kind: ClassVar[str] = "resnet"

    depths: tuple[int, ...]  # blocks in each stage
    bottleneck: bool
    stem_width: int = 64
    image_size: int = 224
    output: str = "final"

    def stage_width(self, stage: int) -> int:
        return self.stem_width * 2**stage * (4 if self.bottleneck else 1)

    def units(self, stage: int) -> list[tuple[int, int]]:
        """The kernel's side and the outputs of each convolution in a block."""
        inner = self.stem_width * 2**stage
        return [(1, inner), (3, inner), (1, 4 * inner)] if self.bottleneck else [(3, inner)] * 2

    def module(self, compute: Compute) -> "ResNet":
        return ResNet(self, compute)

    def resized(self, params: Params, image_size: int) -> tuple[Self, Params]:
        return self.replace(image_size=image_size), params

    def is_buffer(self, name: str) -> bool:
        return name.endswith(("norm/mean", "norm/var"))

    def is_matmul_kernel(self, name: str) -> bool:
        return name.endswith("convolution/kernel")


class Unit(nn.Module):
    """A convolution and its norm."""

    side: int
    outputs: int
    stride: int
    compute: Compute

    @nn.compact
    def __call__(self, x: Grid) -> Grid:
        dtype = jnp.dtype(self.compute.precision)
        options: dict[str, Any] = {"use_bias": False, "dtype": dtype, "precision": precision_for(dtype)}
        kernel, padding = (self.side,) * 2, self.side // 2
        x = nn.Conv(self.outputs, kernel, self.stride, padding, name="convolution", **options)(x)
        return batch_norm(self, "norm", dtype=dtype)(x)


class Block(nn.Module):
    units: tuple[tuple[int, int], ...]
    stride: int
    compute: Compute

    @nn.compact
    def __call__(self, x: Grid) -> Grid:
        unit, update = functools.partial(Unit, compute=self.compute), x
        strided = [side for side, _ in self.units].index(3)
        for index, (side, outputs) in enumerate(self.units):
            stride = self.stride if index == strided else 1
            update = unit(side, outputs, stride, name=f"unit_{index}")(nn.relu(update) if index else update)
        if x.shape != update.shape:
            x = unit(1, update.shape[-1], self.stride, name="shortcut")(x)
        return nn.relu(x + update)


class ResNet(Module):
    @nn.compact
    def __call__(self, images: Float[Array, "batch size size 3"]) -> Grids:
        spec, block = self.spec, nn.remat(Block) if self.compute.remat else Block
        x = nn.relu(Unit(7, spec.stem_width, 2, self.compute, name="stem")(images))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, depth in enumerate(spec.depths):
            before = x
            for index in range(depth):
                stride, name = 2 if stage and not index else 1, f"stage_{stage}_block_{index}"
                x = block(tuple(spec.units(stage)), stride, self.compute, name=name)(x)
        return spec.read(before, x)
