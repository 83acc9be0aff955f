"""A backbone and a method's head, as pure functions of flat parameters."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import traverse_util
from jaxtyping import Array, Float, PRNGKeyArray

from pdisco_jax.backbones.base import BATCH_STATS, Features, Grids, Module, Params, Spec, within
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.data.batches import Batch
from pdisco_jax.data.views import Normalisation, View
from pdisco_jax.methods.head import Head, Outputs

# Normalised pixels, or cached features by name. With "tokens" among those, the backbone does not run.
Inputs = Float[Array, "batch size size 3"] | Features
Variables = Mapping[str, Any]  # Flax's nested form of parameters, by collection

_TOKENS_IN_A_CHUNK = 600


@dataclasses.dataclass(frozen=True)
class Network:
    """What gradients train. A `PartModel` adds what comes before and after it.

    Attributes:
      backbone: from pixels to a grid of tokens.
      head: from those tokens to part maps and logits.
      normalisation: of the pixels.
      framing: what it sees of a photo if no localiser chooses: "centre" or "box".
    """

    backbone: Module
    head: Head
    normalisation: Normalisation = dataclasses.field(default_factory=Normalisation)
    framing: str = "centre"

    @property
    def spec(self) -> Spec:
        """The backbone's architecture."""
        return self.backbone.spec

    @property
    def view(self) -> View:
        return View(self.spec.image_size, self.framing)

    @property
    def classifies(self) -> bool:
        return _trace_head(self.head, self.spec)[0].logits is not None

    @property
    def chunk_size(self) -> int:
        """How many images a CPU takes at a time."""
        return max(_TOKENS_IN_A_CHUNK // self.spec.tokens, 1)

    def inputs_of(self, batch: Batch) -> Inputs:
        """A batch's cached features in float32, or else its normalised pixels."""
        if "features" in batch:
            return {name: x.astype(jnp.float32) for name, x in batch["features"].items()}
        return self.normalisation(batch["image"])

    def grids(self, params: Params, inputs: Inputs) -> Grids:
        """The backbone's outputs. Cached features skip as much of it as they stand in for."""
        if isinstance(inputs, dict) and "tokens" in inputs:
            return Grids(inputs["tokens"], inputs["tokens"], inputs["tokens"])
        apply: Callable[..., Any] = functools.partial(
            self.backbone.apply, backbone_variables(self.spec, params)
        )
        return self.chunked(apply, inputs["stream"] if isinstance(inputs, dict) else inputs)

    def tokens(self, params: Params, inputs: Inputs) -> Array:
        return self.grids(params, inputs).tokens

    def features(self, params: Params, images: Array, **options: Any) -> Features:
        """What the frozen part of the backbone computes of normalised images, for the cache."""
        variables = backbone_variables(self.spec, params)
        return self.chunked(functools.partial(self.backbone.features, variables, **options), images)

    def chunked[Chunk, Result](
        self, function: Callable[[Chunk], Result], batch: Chunk, together: int = 0
    ) -> Result:
        """`function` of a batch. A CPU takes a few images at a time, or `together` if that is given."""
        if not self.backbone.compute.chunked:
            return function(batch)
        together = together or math.gcd(len(jax.tree.leaves(batch)[0]), self.chunk_size)
        chunks = jax.lax.map(function, jax.tree.map(lambda x: x.reshape(-1, together, *x.shape[1:]), batch))
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), chunks)

    def apply_head(self, params: Params, tokens: Array, *inputs: Any, **options: Any) -> Any:
        """The head's `Outputs`, or the result of another `method` of the head."""
        return self.head.apply(_variables("head", params, self.collection_of), tokens, *inputs, **options)

    def train_head(self, params: Params, tokens: Array) -> tuple[Outputs, Params]:
        """The head's outputs with batch statistics, and its new running statistics."""
        outputs, changed = self.apply_head(params, tokens, mutable=BATCH_STATS)
        return outputs, _flat("head", changed)

    def train_backbone(self, params: Params, images: Inputs) -> tuple[Grids, Params]:
        """The backbone's `Grids` with batch statistics, and its new running statistics."""
        variables = backbone_variables(self.spec, params)
        grids, changed = self.backbone.apply(variables, images, mutable=BATCH_STATS)
        return grids, _flat("backbone", changed)

    def __call__(self, params: Params, inputs: Inputs, *draws: Array | None) -> Outputs:
        """The head's own outputs. `draws` are any random inputs that it takes."""
        return self.apply_head(params, self.tokens(params, inputs), *draws)

    def init(self, key: PRNGKeyArray) -> Params:
        side = self.spec.image_size
        variables = jax.jit(lambda key: self.backbone.init(key, jnp.zeros((1, side, side, 3))))(key)
        return _flat("backbone", variables) | self.init_head(key)

    def init_head(self, key: PRNGKeyArray) -> Params:
        return _init_head(self.head, self.spec, key)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: x.shape for name, x in jax.eval_shape(self.init, jax.random.key(0)).items()}

    def collection_of(self, name: str) -> str:
        """The Flax collection that holds a parameter of the head."""
        return _trace_head(self.head, self.spec)[1][name]

    def with_enlargement(self, enlargement: int) -> Self:
        """The network with maps this much finer than its tokens."""
        return dataclasses.replace(self, head=self.head.clone(enlargement=enlargement))

    def with_compute(self, compute: Compute) -> Self:
        return dataclasses.replace(self, backbone=self.backbone.clone(compute=compute))

    def cast_for_matmuls(self, params: Params) -> Params:
        """Rounds the backbone's fixed kernels once, which its matmuls would otherwise do on every call."""
        dtype, is_kernel = jnp.dtype(self.backbone.compute.precision), self.spec.is_matmul_kernel
        kernels = filter(is_kernel, within("backbone", params))
        return params | {name: params[name].astype(dtype, copy=False) for name in kernels}


def backbone_variables(spec: Spec, params: Params, scope: str = "backbone") -> Variables:
    return _variables(scope, params, lambda name: BATCH_STATS if spec.is_buffer(name) else "params")


def _variables(scope: str, params: Params, collection_of: Callable[[str], str]) -> Variables:
    """Flax's form of one scope's parameters."""
    paths = {(collection_of(name), *name.split("/")[1:]): x for name, x in within(scope, params).items()}
    return traverse_util.unflatten_dict(paths)


def _flat(scope: str, variables: Variables) -> Params:
    return {"/".join((scope, *path[1:])): x for path, x in traverse_util.flatten_dict(variables).items()}


def _no_tokens(spec: Spec) -> Array:
    return jnp.zeros((1, spec.grid, spec.grid, spec.width))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _init_head(head: Head, spec: Spec, key: PRNGKeyArray) -> Params:
    return _flat("head", head.init(key, _no_tokens(spec)))


@functools.lru_cache(maxsize=64)
def _trace_head(head: Head, spec: Spec) -> tuple[Outputs, dict[str, str]]:
    """The shapes of a head's outputs, and each parameter's collection."""
    outputs, variables = jax.eval_shape(lambda: head.init_with_output(jax.random.key(0), _no_tokens(spec)))
    return outputs, {name: kind for kind in variables for name in _flat("head", {kind: variables[kind]})}
