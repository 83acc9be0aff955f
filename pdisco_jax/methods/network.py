"""A backbone and a method's head, as pure functions of flat parameters."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array, Float, PRNGKeyArray

from pdisco_jax import backbones
from pdisco_jax.backbones.grids import Features, Grids
from pdisco_jax.backbones.resnet import STATISTICS
from pdisco_jax.data.transforms import Normalisation, View
from pdisco_jax.errors import UserError
from pdisco_jax.methods.head import Head, Outputs

# Flat, with names like "backbone/block_0/qkv/kernel" and "head/prototypes". Running statistics too.
Params = dict[str, Any]
Inputs = Float[Array, "batch size size 3"] | Features

_TOKENS_IN_A_PIECE = 600


@dataclasses.dataclass(frozen=True)
class Network:
    backbone: backbones.Module
    head: Head
    normalisation: Normalisation = dataclasses.field(default_factory=Normalisation)
    framing: str = "centre"

    @property
    def view(self) -> View:
        return View(self.backbone.spec.image_size, self.framing)

    def inputs_of(self, batch: Mapping[str, Any]) -> Inputs:
        if "features" in batch:
            return {name: x.astype(jnp.float32) for name, x in batch["features"].items()}
        return self.normalisation(batch["image"])

    def grids(self, params: Params, inputs: Inputs) -> Grids:
        if isinstance(inputs, dict) and "tokens" in inputs:
            return Grids(*[inputs["tokens"]] * 3)
        start = inputs["stream"] if isinstance(inputs, dict) else inputs
        return self.over_images(functools.partial(self.backbone.apply, variables("backbone", params)), start)

    def tokens(self, params: Params, inputs: Inputs) -> Array:
        return self.grids(params, inputs).tokens

    def features(self, params: Params, images: Array, **options: Any) -> Features:
        return self.over_images(
            functools.partial(self.backbone.features, variables("backbone", params), **options), images
        )

    @property
    def piece_size(self) -> int:
        """How many images a CPU takes at a time."""
        return max(_TOKENS_IN_A_PIECE // self.backbone.spec.tokens, 1)

    def over_images(self, function: Callable[[Array], Any], images: Array) -> Any:
        if not self.backbone.compute.in_pieces:
            return function(images)
        together = math.gcd(len(images), self.piece_size)
        pieces = jax.lax.map(function, images.reshape(-1, together, *images.shape[1:]))
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), pieces)

    def read_out(self, params: Params, tokens: Array, *inputs: Any, **options: Any) -> Any:
        """The head's `Outputs`, or the result of another `method` of the head."""
        return self.head.apply(variables("head", params), tokens, *inputs, **options)

    def __call__(self, params: Params, inputs: Inputs, *draws: Array | None) -> Outputs:
        return self.read_out(params, self.tokens(params, inputs), *draws)

    def on_pixels(self, params: Params, pixels: Array) -> Outputs:
        """For users: pixels run from 0 to 255, with any leading axes or none."""
        side, leading = self.backbone.spec.image_size, pixels.shape[:-3]
        if pixels.shape[-3:] != (side, side, 3):
            raise UserError(f"The model takes pixels of shape [..., {side}, {side}, 3], not {pixels.shape}.")
        outputs = self(params, self.normalisation(pixels.reshape(-1, side, side, 3)))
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


def within(scope: str, params: Params) -> Params:
    return {name: x for name, x in params.items() if name.startswith(f"{scope}/")}


def is_statistic(name: str) -> bool:
    return name.endswith(("norm/mean", "norm/var"))


def variables(scope: str, params: Params) -> dict[str, Any]:
    """Flax's form of one scope's parameters."""
    collections: dict[str, Params] = {"params": {}}
    for name, x in within(scope, params).items():
        collections.setdefault(STATISTICS if is_statistic(name) else "params", {})[name.partition("/")[2]] = x
    return {kind: traverse_util.unflatten_dict(flat, sep="/") for kind, flat in collections.items()}


def with_batch_statistics(module: nn.Module, scope: str, params: Params, inputs: Array) -> tuple[Any, Params]:
    """A module's result as it trains, and the new running statistics of its batch norms."""
    result, changed = module.apply(variables(scope, params), inputs, mutable=STATISTICS)
    return result, _flat(scope, changed)


def _init(module: nn.Module, scope: str, key: PRNGKeyArray, input_shape: tuple[int, ...]) -> Params:
    return _flat(scope, jax.jit(lambda key: module.init(key, jnp.zeros(input_shape)))(key))


def _flat(scope: str, collections: Mapping[str, Any]) -> Params:
    trees = ({scope: collections[kind]} for kind in ("params", STATISTICS) if kind in collections)
    return {name: x for tree in trees for name, x in traverse_util.flatten_dict(tree, sep="/").items()}


def _is_block_matrix(name: str) -> bool:
    return name.startswith(("backbone/block_", "backbone/stage_")) and name.endswith("/kernel")
