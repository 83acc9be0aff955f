"""ConvNeXt (Liu et al., 2022), as timm has it, without the norm in its classifier."""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from pdisco_jax.backbones.base import Grid, Grids, Module, Params, grid_for
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.backbones.matmul import precision_for
from pdisco_jax.backbones.stages import StagedSpec
from pdisco_jax.backbones.transformer import Dense, LayerNorm, gelu

# Only the MLPs' matmuls, which are nearly all the arithmetic, take the compute precision.
Convolution = functools.partial(nn.Conv, precision=precision_for(jnp.dtype("float32")))


@dataclasses.dataclass(frozen=True)
class ConvNeXtSpec(StagedSpec):
    kind: ClassVar[str] = "convnext"

    depths: tuple[int, ...]
    widths: tuple[int, ...]
    image_size: int = 224
    output: str = "final"

    def stage_width(self, stage: int) -> int:
        return self.widths[stage]

    def module(self, compute: Compute) -> "ConvNeXt":
        return ConvNeXt(self, compute)

    def resized(self, params: Params, image_size: int) -> tuple[Self, Params]:
        grid_for(image_size, 2 ** (1 + len(self.depths)))  # Its convolutions would drop the last pixels.
        return self.replace(image_size=image_size), params

    def needs_float32(self, feature: str) -> bool:
        return True  # No norm follows its stages.

    def is_matmul_kernel(self, name: str) -> bool:
        return name.endswith(("mlp_in/kernel", "mlp_out/kernel"))


class Block(nn.Module):
    compute: Compute

    @nn.compact
    def __call__(self, x: Grid) -> Grid:
        width = x.shape[-1]
        update = LayerNorm(name="norm")(
            Convolution(width, (7, 7), feature_group_count=width, name="depthwise")(x)
        )
        update = Dense(width, self.compute, name="mlp_out")(
            gelu(Dense(4 * width, self.compute, name="mlp_in")(update))
        )
        return x + self.param("layer_scale", nn.initializers.ones, (width,)) * update


class ConvNeXt(Module):
    @nn.compact
    def __call__(self, images: Float[Array, "batch size size 3"]) -> Grids:
        spec, block = self.spec, nn.remat(Block) if self.compute.remat else Block
        x: Any = LayerNorm(name="stem_norm")(Convolution(spec.widths[0], (4, 4), 4, name="stem")(images))
        for stage, depth in enumerate(spec.depths):
            before = x
            if stage:
                x = LayerNorm(name=f"stage_{stage}_norm")(x)
                x = Convolution(spec.widths[stage], (2, 2), 2, name=f"stage_{stage}_downsampling")(x)
            for index in range(depth):
                x = block(self.compute, name=f"stage_{stage}_block_{index}")(x)
        return spec.read(before, x)
