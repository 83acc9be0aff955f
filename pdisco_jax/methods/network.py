"""A backbone and a method's head, as pure functions of flat parameters."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Float, PRNGKeyArray

from pdisco_jax.backbones.base import BATCH_STATS, Features, Grids, Module, Params, Spec
from pdisco_jax.backbones.compute import Compute
from pdisco_jax.data.views import Normalisation, View
from pdisco_jax.masks.outline import (
    GAIN,
    PIXELS_PER_PATCH,
    SCORE_PER_LOGIT,
    colours_of,
    outline,
    with_outline,
)
from pdisco_jax.methods.head import FULL, Head, Maps, Outputs, Summary, unit
from pdisco_jax.runtime.errors import UserError

Inputs = Float[Array, "batch size size 3"] | Features

# Linear probes for the foreground, on a whole photo and on the object's crop: weights, then a bias.
FIRST_PROBE, SECOND_PROBE = "foreground/first_look", "foreground/second_look"

_SUREST = 0.22  # a taught head's highest foreground score, so that colour can overrule it between two legs
_TOKENS_IN_A_CHUNK = 600


@dataclasses.dataclass(frozen=True)
class Network:
    backbone: Module
    head: Head
    normalisation: Normalisation = dataclasses.field(default_factory=Normalisation)
    framing: str = "centre"
    second_look: bool = False  # whether it sees the crop of an object that it found, and outlines it
    taught_parts: bool = False  # If so, the outline follows the head's own background, and needs no probe.
    follows_edges: bool = False  # whether those parts are moved onto colour edges
    merged: tuple[int, ...] = ()  # after `pdisco edit`: the part that each of the head's belongs to, or 0

    @property
    def num_parts(self) -> int:
        return max(self.merged, default=self.head.num_parts)

    @property
    def view(self) -> View:
        return View(self.backbone.spec.image_size, self.framing)

    @property
    def classifies(self) -> bool:
        return _trace_head(self.head, self.backbone.spec)[0].logits is not None

    @property
    def map_side(self) -> int:
        return self.backbone.spec.grid * (PIXELS_PER_PATCH if self.second_look else self.head.enlargement)

    @property
    def chunk_size(self) -> int:
        """How many images a CPU takes at a time."""
        return max(_TOKENS_IN_A_CHUNK // self.backbone.spec.tokens, 1)

    def inputs_of(self, batch: Mapping[str, Any]) -> Inputs:
        if "features" in batch:
            return {name: x.astype(jnp.float32) for name, x in batch["features"].items()}
        return self.normalisation(batch["image"])

    def grids(self, params: Params, inputs: Inputs) -> Grids:
        if isinstance(inputs, dict) and "tokens" in inputs:
            return Grids(*[inputs["tokens"]] * 3)
        apply = functools.partial(self.backbone.apply, backbone_variables(self.backbone.spec, params))
        return self.chunked(apply, inputs["stream"] if isinstance(inputs, dict) else inputs)

    def tokens(self, params: Params, inputs: Inputs) -> Array:
        return self.grids(params, inputs).tokens

    def features(self, params: Params, images: Array, **options: Any) -> Features:
        variables = backbone_variables(self.backbone.spec, params)
        features = self.chunked(functools.partial(self.backbone.features, variables, **options), images)
        return features | ({"colours": self._colours(images)} if self.second_look else {})

    def foreground_scores(self, params: Params, probe: str, grids: Grids) -> Array:
        return jnp.matmul(grids.frozen, params[probe][:-1], precision=FULL) + params[probe][-1]

    def first_look(self, params: Params, pixels: Array) -> Float[Array, "batch grid grid"]:
        """The foreground's scores in whole photos."""
        return self.foreground_scores(params, FIRST_PROBE, self.grids(params, self.normalisation(pixels)))

    def finished(self, params: Params, inputs: Inputs, grids: Grids, outputs: Outputs) -> Outputs:
        """The head's outputs as users get them: outlined, with parts merged, and summarised."""
        by_patch = self._by_patch(params, grids, outputs.maps)
        inside, weights = 1 - by_patch[..., -1:], self._merged(by_patch)[..., :-1]
        means = unit(
            jnp.einsum(
                "bhwk,bhwd->bkd", jnp.concatenate([weights, inside + 1e-4], -1), grids.frozen, precision=FULL
            )
        )
        doubt = jnp.sum(4 * inside * (1 - inside), axis=(1, 2, 3)) / (inside.sum(axis=(1, 2, 3)) + 1e-3)
        maps, part_logits, logits = outputs.maps, outputs.part_logits, outputs.logits
        if self.second_look:
            colours = inputs["colours"] if isinstance(inputs, dict) else self._colours(inputs)
            scores = self._second_scores(params, grids, maps)
            maps = self.chunked(self._outlined, (maps, scores, colours), together=1)
        if self.merged and logits is not None:
            contributions = jnp.einsum(
                "bkc,kj->bjc", outputs.contributions, self._merging[:-1, :-1], precision=FULL
            )
            part_logits, logits = self.num_parts * contributions, contributions.sum(axis=1)
        summary = Summary(means[:, :-1], means[:, -1], doubt)
        return outputs._replace(
            maps=self._merged(maps), part_logits=part_logits, logits=logits, summary=summary
        )

    def patch_maps(self, params: Params, tokens: Array) -> Maps:
        """Each patch's parts, before the outline."""
        return self._merged(
            self._by_patch(params, Grids(*[tokens] * 3), self.apply_head(params, tokens).maps)
        )

    def _outlined(self, inputs: tuple[Maps, Array, Array]) -> Maps:
        maps, scores, colours = inputs
        return with_outline(maps, outline(scores, colours), colours if self.follows_edges else None)

    def _by_patch(self, params: Params, grids: Grids, maps: Maps) -> Maps:
        if self.second_look:
            return with_outline(maps, GAIN * self._second_scores(params, grids, maps))
        return by_patch(maps, self.backbone.spec.grid)

    def _second_scores(self, params: Params, grids: Grids, maps: Maps) -> Float[Array, "batch grid grid"]:
        if not self.taught_parts:
            return self.foreground_scores(params, SECOND_PROBE, grids)
        odds = jnp.log(maps[..., :-1].sum(axis=-1) + 1e-30) - jnp.log(maps[..., -1] + 1e-30)
        scores = SCORE_PER_LOGIT * odds
        return _SUREST * jnp.tanh(scores / _SUREST) if self.follows_edges else 3 * scores

    @property
    def _merging(self) -> Float[np.ndarray, "channels merged_channels"]:
        return np.eye(self.num_parts + 1, dtype=np.float32)[np.array([*self.merged, 0]) - 1]

    def _merged(self, maps: Maps) -> Maps:
        return jnp.matmul(maps, self._merging, precision=FULL) if self.merged else maps

    def _colours(self, images: Array) -> Array:
        mean, std = (255 * np.array(x, np.float32) for x in (self.normalisation.mean, self.normalisation.std))
        return colours_of(images, self.backbone.spec.grid) * std + mean

    def chunked(self, function: Callable[[Any], Any], batch: Any, together: int = 0) -> Any:
        if not self.backbone.compute.chunked:
            return function(batch)
        together = together or math.gcd(len(batch), self.chunk_size)
        chunks = jax.lax.map(function, jax.tree.map(lambda x: x.reshape(-1, together, *x.shape[1:]), batch))
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), chunks)

    def apply_head(self, params: Params, tokens: Array, *inputs: Any, **options: Any) -> Any:
        """The head's `Outputs`, or the result of another `method` of the head."""
        return self.head.apply(_variables("head", params, self.collection_of), tokens, *inputs, **options)

    def train_head(self, params: Params, tokens: Array) -> tuple[Outputs, Params]:
        """The head's outputs with batch statistics, and its new running statistics."""
        outputs, changed = self.apply_head(params, tokens, mutable=BATCH_STATS)
        return outputs, _flat("head", changed)

    def train_backbone(self, params: Params, images: Inputs) -> tuple[Any, Params]:
        """The backbone's `Grids` with batch statistics, and its new running statistics."""
        variables = backbone_variables(self.backbone.spec, params)
        grids, changed = self.backbone.apply(variables, images, mutable=BATCH_STATS)
        return grids, _flat("backbone", changed)

    def __call__(self, params: Params, inputs: Inputs, *draws: Array | None) -> Outputs:
        grids = self.grids(params, inputs)
        return self.finished(params, inputs, grids, self.apply_head(params, grids.tokens, *draws))

    def on_pixels(self, params: Params, pixels: Array) -> Outputs:
        """The outputs for pixels from 0 to 255, with any leading axes or none."""
        side, leading = self.backbone.spec.image_size, pixels.shape[:-3]
        if pixels.shape[-3:] != (side, side, 3):
            raise UserError(f"The model takes pixels of shape [..., {side}, {side}, 3], not {pixels.shape}.")
        outputs = self(params, self.normalisation(pixels.reshape(-1, side, side, 3)))
        return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), outputs)

    def init(self, key: PRNGKeyArray) -> Params:
        side = self.backbone.spec.image_size
        variables = jax.jit(lambda key: self.backbone.init(key, jnp.zeros((1, side, side, 3))))(key)
        probes = dict.fromkeys(
            (FIRST_PROBE, SECOND_PROBE)[: 2 - self.taught_parts] * self.second_look,
            jnp.zeros(self.backbone.spec.width + 1),
        )
        return _flat("backbone", variables) | probes | self.init_head(key)

    def init_head(self, key: PRNGKeyArray) -> Params:
        return _flat("head", jax.jit(lambda key: self.head.init(key, _no_tokens(self.backbone.spec)))(key))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: x.shape for name, x in jax.eval_shape(self.init, jax.random.key(0)).items()}

    def collection_of(self, name: str) -> str:
        """The Flax collection that holds a parameter of the head."""
        return _trace_head(self.head, self.backbone.spec)[1][name]

    def with_enlargement(self, enlargement: int) -> "Network":
        """The network with finer maps. An outline sets their resolution itself."""
        return dataclasses.replace(
            self, head=self.head.clone(enlargement=1 if self.second_look else enlargement)
        )

    def with_compute(self, compute: Compute) -> "Network":
        return dataclasses.replace(self, backbone=self.backbone.clone(compute=compute))

    def cast_for_matmuls(self, params: Params) -> Params:
        """Rounds the backbone's fixed kernels once, which its matmuls would otherwise do on every call."""
        dtype, is_kernel = jnp.dtype(self.backbone.compute.precision), self.backbone.spec.is_matmul_kernel
        kernels = filter(is_kernel, within("backbone", params))
        return params | {name: params[name].astype(dtype, copy=False) for name in kernels}


def by_patch(values: Maps, grid: int) -> Maps:
    """The means over each patch."""
    times = values.shape[1] // grid
    return values.reshape(-1, grid, times, grid, times, values.shape[-1]).mean(axis=(2, 4))


def within(scope: str, params: Params) -> Params:
    return {name: x for name, x in params.items() if name.startswith(f"{scope}/")}


def backbone_variables(spec: Spec, params: Params, scope: str = "backbone") -> dict[str, Any]:
    return _variables(scope, params, lambda name: BATCH_STATS if spec.is_buffer(name) else "params")


def _variables(scope: str, params: Params, collection_of: Callable[[str], str]) -> dict[str, Any]:
    """Flax's form of one scope's parameters."""
    paths = {(collection_of(name), *name.split("/")[1:]): x for name, x in within(scope, params).items()}
    return traverse_util.unflatten_dict(paths)


def _flat(scope: str, variables: Any) -> Params:
    return {"/".join((scope, *path[1:])): x for path, x in traverse_util.flatten_dict(variables).items()}


def _no_tokens(spec: Spec) -> Array:
    return jnp.zeros((1, spec.grid, spec.grid, spec.width))


@functools.lru_cache(maxsize=64)
def _trace_head(head: Head, spec: Spec) -> tuple[Outputs, dict[str, str]]:
    """The shapes of a head's outputs, and each parameter's collection."""
    outputs, variables = jax.eval_shape(lambda: head.init_with_output(jax.random.key(0), _no_tokens(spec)))
    return outputs, {name: kind for kind in variables for name in _flat("head", {kind: variables[kind]})}
