"""The interface that every backbone gives. Nothing else asks which family a backbone is of."""

import abc
import dataclasses
import hashlib
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float

from pdisco_jax.backbones.compute import Compute
from pdisco_jax.data.views import IMAGENET_MEAN, IMAGENET_STD
from pdisco_jax.runtime.devices import BATCH_AXIS
from pdisco_jax.runtime.errors import UserError

BATCH_STATS = "batch_stats"

Grid = Float[Array, "batch grid grid width"]
# Flat, with names like "backbone/block_0/qkv/kernel" and "head/prototypes". Buffers are among them.
Params = dict[str, Any]
# What a frozen backbone computes of each image, by name. It can be cached, and stands in for the image:
# "tokens" skip the whole backbone, and a "stream" skips it up to an inserted block. Beside either,
# "attention" is the class token's, and "colours" are the CRF's.
Features = dict[str, Array]


class Grids(NamedTuple):
    """A backbone's outputs. Without inserted blocks, all three are the same."""

    tokens: Grid  # for the head
    frozen: Grid  # for the foreground's probes: the final norm of the last inserted block's input
    shallow: Grid  # the first inserted block's input


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pretraining:
    """What came with a backbone's weights. A family's `Spec` inherits these fields."""

    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    origin: str = dataclasses.field(default="", repr=False, compare=False)  # a Hugging Face id, never a path
    licence: str = dataclasses.field(default="", repr=False, compare=False)


class Spec(Pretraining, abc.ABC):
    """A backbone's architecture. Each family's is a frozen dataclass, whose fields a model folder stores."""

    kind: ClassVar[str]
    outputs: ClassVar[tuple[str, ...]] = ("final",)  # the choices of `model.backbone_output`
    modes: ClassVar[tuple[str, ...]] = ("frozen", "full")  # the choices of `model.backbone_mode`
    has_class_token: ClassVar[bool] = False  # if so, its features include its "attention"
    no_weight_decay: ClassVar[tuple[str, ...]] = ()  # besides vectors, which never decay

    image_size: int
    grid: int  # patches along a side
    width: int
    tokens: int  # in an image, for sizing batches
    output: str = "final"
    inserted: int = 0  # blocks that expansion added
    heads: int = 0
    head_size: int = 0

    @abc.abstractmethod
    def module(self, compute: Compute) -> "Module": ...

    @abc.abstractmethod
    def resized(self, params: Params, image_size: int) -> tuple[Self, Params]:
        """The backbone for another image size, or an error that names the nearest size that suits it."""

    def with_output(self, params: Params, output: str) -> tuple[Self, Params]:
        return self.replace(output=output), params

    def expanded(self, params: Params, count: int) -> tuple[Self, Params]:
        """The backbone with `count` inserted blocks, which start as the identity."""
        raise UserError("This backbone cannot be expanded. Set model.inserted_blocks=0.")

    def is_trained(self, name: str, mode: str) -> bool:
        return mode == "full"

    def is_buffer(self, name: str) -> bool:
        """Whether a parameter is a batch norm's running statistic."""
        return False

    def needs_float32(self, feature: str) -> bool:
        """Whether one of its `features` may be too large for float16."""
        return False

    def is_matmul_kernel(self, name: str) -> bool:
        """Whether a parameter is used only in the compute precision."""
        return False

    def replace(self: Any, **changes: Any) -> Any:
        return dataclasses.replace(self, **changes)


class Module(nn.Module):
    """A backbone's forward pass, from normalised images to `Grids`."""

    spec: Any
    compute: Compute = dataclasses.field(default_factory=Compute)

    @nn.nowrap
    def features(self, variables: Any, images: Array) -> Features:
        grids: Any = self.apply(variables, images)
        return {"tokens": grids.tokens}


def within(scope: str, params: Params) -> Params:
    """The parameters under one first name, such as "backbone" or "head"."""
    return {name: x for name, x in params.items() if name.startswith(f"{scope}/")}


def fingerprint(params: Params) -> str:
    """A hash of the parameters' names, shapes and values."""
    digest = hashlib.sha256()
    for name in sorted(params):
        digest.update(f"{name}{params[name].shape}".encode())
        digest.update(np.ascontiguousarray(params[name], np.float32).data)
    return digest.hexdigest()


def grid_for(image_size: int, stride: int) -> int:
    if image_size != (grid := max(round(image_size / stride), 1)) * stride:
        raise UserError(f"The image size, {image_size}, is no multiple of {stride}: try {grid * stride}.")
    return grid


def batch_norm(module: nn.Module, name: str, **options: Any) -> nn.BatchNorm:
    """A batch norm over all devices' images, which uses its running statistics unless they are mutable."""
    fixed = not module.is_mutable_collection(BATCH_STATS)
    return nn.BatchNorm(fixed, momentum=0.9, epsilon=1e-5, axis_name=BATCH_AXIS, name=name, **options)
