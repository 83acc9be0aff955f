"""What the shared step, loop and evaluation need from a method."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from pdisco_jax.backbones.vit import ViT
from pdisco_jax.data.transforms import Normalisation
from pdisco_jax.errors import UserError
from pdisco_jax.methods.sample import Sample

# Flat, with names like "backbone/block_0/qkv/kernel" and "head/prototypes".
Params = dict[str, Any]
Maps = Float[Array, "batch height width channels"]

_TOKENS_IN_A_PIECE = 600


class Encoded(NamedTuple):
    """Images that the backbone has already seen."""

    tokens: Float[Array, "batch grid grid width"]


Inputs = Float[Array, "batch size size 3"] | Encoded


def inputs_of(batch: Mapping[str, Array], normalisation: Normalisation) -> Inputs:
    return Encoded(batch["tokens"]) if "tokens" in batch else normalisation(batch["image"])


class Outputs(NamedTuple):
    maps: Maps  # K parts, then the background
    embeddings: Float[Array, "batch channels width"]
    part_logits: Float[Array, "batch parts classes"]
    logits: Float[Array, "batch classes"]

    @property
    def contributions(self) -> Float[Array, "batch parts classes"]:
        return self.part_logits / self.part_logits.shape[-2]


@dataclasses.dataclass(frozen=True)
class Network:
    """A backbone and a method's head, as pure functions of flat parameters."""

    backbone: ViT
    head: nn.Module

    def tokens(self, params: Params, inputs: Inputs) -> Array:
        if isinstance(inputs, Encoded):
            return inputs.tokens.astype(jnp.float32)
        return self._over_images(functools.partial(_apply, self.backbone, "backbone", params), inputs)

    def features(self, params: Params, images: Array) -> dict[str, Array]:
        return self._over_images(
            functools.partial(self.backbone.features, _nested("backbone", params)), images
        )

    @property
    def piece_size(self) -> int:
        """How many images a CPU takes at a time."""
        return max(_TOKENS_IN_A_PIECE // self.backbone.spec.tokens, 1)

    def _over_images(self, function: Callable[[Array], Any], images: Array) -> Any:
        if not self.backbone.compute.in_pieces:
            return function(images)
        together = math.gcd(len(images), self.piece_size)
        pieces = jax.lax.map(function, images.reshape(-1, together, *images.shape[1:]))
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), pieces)

    def read_out(self, params: Params, tokens: Array, *draws: Array | None) -> Outputs:
        return _apply(self.head, "head", params, tokens, *draws)

    def __call__(self, params: Params, inputs: Inputs, *draws: Array | None) -> Outputs:
        return self.read_out(params, self.tokens(params, inputs), *draws)

    def on_pixels(self, params: Params, pixels: Array, normalisation: Normalisation) -> Outputs:
        """For users: pixels run from 0 to 255, with any leading axes or none."""
        side, leading = self.backbone.spec.image_size, pixels.shape[:-3]
        if pixels.shape[-3:] != (side, side, 3):
            raise UserError(f"The model takes pixels of shape [..., {side}, {side}, 3], not {pixels.shape}.")
        outputs = self(params, normalisation(pixels.reshape(-1, side, side, 3)))
        return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), outputs)

    @property
    def map_side(self) -> int:
        return self.backbone.spec.grid * self.head.enlargement

    def init(self, key: PRNGKeyArray) -> Params:
        side = self.backbone.spec.image_size
        return _init(self.backbone, "backbone", key, (1, side, side, 3)) | self.init_head(key)

    def init_head(self, key: PRNGKeyArray) -> Params:
        return _init(self.head, "head", key, (1, 1, 1, self.backbone.spec.width))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: x.shape for name, x in jax.eval_shape(self.init, jax.random.key(0)).items()}

    def with_enlargement(self, enlargement: int) -> "Network":
        return dataclasses.replace(self, head=self.head.clone(enlargement=enlargement))

    def with_attention(self, attention: str) -> "Network":
        compute = dataclasses.replace(self.backbone.compute, attention=attention)
        return dataclasses.replace(self, backbone=self.backbone.clone(compute=compute))

    def cast_for_products(self, params: Params) -> Params:
        """Rounds the blocks' fixed matrices once, which the products would otherwise do on every call."""
        dtype = jnp.dtype(self.backbone.compute.precision)
        return {
            name: value.astype(dtype, copy=False) if _is_block_matrix(name) else value
            for name, value in params.items()
        }


def _init(module: nn.Module, scope: str, key: PRNGKeyArray, input_shape: tuple[int, ...]) -> Params:
    variables = jax.jit(lambda key: module.init(key, jnp.zeros(input_shape)))(key)
    return traverse_util.flatten_dict({scope: variables["params"]}, sep="/")


def _apply(module: nn.Module, scope: str, params: Params, *inputs: Any) -> Any:
    return module.apply({"params": _nested(scope, params)}, *inputs)


def _nested(scope: str, params: Params) -> Any:
    return traverse_util.unflatten_dict(params, sep="/")[scope]


def _is_block_matrix(name: str) -> bool:
    return name.startswith("backbone/block_") and name.endswith("/kernel")


class Method(abc.ABC):
    """A head, and the way to train it."""

    head_type: ClassVar[type[nn.Module]]

    def __init__(self, config: ConfigDict, backbone: ViT, num_classes: int) -> None:
        self.config = config
        self.network = Network(backbone, self.make_head(num_classes))

    @abc.abstractmethod
    def make_head(self, num_classes: int) -> nn.Module: ...

    @property
    @abc.abstractmethod
    def needs_pixels(self) -> bool:
        """Whether `loss` would refuse `Encoded` inputs, even with the backbone frozen."""

    @abc.abstractmethod
    def clustered_start(self, sample: Sample) -> Params:
        """Those of the head's parameters that clustering can set."""

    @abc.abstractmethod
    def parameter_group(self, name: str) -> str | None:
        """The key in `optimizer.rates` that trains this parameter, or None if it is frozen."""

    def rate(self, name: str) -> float:
        return self.config.optimizer.rates[self.parameter_group(name)]

    @abc.abstractmethod
    def draw(self, key: PRNGKeyArray, index: Int[Array, ""]) -> Any:
        """All that is random for the image at `index` of the global batch, given the step's key."""

    @abc.abstractmethod
    def loss(
        self, params: Params, inputs: Inputs, labels: Array, draws: Any
    ) -> tuple[Array, dict[str, Array]]:
        """One device's loss and values to log. Their means over devices count."""
